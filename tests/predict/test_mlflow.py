"""Real MLflow, on a store in a temporary folder."""

import decimal
import json
import os
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from synthetic import ENGINE_OUTPUTS, PLAIN, QUICK, birds, engines, policies, wave

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # which MLflow reads when it is imported
with warnings.catch_warnings(action="ignore"):  # it warns of its own type hints
    import mlflow
    from mlflow.pyfunc.scoring_server import invocations

    import scalerfm.mlflow

pytestmark = pytest.mark.filterwarnings("ignore:Operation with range")  # MLflow's use of pandas


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # to which MLflow adds each model's code
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")


def test_a_logged_model_predicts_at_any_coverage(model, test):
    with mlflow.start_run():
        uri = scalerfm.mlflow.log_model(model, training_rows=True).model_uri
    served = mlflow.pyfunc.load_model(uri)
    signature = served.metadata.signature
    assert signature.inputs.input_names() == list(model.feature_names_in_)

    frame = test[100:130].assign(km=lambda rows: rows.km.astype("int64"))
    for parameters, coverage in (None, 0.95), ({"coverage": 0.5}, 0.5):
        expected = model.predict_table(frame, coverage).to_pandas().set_axis(frame.index)
        pd.testing.assert_frame_equal(served.predict(frame, parameters), expected)
    assert signature.outputs.input_names() == list(expected)
    with pytest.raises(ValueError, match="coverage=95"):
        served.predict(frame, {"coverage": 95.0})
    np.testing.assert_array_equal(scalerfm.mlflow.load_model(uri).predict(frame), expected["mean"])


def test_no_rows_are_logged_unasked(model):
    point = RFMRegressor(**POINT).fit(*wave(50, seed=0)[:2])
    for each in model, point:
        with pytest.raises(ValueError, match=r"training_rows=True.*keep_rows=False"):
            scalerfm.mlflow.log_model(each)
    with pytest.raises(TypeError, match="True or False"):
        scalerfm.mlflow.log_model(model, training_rows="no")
    assert not Path("store").exists()


def test_a_model_without_rows_is_logged_as_it_is():
    x, y, *_ = wave(200, seed=0)
    model = RFMGPRegressor(**PLAIN, keep_rows=False).fit(x, y)
    with mlflow.start_run():
        uri = scalerfm.mlflow.log_model(model).model_uri
    np.testing.assert_array_equal(scalerfm.mlflow.load_model(uri).predict(x), model.predict(x))


@pytest.mark.parametrize("with_example", [False, True])
def test_the_server_answers_json(model, test, with_example):
    frame = test[:20].drop(columns="minutes")
    options = {"input_example": frame} if with_example else {}
    scalerfm.mlflow.save_model(model, "saved", extra_pip_requirements=["polars"], **options)
    served = mlflow.pyfunc.load_model("saved")
    schema = served.metadata.get_input_schema()
    assert schema.input_names() == list(model.feature_names_in_)

    records = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
    request = json.dumps({"dataframe_records": records, "params": {"coverage": 0.8}})
    answer = json.loads(invocations(request, "application/json", served, schema).response)
    bounds = pd.DataFrame(answer["predictions"])[["lower", "upper"]]
    np.testing.assert_allclose(bounds, model.predict_interval(frame, 0.8), 1e-6)


def test_a_point_model_of_an_array_gives_its_mean():
    x, y, *_ = wave(200, seed=0)
    model = RFMRegressor(**QUICK).fit(x, y)
    scalerfm.mlflow.save_model(model, "saved")
    served = mlflow.pyfunc.load_model("saved")
    np.testing.assert_array_equal(served.predict(x)["mean"], model.predict(x))


def test_another_kind_of_model_is_refused():
    mlflow.pyfunc.save_model("other", loader_module="elsewhere", pip_requirements=[])
    with pytest.raises(ValueError, match="was not written by scalerfm"):
        scalerfm.mlflow.load_model("other")


@pytest.mark.parametrize(
    ("estimator", "table", "y"),
    [
        (RFMGPClassifier(**QUICK, calibration_fraction=0.2), birds(400, seed=0)[0], "bird"),
        (RFMGPRegressor(**PLAIN), engines(200, seed=0)[0], ENGINE_OUTPUTS),
    ],
    ids=["classes", "outputs"],
)
def test_other_targets_are_served_with_their_own_columns(estimator, table, y):
    scalerfm.mlflow.save_model(estimator.fit(table, y), "saved")
    served = mlflow.pyfunc.load_model("saved")
    expected = estimator.predict_table(table[:5]).to_pandas()
    pd.testing.assert_frame_equal(served.predict(table[:5]), expected)
    assert served.metadata.signature.outputs.input_names() == list(expected)


POINT = {"n_rounds": 0, "kernel": "laplace", "random_state": 0}


def serve(model, **options):
    scalerfm.mlflow.save_model(model, "saved", **options)
    return mlflow.pyfunc.load_model("saved")


def answer(served, request):
    schema = served.metadata.get_input_schema()
    response = invocations(request, "application/json", served, schema).response
    return pd.DataFrame(json.loads(response)["predictions"])


@pytest.mark.parametrize("with_example", [False, True])
def test_each_row_has_the_noise_that_it_states(with_example):
    x, y, *_ = wave(200, seed=0)
    rows = pd.DataFrame({"a": x[:, 0], "v": np.tile([0.01, 4.0], 100)})
    model = RFMGPRegressor(**PLAIN).fit(rows, y, noise_variance="v")
    served = serve(model, input_example=rows[:2] if with_example else None)
    pd.testing.assert_frame_equal(served.predict(rows), model.predict_table(rows).to_pandas())
    with pytest.warns(UserWarning, match="state no noise_variance"):
        served.predict(rows[["a"]])


def test_each_row_has_its_own_exposure():
    rows = policies(300, seed=0, rate=2)[0]
    model = RFMGPRegressor(**QUICK, likelihood="poisson", calibration_fraction=0.2)
    served = serve(model.fit(rows, "claims", exposure="years"))
    pd.testing.assert_frame_equal(served.predict(rows), model.predict_table(rows).to_pandas())
    with pytest.raises(mlflow.MlflowException, match=r"missing inputs.*years"):
        served.predict(rows.drop(columns="years"))


def awkward_frame():
    rng = np.random.default_rng(0)
    number = rng.integers(1, 4, 60)
    times = pd.date_range("2024-03-01", periods=60, freq="25h", tz="Europe/Berlin")
    columns = {
        "category": pd.Categorical(np.array(list("abcd"))[number]),
        "codes": pd.Categorical(2**60 + number),
        "zoned": times,
        "day": times.date,
        "clock": times.time,
        "month": times.tz_localize(None).to_period("M"),
        "bin": pd.cut(rng.normal(size=60), [-9, 0, 9]),
        "wait": pd.to_timedelta(number, "min"),
        "price": [decimal.Decimal(int(each)) / 4 for each in number],
        "count": pd.array(number, "Int64"),
        "flag": pd.array(number > 1, "boolean"),
        "small": rng.normal(size=60).astype(np.float32),
        "vector": list(rng.normal(size=(60, 3))),
    }
    frame = pd.DataFrame(columns)
    frame.loc[1, ["category", "zoned", "bin", "wait", "count", "flag", "small"]] = None
    return frame, number + rng.normal(size=60)


@pytest.mark.parametrize("form", ["pandas", "arrow", "index", "numbered"])
def test_any_rows_that_the_fit_took_serve_as_the_example(form):
    frame, y = awkward_frame()
    features = list(frame)
    if form == "index":
        frame = frame.set_index("zoned")
    elif form == "numbered":
        frame.columns = features = range(len(features))
    elif form == "arrow":
        frame, features = frame.drop(columns="bin"), None
    model = RFMRegressor(**POINT, features=features).fit(frame, y)
    example = pa.Table.from_pandas(frame[:5]) if form == "arrow" else frame[:5]
    served = serve(model, input_example=example)
    expected = model.predict(frame)
    np.testing.assert_allclose(served.predict(frame)["mean"], expected, atol=1e-5)
    request = Path("saved", "serving_input_example.json").read_text()
    np.testing.assert_allclose(answer(served, request)["mean"], expected[:5], atol=1e-5)


@pytest.mark.parametrize("key", ["dataframe_records", "inputs", "instances"])
def test_ids_that_a_null_has_turned_into_floats_are_refused(key):
    shop = np.tile([1, 2, 3], 20)
    model = RFMRegressor(**POINT, categorical_features=["shop"])
    served = serve(model.fit(pd.DataFrame({"shop": 2**60 + shop}), 10.0 * shop))

    def means(*shops):
        return answer(served, json.dumps({key: [{"shop": each} for each in shops]}))["mean"]

    with pytest.raises(mlflow.MlflowException) as caught:
        means(2**60 + 3, None)
    assert "lost the last digits" in caught.value.serialize_as_json()
    assert means(str(2**60 + 3), None)[0] == pytest.approx(30, abs=0.5)
    assert means(2**60 + 3, 2**60 + 1).tolist() == pytest.approx([30, 10], abs=0.5)


SERVE_ELSEWHERE = """
import importlib.util, mlflow
assert importlib.util.find_spec("scalerfm") is None
served = mlflow.pyfunc.load_model("saved")
import scalerfm_solvers
print(scalerfm_solvers.__file__, served.get_raw_model().n_features_in_, sep="\\n")
"""


def test_a_model_brings_scalerfm_with_it_and_requires_only_its_dependencies():
    scalerfm.mlflow.save_model(RFMRegressor(**POINT).fit(*wave(50, seed=0)[:2]), "saved")
    requirements = Path("saved", "requirements.txt").read_text().split()
    assert f"numpy=={np.__version__}" in requirements
    assert not any("scalerfm" in line or "+" in line for line in requirements)

    # Without `site`, the dependencies can be imported, and an editable install cannot.
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    command = [sys.executable, "-S", "-c", SERVE_ELSEWHERE]
    file, width = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert Path(file).resolve().is_relative_to(Path("saved").resolve())
    assert width == "3"
