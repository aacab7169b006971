"""A fitted model in MLflow, as a pyfunc that `mlflow.pyfunc.load_model` and `mlflow models serve` open."""

import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

try:
    import mlflow
    import pandas as pd  # type: ignore[import-untyped]
    from mlflow.models import Model, ModelSignature, infer_signature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema
except ImportError as error:
    message = "scalerfm.mlflow needs MLflow. Install it with `pip install mlflow`."
    raise ImportError(message) from error

import numpy as np

import scalerfm
from scalerfm._estimators import RFMGPClassifier, RFMGPRegressor, RFMRegressor, load
from scalerfm._predict import class_columns, prediction_columns

__all__ = ["load_model", "log_model", "save_model"]

_COVERAGE = 0.95  # as in `predict_table`

_Estimator = RFMGPRegressor | RFMRegressor | RFMGPClassifier


def log_model(model: _Estimator, name: str = "model", **options: Any) -> Any:
    """Log the model to the active run, and return MLflow's `ModelInfo`.

    The options are those of `mlflow.pyfunc.log_model`, such as ``registered_model_name``. Without
    an ``input_example``, the signature names the columns and leaves their types to the model.
    """
    return _write(mlflow.pyfunc.log_model, model, {"name": name} | options)


def save_model(model: _Estimator, path: str | os.PathLike[str], **options: Any) -> None:
    """As `log_model`, to a folder and without a run."""
    _write(mlflow.pyfunc.save_model, model, {"path": os.fspath(path)} | options)


def load_model(model_uri: str | os.PathLike[str]) -> _Estimator:
    """The estimator itself, with all of its methods. No code is run."""
    folder = Path(mlflow.artifacts.download_artifacts(os.fspath(model_uri)))
    flavor = Model.load(folder).flavors.get("python_function", {})
    if flavor.get("loader_module") != __name__:
        raise ValueError(
            f"{model_uri} was not written by scalerfm.mlflow. Open it with mlflow.pyfunc.load_model."
        )
    model: _Estimator = load(folder / flavor["data"])
    return model


def _write(write: Callable[..., Any], model: _Estimator, options: dict[str, Any]) -> Any:
    defaults: dict[str, Any] = {"signature": _signature(model, options.get("input_example"))}
    if not {"conda_env", "pip_requirements"} & options.keys():
        extra = options.pop("extra_pip_requirements", None) or []
        extra = [f"-r {extra}"] if isinstance(extra, str) else extra
        defaults["pip_requirements"] = [f"scalerfm[mlflow]=={scalerfm.__version__}", *extra]
    with tempfile.TemporaryDirectory() as scratch:
        model.save(folder := Path(scratch) / "model")
        with warnings.catch_warnings():  # the signature needs no example
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            return write(loader_module=__name__, data_path=str(folder), **defaults | options)


def _signature(model: _Estimator, example: Any) -> ModelSignature:
    """MLflow's types would refuse an int64 for a double, or a time with a zone. So none is the default."""
    fitted = model._fitted()
    names = list(dict.fromkeys(fitted.columns))
    if example is not None:
        inputs = infer_signature(example).inputs
    elif fitted.schema.named or not set(names) <= set(fitted.schema.array_columns):
        inputs = Schema([ColSpec(AnyType(), name) for name in names])
    else:
        inputs = Schema([ColSpec(AnyType()) for _ in fitted.schema.array_columns])
    if isinstance(model, RFMRegressor):
        return ModelSignature(inputs, Schema([ColSpec("double", name) for name in _means(model)]))
    outputs = Schema([ColSpec(_type_of(name), name) for name in _columns(model)])
    parameters = ParamSchema([ParamSpec("coverage", "double", _COVERAGE)])
    return ModelSignature(inputs, outputs, parameters)


def _means(model: RFMRegressor) -> list[str]:
    return [f"mean of {name}" for name in model._output_names] or ["mean"]


def _columns(model: RFMGPRegressor | RFMGPClassifier) -> list[str]:
    if isinstance(model, RFMGPClassifier):
        return class_columns([], model._fitted().classes, with_sets=model.n_calibration_rows_ > 0)
    return prediction_columns([], np.empty(0), model._output_names)


def _type_of(column: str) -> Any:
    if column == "prediction":
        return AnyType()
    return "boolean" if column.startswith(("extrapolating", "set has")) else "double"


class _Pyfunc:
    def __init__(self, model: _Estimator) -> None:
        self.model = model

    def get_raw_model(self) -> _Estimator:
        return self.model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        if isinstance(self.model, RFMRegressor):
            frame = pd.DataFrame(self.model.predict(data), columns=_means(self.model))
        else:
            coverage = (params or {}).get("coverage", _COVERAGE)
            frame = self.model.predict_table(data, coverage).to_pandas()
        return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame


def _load_pyfunc(path: str) -> _Pyfunc:
    """MLflow calls this by name."""
    return _Pyfunc(load(path))
