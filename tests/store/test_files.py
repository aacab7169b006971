"""Saved models and written predictions, and what a failure leaves behind."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from scalerfm import RFMGPRegressor, load
from scalerfm._store import FORMAT
from scalerfm_solvers._shards import BLOCK_ROWS
from synthetic import PLAIN, QUICK, wave

SAVED = Path(__file__).parents[1] / "saved"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "parameters",
    [
        {"posterior": "exact", "calibration": "sharp-gp", "features": np.array(["km", "zone"])},
        {
            "posterior": "exact",
            "solver": "eigenpro",
            "device": torch.device("cpu"),
            "refine": False,
        },
        {
            "posterior": "nystrom",
            "calibration": None,
            "target_bounds": (-50, None),
            "n_centres": np.int64(50),
        },
        {"posterior": "vecchia", "order_by": ["start"], "horizon": datetime.timedelta(days=2)},
        {"features": ["km"], "feature_matrix": np.eye(1), "calibration": "residual"},
    ],
)
def test_a_model_comes_back_whole(parameters, train, tmp_path):
    model = RFMGPRegressor(**QUICK | parameters, calibration_fraction=0.2).fit(
        train[:500], "minutes"
    )
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.evaluate(train[500:]) == model.evaluate(train[500:])
    np.testing.assert_array_equal(loaded.feature_matrix_, model.feature_matrix_)
    for name, value in (model.get_params() | {"device": "auto"}).items():
        np.testing.assert_array_equal(loaded.get_params()[name], value)


def test_a_loaded_model_can_be_saved_over_itself(model, test, tmp_path):
    model.save(tmp_path)
    loaded = load(tmp_path).calibrate(test, by="vehicle")
    loaded.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    np.testing.assert_array_equal(
        load(tmp_path).predict_interval(test), loaded.predict_interval(test)
    )


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["numpy.save", "os.fsync", "pathlib.Path.replace"])
@pytest.mark.parametrize("name", ["existing", "new"])
def test_a_failed_save_changes_nothing(model, name, step, failure, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise failure

    model.save(tmp_path / "existing")
    before = contents(tmp_path)
    monkeypatch.setattr(step, fail)
    with pytest.raises(type(failure)):
        model.save(tmp_path / name)
    assert contents(tmp_path) == before


def test_saving_never_replaces_what_is_not_a_model(model, tmp_path):
    (tmp_path / "model.json").write_text("{}")
    for path in tmp_path, tmp_path / "model.json":
        with pytest.raises(FileExistsError, match="is not a scalerfm model"):
            model.save(path)
    with pytest.raises(FileNotFoundError, match=r"does not exist\. Create it"):
        model.save(tmp_path / "no" / "model")
    assert contents(tmp_path) == {tmp_path / "model.json": b"{}"}


@pytest.mark.parametrize(
    "damage",
    [
        "cut array",
        "flipped bit",
        "edited number",
        "lost array",
        "cut manifest",
        "foreign class",
        "newer",
    ],
)
def test_a_damaged_or_newer_model_is_refused(damage, tmp_path):
    shutil.copytree(SAVED / "format-1" / "exact", folder := tmp_path / "model")
    array = next(folder.glob("*/3.npy"))
    manifest = folder / "model.json"
    text = manifest.read_text()
    {
        "cut array": lambda: array.write_bytes(array.read_bytes()[:-4]),
        "flipped bit": lambda: array.write_bytes(
            array.read_bytes()[:-1] + bytes([array.read_bytes()[-1] ^ 1])
        ),
        "edited number": lambda: manifest.write_text(
            text.replace('"lengthscale": 1.0', '"lengthscale": 2.0')
        ),
        "lost array": array.unlink,
        "cut manifest": lambda: manifest.write_text(text[:500]),
        "foreign class": lambda: manifest.write_text(text.replace('"Schema"', '"Popen"')),
        "newer": lambda: manifest.write_text(
            json.dumps(json.loads(text) | {"scalerfm_format": FORMAT + 1})
        ),
    }[damage]()
    with pytest.raises(ValueError, match="Upgrade scalerfm" if damage == "newer" else "is damaged"):
        load(folder)


@pytest.fixture(scope="module")
def small():
    x, y, *_ = wave(300, seed=0)
    return RFMGPRegressor(**PLAIN, posterior="nystrom").set_params(n_centres=20).fit(x, y)


def queries(n):
    return pd.DataFrame(wave(n, seed=1)[0], columns=["x0", "x1", "x2"]).assign(
        id=np.arange(n).astype(str)
    )


@pytest.mark.parametrize(("out", "files"), [("out.parquet", 0), ("out", 2)])
def test_predictions_stream_in_order(small, out, files, tmp_path):
    table = queries(4 * BLOCK_ROWS + 10)
    table.loc[5, "x0"] = 50
    table.to_parquet(tmp_path / "in.parquet", row_group_size=50_000)
    small.predict_parquet(
        tmp_path / "in.parquet", tmp_path / out, coverage=0.9, quantiles=[0.5], keep=["id"]
    )
    written = pd.read_parquet(tmp_path / out)
    some = table[::1_000]
    expected = np.c_[
        *small.predict(some, return_std=True), small.predict_quantiles(some, [0.05, 0.95, 0.5])
    ]
    assert list(written) == ["id", "mean", "std", "lower", "upper", "q0.5", "extrapolating"]
    assert written.id.equals(table.id)
    pd.testing.assert_frame_equal(
        small.predict_table(table[:9], 0.9, [0.5], "id").to_pandas(), written[:9]
    )
    np.testing.assert_allclose(written.iloc[::1_000, 1:6], expected, atol=1e-9)
    assert written.extrapolating[5]
    assert written.extrapolating.mean() < 0.1
    assert len(list(tmp_path.glob("out/*.parquet"))) == files


@pytest.mark.parametrize("out", ["out.parquet", "out"])
def test_a_failure_in_mid_stream_leaves_the_previous_output(small, out, tmp_path):
    table = queries(BLOCK_ROWS + 10)
    small.predict_parquet(table[:5], tmp_path / out)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        small.predict_parquet(table, tmp_path / out)
    table.loc[BLOCK_ROWS + 5, "x0"] = np.inf
    with pytest.raises(ValueError, match="infinite"):
        small.predict_parquet(table, tmp_path / out, overwrite=True)
    assert contents(tmp_path) == before
    small.predict_parquet(table[:7], tmp_path / out, overwrite=True)
    assert len(pd.read_parquet(tmp_path / out)) == 7
    assert [path.name for path in tmp_path.iterdir()] == [out]


def test_output_never_destroys_the_input_or_other_files(small, tmp_path):
    queries(5).to_parquet(source := tmp_path / "in.parquet")
    for out in source, tmp_path:
        with pytest.raises(ValueError, match="would destroy the input"):
            small.predict_parquet(source, out, overwrite=True)
    with pytest.raises(FileExistsError, match="files that are not predictions"):
        small.predict_parquet(queries(5), tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="two columns called 'mean'"):
        small.predict_parquet(queries(5).assign(mean=1), tmp_path / "out.parquet", keep=["mean"])
    assert list(tmp_path.iterdir()) == [source]
