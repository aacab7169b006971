import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from scalerfm import load
from scalerfm._cli import main


@pytest.fixture
def folder(train, test, tmp_path, monkeypatch):
    train.to_parquet(tmp_path / "train.parquet")
    test.to_parquet(tmp_path / "test.parquet")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(line):
    return main(line.split())


def test_the_four_commands_give_what_python_gives(folder, model, test, capsys):
    assert (
        run(
            "fit train.parquet --target minutes --out a --n-centres 200 --n-rounds 2 --random-state 0"
        )
        == 0
    )
    assert run("predict a test.parquet --out out.parquet --coverage 0.8 --keep zone km") == 0
    written = pd.read_parquet("out.parquet")
    np.testing.assert_allclose(
        written[["lower", "upper"]], model.predict_interval(test, 0.8), rtol=1e-12
    )
    assert list(written)[:3] == ["zone", "km", "mean"]

    assert run("calibrate a test.parquet --out b --by vehicle") == 0
    assert run("evaluate b test.parquet --by vehicle --json") == 0
    groups = json.loads(capsys.readouterr().out)["by_group"]
    assert [groups[name]["coverage"] for name in ("bike", "car", "van")] == pytest.approx(
        [0.95] * 3, abs=0.005
    )
    assert run("evaluate a test.parquet") == 0
    assert f"rmse              {model.evaluate(test).rmse:.4g}" in capsys.readouterr().out


def test_options_reach_the_estimator(folder):
    options = "--posterior nystrom --n-centres 20 --no-refine --calibration none --order-by start --horizon 2d"
    assert (
        run(
            f"fit train.parquet --target minutes --out a {options} --target-bounds none 99 --max-round-rows none"
        )
        == 0
    )
    expected = {
        "refine": False,
        "calibration": None,
        "horizon": "2d",
        "target_bounds": [None, 99],
        "max_round_rows": None,
    }
    assert expected.items() <= load("a").get_params().items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent --target minutes --out a", "absent does not exist"),
        ("fit train.parquet --target hours --out a", "no column 'hours'"),
        (
            "fit absent --target minutes --out test.parquet",
            "is not a scalerfm model",
        ),  # known before any fitting
        ("fit train.parquet --target minutes --out a --memory-limit 1MB", "memory_limit='1MB'"),
        ("evaluate absent test.parquet", "absent does not exist"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(folder, line, message, capsys):
    assert run(line) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("scalerfm: error:")
    assert message in error
    assert len(list(folder.iterdir())) == 2


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "scalerfm", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "calibrate" in result.stdout
    assert "numpy" not in result.stderr


@pytest.mark.filterwarnings("ignore:.*seldom or never seen")
def test_every_command_takes_an_encoding_and_no_model_keeps_it(folder, train, capsys):
    table = train[:500].replace({"vehicle": {"car": "車", "bike": "自転車"}})
    table[:300].to_csv("train.csv", index=False, encoding="shift_jis")
    table[300:].to_csv("test.csv", index=False, encoding="shift_jis")
    quick = "--n-rounds 1 --no-refine --calibration scaled --calibration-fraction 0.2"
    assert run(f"fit train.csv --target minutes --out a {quick} --encoding shift_jis") == 0
    assert run("calibrate a test.csv --out a --encoding shift_jis") == 0
    assert run("predict a test.csv --out out.parquet --encoding shift_jis") == 0
    assert run("evaluate a test.csv --by vehicle --json --encoding shift_jis") == 0
    assert set(json.loads(capsys.readouterr().out)["by_group"]) == {"車", "自転車", "van"}
    assert load("a").encoding is None
    assert "vehicle=車" in load("a").encoded_feature_names_
