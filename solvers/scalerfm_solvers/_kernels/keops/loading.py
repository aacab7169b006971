"""Importing KeOps safely.

It compiles at run time, reports a failed compile as a success, and can take the process down with
it. So a real reduction is tried in a child process first. Its cache has no lock, so each process
claims a numbered cache folder of its own, which a later process can claim again. If that cannot be
written, the process compiles in a temporary folder.
"""

import atexit
import functools
import importlib
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from scalerfm_solvers._kernels.checks import BackendError

_PROBE = """
import sys, torch
from pykeops.torch import LazyTensor
from pykeops.config import gpu_available
x = torch.ones(3, 1, device=sys.argv[1])
assert x.is_cpu or gpu_available, "it finds no CUDA toolkit"
total = (LazyTensor(x[:, None]) + LazyTensor(x[None])).sum(1, backend="CPU" if x.is_cpu else "GPU")
assert total.sum() == 18, "a trial sum came out wrong"
"""

_loading = threading.RLock()  # also held while the environment is changed


class KeopsError(BackendError):
    """KeOps is missing, cannot compile or run here, or has given a wrong number."""

    library = "KeOps"


def keops_installed() -> bool:
    return os.name == "posix" and importlib.util.find_spec("pykeops") is not None


def load_keops(device: torch.device) -> Any:
    """The class ``LazyTensor``, once it is known to work on this device."""
    with _loading:
        if (fault := _fault(device)) is not None:
            raise KeopsError(
                f"KeOps cannot run on {device}: {fault}. It needs the pykeops package, "
                "a C++ compiler, Python's headers and, for a GPU, the CUDA toolkit. "
                "Install what is missing, or use backend='torch'."
            )
        return _import()


@functools.cache
def _fault(device: torch.device) -> str | None:
    """Why KeOps cannot run on this device, or None if it can."""
    if not keops_installed():
        return "it is not installed"
    command = [sys.executable, "-c", _PROBE, str(device)]
    try:
        environment = os.environ | _environment()
    except OSError as error:
        return f"it has no folder to compile in, so set KEOPS_CACHE_FOLDER to one ({error})"
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return None
    message = result.stderr.strip() or f"a trial exited with {result.returncode}"
    return message.splitlines()[-1].rstrip(".")


@contextmanager
def own_cache() -> Iterator[None]:
    """KeOps takes this process's folder if it is first imported in this block.

    The variables are then restored, or child processes would inherit the folder.
    """
    with _loading:
        wanted = _environment() if keops_installed() else {}
        before = {name: os.environ.get(name) for name in wanted}
        os.environ.update(wanted)
        try:
            # Its import leaves a file open.
            with warnings.catch_warnings(action="ignore", category=ResourceWarning):
                yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


@functools.cache
def _import() -> Any:
    with own_cache():
        return importlib.import_module("pykeops.torch").LazyTensor


@functools.cache
def _environment() -> dict[str, str]:
    """The variables that keep KeOps quiet, and in a folder that no other process is using."""
    try:
        folder = _claim_folder()
    except OSError:  # a read-only home, as in many containers
        # Only its owner can write there, which matters since a cache holds code that is run.
        folder = Path(tempfile.mkdtemp(prefix="scalerfm-keops-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return {"KEOPS_CACHE_FOLDER": str(folder), "KEOPS_VERBOSE": "0", "PYKEOPS_VERBOSE": "0"}


def _claim_folder() -> Path:
    """The first of the numbered folders that no running process has claimed."""
    import fcntl  # only POSIX has it, as only POSIX has KeOps

    chosen = os.environ.get("KEOPS_CACHE_FOLDER")
    root = Path(chosen) if chosen else Path.home() / ".cache" / "scalerfm-keops"
    for number in itertools.count():
        folder = root / f"process-{number}"
        folder.mkdir(parents=True, exist_ok=True)
        # The claim stays open, and locked, until the process ends.
        claim = os.open(folder / "claim", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(claim)
    return folder
