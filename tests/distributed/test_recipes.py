"""The recipes in the docs for Kubernetes and for an image, as far as one machine can run them."""

import ast
import os
import platform
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from distributed import Client

DOCS = Path(__file__).parents[2] / "docs"
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]

# Prints whether a loop came from the cache, on the processor that the argument names.
ON_A_PROCESSOR = """
import sys, llvmlite.binding
llvmlite.binding.get_host_cpu_name = lambda: sys.argv[1]
llvmlite.binding.get_host_cpu_features = llvmlite.binding.targets.FeatureMap
import numba

@numba.njit(cache=True)
def double(x):
    return 2 * x

double(1)
print(bool(double.stats.cache_hits))
"""


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_the_kubernetes_commands_start_a_cluster(tmp_path):
    page = (DOCS / "scaling.md").read_text()
    contact = tmp_path / "scheduler.json"
    with ExitStack() as stack:
        for before, extra in (r"\[:1\] = ", ["--port", "0"]), ("worker_command=", ["--no-nanny"]):
            script, *arguments = ast.literal_eval(re.search(before + r"(\[.*\])", page)[1])
            command = [Path(sys.executable).with_name(script), *arguments, *extra, *LOOPBACK]
            process = stack.enter_context(subprocess.Popen([*command, "--scheduler-file", contact]))
            stack.callback(process.kill)
        with closing(Client(scheduler_file=str(contact), set_as_default=False)) as client:
            client.wait_for_workers(1, timeout=120)
            assert list(client.nthreads().values()) == [1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the recipe is for x86")
def test_code_that_the_dockerfile_compiles_is_found_on_another_processor(tmp_path):
    recipe = dict(
        re.findall(r'(NUMBA_CPU_\w+)="?([\w-]*)', (DOCS / "troubleshooting.md").read_text())
    )
    (script := tmp_path / "loop.py").write_text(ON_A_PROCESSOR)

    def is_cached(processor, settings):
        environment = os.environ | settings | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, script, processor]
        return subprocess.check_output(command, env=environment, text=True) == "True\n"

    assert not is_cached("haswell", recipe)
    assert is_cached("znver2", recipe)
    assert not is_cached("znver2", {})
