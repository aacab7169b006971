"""Compile the Triton kernels for real cards without one, and print what each uses as JSON.

The product's own launches are intercepted, so these are the types, constants and warps that a card
would get. This is a program of its own because Triton either interprets or compiles for the life of
a process.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from scalerfm_solvers._kernels import KERNELS, TritonProducts, checks
from scalerfm_solvers._neighbours import triton_search
from scalerfm_solvers._neighbours.torch_search import Queries
from scalerfm_solvers._shards import Rows

POINTERS = {
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}
# (call, profile, d, dtype, right-hand sides). Between them, these take every kernel function, width
# and dtype. The search takes both masks.
CASES = [
    ("matmul", "laplace", 8, torch.float32, 1),
    ("matmul", "matern52", 80, torch.float32, 20),
    ("matmul", "matern32", 8, torch.float64, 1),
    ("normal", "rbf", 32, torch.float32, 1),
    ("gradient", "laplace", 32, torch.float32, 1),
    ("search", "laplace", 32, torch.float32, 1),
]
UNLISTED = sorted(set(KERNELS) - {profile for _, profile, *_ in CASES})
CASES += [(call, name, 8, torch.float32, 1) for name in UNLISTED for call in ("matmul", "gradient")]


def run(call, profile, d, dtype, sides):
    x = torch.randn(128, d, dtype=dtype)
    y = torch.ones(128, dtype=torch.float64)
    if call == "search":
        rows = replace(Rows.of(x, y), time=y)
        queries = Queries(x, rows.group, rows.time)
        searcher = triton_search.TritonSearcher(rows)
        searcher._by_differences(queries, 4)
        searcher._in_nearest_bundles(queries, 4, searcher._tiling)
    else:
        operands = {"matmul": [x.new_ones(128, sides)], "normal": [y, y, y], "gradient": [y]}
        backend = TritonProducts(profile, torch.device("cpu"))
        getattr(backend, call)(x, x, *operands[call])


def launches(*case):
    """The (kernel, arguments, constants) of each launch."""
    seen = []

    def record(kernel, *arguments, grid, warmup, **constants):
        seen.append((kernel, arguments, constants))

    with (
        patch.object(triton.JITFunction, "run", record),
        # Nothing runs, so there is nothing to compare with float64.
        patch.object(checks, "once"),
        patch.object(triton_search, "once"),
    ):
        run(*case)
    return seen


def compile_for(kernel, arguments, constants, options, capability):
    types = [POINTERS[each.dtype] if torch.is_tensor(each) else "i32" for each in arguments]
    signature = dict(zip(kernel.arg_names, types, strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    # At run time, Triton sees that the addresses and the padded sizes are multiples of 16.
    places = [place for place in range(len(types)) if not kernel.params[place].do_not_specialize]
    aligned = {(place,): [["tt.divisibility", 16]] for place in places}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def usage(kernel, arguments, constants, capability):
    options = {name: value for name, value in constants.items() if name not in kernel.arg_names}
    constants = {name: value for name, value in constants.items() if name not in options}
    compiled = compile_for(kernel, arguments, constants, options, capability)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / "kernel.cubin"
        binary.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
        report = subprocess.check_output(command, text=True)
    return {
        "kernel": kernel.__name__,
        "capability": capability,
        "constants": constants,
        "registers": int(re.search(r"REG:(\d+)", report)[1]),
        "spilled bytes": int(re.search(r"STACK:(\d+)", report)[1]),
        "shared bytes": compiled.metadata.shared,
        "tensor cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        for case in CASES:
            for launch in launches(*case):
                print(json.dumps(usage(*launch, capability)), flush=True)
