import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, backtest, load
from scalerfm._cli import main
from synthetic import PLAIN, WITH_TREES_FLAGS


@pytest.fixture
def folder(train, test, tmp_path, monkeypatch):
    train.to_parquet(tmp_path / "train.parquet")
    test.to_parquet(tmp_path / "test.parquet")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(line):
    return main(line.split())


def test_the_four_commands_give_what_python_gives(folder, model, test, capsys):
    assert run(f"fit train.parquet --target minutes --out a {WITH_TREES_FLAGS}") == 0
    assert str(model.report_) in capsys.readouterr().out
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


def effects(model, rows):
    explanation = model.explain(rows, n_background=2)
    table = pd.DataFrame(explanation.values, columns=explanation.feature_names)
    table = table.add_prefix("effect of ")
    table.insert(0, "base value", explanation.base_values)
    return table


TABLES = {
    "explain --n-background 2": effects,
    "sample --n-samples 2 --random-state 5 --no-include-noise": lambda model, rows: pd.DataFrame(
        model.sample_y(rows, 2, 5, include_noise=False)
    ).add_prefix("draw "),
    "neighbours --k 3": lambda model, rows: model.neighbours(rows, 3).to_pandas(),
    "gradient --step 0.1": lambda model, rows: (
        model.predict_gradient(rows, step=0.1).to_pandas().add_prefix("slope in ")
    ),
    "total --by vehicle rain --weights km --coverage 0.8": lambda model, rows: model.predict_total(
        rows, ["vehicle", "rain"], "km", 0.8
    ).to_pandas(),
}


@pytest.mark.parametrize("line", TABLES)
def test_a_table_is_pythons_and_replaces_only_its_like(folder, model, test, line, capsys):
    model.save("a")
    test[:20].to_parquet("few.parquet")
    command, options = line.split(maxsplit=1)
    writing = f"{command} a few.parquet {options} --out"
    assert run(f"{writing} out.csv") == 0
    assert run(f"{writing} out.csv") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run(f"{writing} out.csv --overwrite") == 0
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), TABLES[line](model, test[:20]))

    assert run(f"{writing} test.parquet --overwrite") == 1
    assert "does not hold predictions" in capsys.readouterr().err


def test_observe_and_backtest_give_what_python_gives(folder, model, train, test, capsys):
    model.save("a")
    test[:200].to_parquet("few.parquet")
    assert run("observe a few.parquet --out b") == 0
    expected = load("a").observe(test[:200])
    assert load("b").running_coverage_ == expected.running_coverage_
    np.testing.assert_array_equal(load("b").predict(test[-9:]), expected.predict(test[-9:]))

    train[:800].to_parquet("past.parquet")
    parameters = PLAIN | {"order_by": "start"}
    del parameters["refine"]
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in parameters.items())
    assert (
        run(f"backtest past.parquet --target minutes --windows 2 --json --no-refine {flags}") == 0
    )
    report = backtest(RFMGPRegressor(**parameters, refine=False), train[:800], "minutes", 2)
    assert json.loads(capsys.readouterr().out)["by_window"] == report.to_dict()["by_window"]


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
    capsys.readouterr()
    assert run("evaluate a test.csv --by vehicle --json --encoding shift_jis") == 0
    assert set(json.loads(capsys.readouterr().out)["by_group"]) == {"車", "自転車", "van"}
    assert load("a").encoding is None
    assert "vehicle=車" in load("a").encoded_feature_names_
