"""`benchmarks/gpu_check.py`, against the emulated card and against steps that go wrong."""

import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"


@pytest.fixture(scope="module")
def gpu_check():
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_whole_check_passes_on_the_emulated_card_without_dask_or_keops(train, tmp_path):
    for name in "dask", "pykeops":
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('No {name} here')")
    train[["km", "rain", "minutes"]].to_parquet(table := tmp_path / "trips.parquet")
    options = f"--device emulated --rows 300 --effort fast --target minutes --table {table}"
    result = subprocess.run(
        [sys.executable, SCRIPT, *options.split(), "--tests", "tests/trees/test_forest.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    scores = r"( \| [\d.,]+){5} \|"
    in_order = [
        r"on meta \| seconds",
        r"on cpu \| seconds",
        rf"RMSE \| 95% coverage \| interval score.*\| meta{scores}\n\| the cores{scores}",
        r"4 passed",
        r"\| triton \|.*\| torch \|.*Skipped keops: KeOps cannot run",
        r"queries a second \| [\d,]+ \|",
        r"## XGBoost\s+(Skipped: xgboost must be installed|\| XGBoost)",
        rf"\| meta:0, meta:1{scores}",
        r"## Summary",
    ]
    assert re.search(".*".join(in_order), result.stdout, re.DOTALL), result.stdout


def test_it_goes_on_after_a_failure_and_a_hang_and_keeps_to_its_time(gpu_check, capsys):
    def step(title, code, share=0.0, **more):
        return gpu_check.Step(title, [["-c", code]], share, **more)

    steps = [
        step("first", "print('a card')"),
        step("crash", "import os; print('half a result'); os._exit(139)"),
        step("hang", "import signal, time; signal.signal(2, signal.SIG_IGN); print('so far'); time.sleep(99)"),
        step("lacking", "1 / 0", needs=("no_such_package",)),
        step("last", "print('a result')", share=0.5),
    ]  # fmt: skip
    start = time.monotonic()
    outcomes = gpu_check.check(steps, seconds=16)
    assert time.monotonic() - start < 16
    assert list(outcomes.values()) == ["passed", "failed", "timed out", "skipped", "passed"]
    printed = capsys.readouterr().out
    assert re.search("(?s)half a result.*so far.*no_such_package must be.*a result", printed)


def test_without_a_card_only_the_cores_run_and_nothing_is_proved(gpu_check, monkeypatch, capsys):
    def steps(options, scores):
        return [
            gpu_check.Step("The machine", [["-c", f"exit({gpu_check.SKIPPED})"]], 0),
            gpu_check.Step("A fit on the card", [["-c", ""]], 0),
            gpu_check.Step("The cores", [["-c", ""]], 0, on_card=False),
        ]

    monkeypatch.setattr(gpu_check, "steps", steps)
    monkeypatch.setattr("sys.argv", [str(SCRIPT)])
    assert gpu_check.main() == 1
    printed = capsys.readouterr().out
    assert re.search("(?s)there is no card.*card: skipped\n- The cores: passed", printed)
