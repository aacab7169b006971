"""Sharing a first fit's compiling with a second process. Numba's lock rules out a thread."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from scalerfm._runtime import LIBRARY_BYTES, Context, Workspace
from scalerfm_solvers._machine import available_threads, cache_folder, watching_compiler

_LEAST_BUDGET = 8 * LIBRARY_BYTES  # so that a second copy of the libraries is a small part of it

_first_in_this_process = threading.Lock()  # which is taken once, and never given back


@contextmanager
def compiling_aside(context: Context, workspace: Workspace) -> Iterator[None]:
    """If the block has to compile anything, `_late_loops` runs beside it, and ends with it."""
    with ExitStack() as helpers:

        def start(is_compiling: bool) -> None:
            if is_compiling and has_spare_core and _can_help(context, workspace) and _is_first():
                with suppress(OSError):  # without a second process, the fit compiles it all
                    helpers.callback(helpers.enter_context(_helper()).kill)

        has_spare_core = available_threads() > 1  # a thread that compiles may have only its share
        with watching_compiler(start):
            yield


def _is_first() -> bool:
    return _first_in_this_process.acquire(blocking=False)


def _can_help(context: Context, workspace: Workspace) -> bool:
    """A frozen program's executable is that program, and not Python."""
    products = context.products
    uses_the_loops = workspace.client is None and products.on_host and products.backend != "torch"
    has_room = workspace.budget >= _LEAST_BUDGET
    has_python = bool(sys.executable) and not hasattr(sys, "frozen")
    return uses_the_loops and has_room and has_python and cache_folder() is not None


def _helper() -> "subprocess.Popen[bytes]":
    """It imports from where this process does. Numba writes its cache atomically, so it may be killed."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "scalerfm._late_loops"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
