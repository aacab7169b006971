"""Importing KeOps safely.

It compiles at run time, reports a failed compile as a success, and can take the process down with it. So a
real reduction is tried in a child process first. Its cache has no lock, so each process claims a numbered
cache folder of its own, which a later process can claim again.
"""

import functools
import importlib
import importlib.util
import itertools
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_PROBE = """
import sys, torch
from pykeops.torch import LazyTensor
from pykeops.config import gpu_available
x = torch.ones(3, 1, device=sys.argv[1])
assert x.is_cpu or gpu_available, "it finds no CUDA toolkit"
total = (LazyTensor(x[:, None]) + LazyTensor(x[None])).sum(1, backend="CPU" if x.is_cpu else "GPU")
assert total.sum() == 18, "a trial sum came out wrong"
"""

_loading = threading.Lock()


class KeopsError(OSError):
    """KeOps is missing, or cannot compile or run here."""


def keops_installed() -> bool:
    return os.name == "posix" and importlib.util.find_spec("pykeops") is not None


def load_keops(device: torch.device) -> Any:
    """The class ``LazyTensor``, once it is known to work on this device."""
    with _loading:
        if (fault := _fault(device)) is not None:
            raise KeopsError(
                f"KeOps cannot run on {device}: {fault}. It needs the pykeops package, a C++ compiler, Python's "
                "headers and, for a GPU, the CUDA toolkit. Install those, or use backend='torch'."
            )
        return _import()


@functools.cache
def _fault(device: torch.device) -> str | None:
    if not keops_installed():
        return "it is not installed"
    command = [sys.executable, "-c", _PROBE, str(device)]
    result = subprocess.run(command, env=os.environ | _environment(), capture_output=True, text=True, check=False)
    last_line = (result.stderr.strip() or f"a trial exited with {result.returncode}").splitlines()[-1]
    return last_line.rstrip(".") if result.returncode else None


@contextmanager
def own_cache() -> Iterator[None]:
    """KeOps takes this process's folder if it is first imported in this block.

    The variables are then restored, or child processes would inherit the folder.
    """
    wanted = _environment() if keops_installed() else {}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):  # it leaves a file open
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@functools.cache
def _import() -> Any:
    with own_cache():
        return importlib.import_module("pykeops.torch").LazyTensor


@functools.cache
def _environment() -> dict[str, str]:
    import fcntl

    root = Path(os.environ.get("KEOPS_CACHE_FOLDER") or Path.home() / ".cache" / "scalerfm-keops")
    for number in itertools.count():
        (folder := root / f"process-{number}").mkdir(parents=True, exist_ok=True)
        claim = os.open(folder / "claim", os.O_CREAT | os.O_RDWR)  # stays open, and locked, until the process ends
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(claim)
    return {"KEOPS_CACHE_FOLDER": str(folder), "KEOPS_VERBOSE": "0", "PYKEOPS_VERBOSE": "0"}
