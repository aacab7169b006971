"""Measuring a call in a process of its own, so that its time and its peak memory are its own."""

import argparse
import multiprocessing
import re
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


def peak_gigabytes():
    """Resident memory, mapped files included. Unlike getrusage, it ignores the parent's peak."""
    status = Path("/proc/self/status").read_text()
    kibibytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
    return kibibytes * 1024 / 1e9


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def stage_times():
    """Yields the seconds of each stage of a fit, and of the rest, filled in as the block runs."""
    import torch

    from scalerfm._runtime import Progress

    seconds = Counter()
    running = []
    stage = Progress.stage

    def now():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def timed(progress, name, *arguments, **options):
        start = now()
        running.append(name)
        with stage(progress, name, *arguments, **options) as advance:
            yield advance
        running.pop()
        if not running:  # the folds of a small table are inside a stage of their own
            seconds[name] += now() - start

    with patch.object(Progress, "stage", timed):
        begun = now()
        yield seconds
        seconds["The rest"] = now() - begun - seconds.total()


def parser_of(description, parts):
    """For a script that reads the folder of tables, and whose named parts can be run alone."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of tables")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    return parser


def if_unchanged(name, parser, options, but=None):
    """The name of a table of results, or None if an option makes this run another than the published one.

    ``but`` names an option that may differ.
    """
    given = vars(options).items()
    is_usual = all(
        value == parser.get_default(key) for key, value in given if key not in ("data", but)
    )
    return name if is_usual else None


def header(*names):
    print("\n| " + " | ".join(names) + " |\n|---|" + "--:|" * (len(names) - 1))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def warm_up():
    """Fill Numba's cache: compiling happens once for each installation."""
    from scalerfm._cli.compiling import compile_loops

    compile_loops()
