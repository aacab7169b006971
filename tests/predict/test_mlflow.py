"""Real MLflow, on a store in a temporary folder."""

import json
import os
import warnings

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from synthetic import ENGINE_OUTPUTS, PLAIN, QUICK, birds, engines, wave

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # which MLflow reads when it is imported
with warnings.catch_warnings(action="ignore"):  # it warns of its own type hints
    import mlflow
    from mlflow.pyfunc.scoring_server import invocations

    import scalerfm.mlflow


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")


def test_a_logged_model_predicts_at_any_coverage(model, test):
    with mlflow.start_run():
        uri = scalerfm.mlflow.log_model(model).model_uri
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


@pytest.mark.filterwarnings("ignore:Operation with range")  # MLflow's own use of pandas
@pytest.mark.parametrize("with_example", [False, True])
def test_the_server_answers_json(model, test, with_example):
    frame = test[:20].drop(columns="minutes")
    options = {"input_example": frame} if with_example else {}
    scalerfm.mlflow.save_model(model, "saved", extra_pip_requirements=["polars"], **options)
    served = mlflow.pyfunc.load_model("saved")
    schema = served.metadata.get_input_schema()
    assert (schema.to_dict()[0]["type"] == "double") == with_example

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
