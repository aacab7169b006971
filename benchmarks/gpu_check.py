"""Check a GPU in at most 8 minutes: fits on the card and on the cores, the tests, and the rates.

It runs from a clone, installs nothing, and needs only scalerfm's dependencies. Each step has a
process and a time limit of its own, so one that fails or hangs does not stop the rest.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 480
GRACE_SECONDS = 5  # between an interrupt, at which pytest prints what it has, and a kill
SKIPPED = 77  # a step's exit status, as in Automake
NO_TEST_SELECTED = 5  # pytest's
TESTS = [
    "tests/solvers/kernels/test_triton.py",
    "tests/solvers/neighbours/test_dense_search.py",
    "tests/fit/test_devices.py",
    "tests/fit/test_card_memory.py",
    "tests/trees/test_forest.py",
]


class Step(NamedTuple):
    title: str
    commands: list[list[str]]  # Python's arguments, for processes that run side by side
    share: float  # of the time, which the steps before it must leave
    needs: tuple[str, ...] = ()  # packages
    on_card: bool = True


def steps(options, scores):
    given = {
        name: getattr(options, name) for name in ("device", "table", "target", "rows", "effort")
    }
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]

    def benchmark(part, *more):
        return [[ROOT / "benchmarks/gpu.py", "--only", part, f"--scores={scores}", *flags, *more]]

    marked = ["-k", "meta"] if options.device == "emulated" else ["-m", "gpu"]
    pytest = ["-m", "pytest", *marked, "-q", "-ra", "--tb=short", "-p", "no:cacheprovider"]
    tests = [[*pytest, ROOT / path] for path in options.tests]  # most of their time is compiling
    return [
        Step("The machine", benchmark("describe"), 0),
        Step("A fit on the card", benchmark("fit"), 0.3),
        Step("The same on the cores", benchmark("cores"), 0.15, on_card=False),
        Step("The GPU tests", tests, 0.2, needs=("pytest", "pandas")),
        Step("The back ends", benchmark("products"), 0.06),
        Step("The search", benchmark("search"), 0.04),
        Step("XGBoost", benchmark("xgboost"), 0.04, needs=("xgboost",)),
        Step("A fit on all the cards", benchmark("fit", "--all-cards"), 0.06),
    ]


def start(arguments):
    folders = [ROOT, ROOT / "solvers", ROOT / "distributed", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


def relay(process):
    with process.stdout:
        for line in process.stdout:
            print(line, end="", flush=True)


def ended(processes, deadline):
    """Wait for them, and say whether all have ended by then."""
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(max(deadline - time.monotonic(), 0))
    return all(process.poll() is not None for process in processes)


def run(step, seconds):
    """One of passed, skipped, failed and timed out."""
    if missing := [name for name in step.needs if importlib.util.find_spec(name) is None]:
        print(f"Skipped: {' and '.join(missing)} must be installed.")
        return "skipped"
    deadline = time.monotonic() + seconds
    processes = [start(command) for command in step.commands]
    relays = [threading.Thread(target=relay, args=[each], daemon=True) for each in processes]
    for thread in relays:
        thread.start()
    try:
        in_time = ended(processes, deadline - GRACE_SECONDS)
        if not in_time and os.name == "posix":
            for process in processes:
                process.send_signal(signal.SIGINT)
            ended(processes, deadline - 1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for thread in relays:  # whose pipe a compiler that was left behind may keep open
        thread.join(max(deadline - time.monotonic(), 0))
    if not in_time:
        return "timed out"
    statuses = {process.returncode for process in processes}
    if statuses <= {SKIPPED, NO_TEST_SELECTED}:
        return "skipped"
    return "passed" if statuses <= {0, NO_TEST_SELECTED} else "failed"


def check(steps, seconds):
    """Each step's outcome, by its title. The first says whether there is a card."""
    deadline = time.monotonic() + seconds
    outcomes = {}
    for place, step in enumerate(steps):
        print(f"\n## {step.title}\n", flush=True)
        if step.on_card and outcomes.get(steps[0].title) == "skipped":
            print("Skipped: there is no card.")
            outcomes[step.title] = "skipped"
            continue
        kept_for_later = seconds * sum(later.share for later in steps[place + 1 :])
        outcomes[step.title] = run(step, deadline - time.monotonic() - kept_for_later)
        print(f"\n{step.title}: {outcomes[step.title]}.", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, help="a Parquet file. By default, generated rows")
    parser.add_argument("--target", default="target", help="its column to predict")
    parser.add_argument("--rows", type=int, help="to fit. By default the whole table, or a million")
    parser.add_argument("--effort", default="balanced", help="of the fits")
    parser.add_argument("--device", default="cuda", help="a CUDA device, or emulated")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="files, from the clone's root")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole check")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes = check(steps(options, Path(folder) / "scores.json"), options.seconds)
    print("\n## Summary\n")
    for title, outcome in outcomes.items():
        print(f"- {title}: {outcome}")
    card_has_worked = outcomes["A fit on the card"] == "passed"
    return 0 if card_has_worked and set(outcomes.values()) <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
