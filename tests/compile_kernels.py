"""Compile the Triton kernels for real cards on a machine that has none, and print what each uses as JSON.

The product's own launches are intercepted, so these are the types, constants and warps that a card would get.
This is a program of its own because Triton either interprets or compiles for the life of a process.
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

from scalerfm_solvers._kernels import TritonProducts
from scalerfm_solvers._neighbours import triton_search
from scalerfm_solvers._neighbours.torch_search import Queries
from scalerfm_solvers._shards import Rows

POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}
# Between them, these take every kernel function, profile, width, dtype and mask: (call, profile, d, dtype, t or masks).
CASES = [
    ("matmul", "laplace", 8, torch.float32, 1),
    ("matmul", "matern52", 80, torch.float32, 20),
    ("matmul", "matern32", 8, torch.float64, 1),
    ("normal", "rbf", 32, torch.float32, 1),
    ("gradient", "laplace", 32, torch.float32, 1),
    ("search", "laplace", 32, torch.float32, 2),
]


def launches(call, profile, d, dtype, count):
    """The (kernel, arguments, constants) of each launch."""
    seen, backend = [], TritonProducts(profile, torch.device("cpu"))
    x, y = torch.randn(128, d, dtype=dtype), torch.ones(128, dtype=torch.float64)

    def record(kernel, *arguments, grid, warmup, **constants):
        seen.append((kernel, arguments, constants))

    with patch.object(triton.JITFunction, "run", record), patch.object(triton_search, "_PAIRS_FOR_CORES", 0):
        if call == "search":
            rows = replace(Rows.of(x, y), time=y)
            limits = [rows.group, rows.time][:count] + [None] * (2 - count)
            (searcher := triton_search.TritonSearcher(rows))._by_differences(Queries(x, *limits), 4)
            searcher._in_nearest_bundles(Queries(x, *limits), 4, searcher._tiling)
        else:
            given = {"matmul": [x.new_ones(128, count)], "normal": [y, y, y], "gradient": [y]}[call]
            getattr(backend, call)(x, x, *given)
    return seen


def usage(kernel, arguments, constants, capability):
    options = {name: value for name, value in constants.items() if name not in kernel.arg_names}
    constants = {name: value for name, value in constants.items() if name not in options}
    types = [POINTERS[each.dtype] if isinstance(each, torch.Tensor) else "i32" for each in arguments]
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    # At run time, Triton sees that the addresses and the padded sizes are multiples of 16.
    aligned = {
        (place,): [["tt.divisibility", 16]] for place in range(len(types)) if not kernel.params[place].do_not_specialize
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
    )
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder) / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return {
        "kernel": kernel.__name__,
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
                print(json.dumps(usage(*launch, capability) | {"capability": capability}), flush=True)
