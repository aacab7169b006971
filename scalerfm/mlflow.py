"""A fitted model in MLflow, as a pyfunc that `mlflow.pyfunc.load_model` and `mlflow models serve` open."""

import importlib.util
import json
import os
import tempfile
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

try:
    import mlflow
    import pandas as pd  # type: ignore[import-untyped]
    from mlflow.models import Model, ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.utils.proto_json_utils import NumpyEncoder
    from packaging.requirements import Requirement
    from packaging.version import Version
except ImportError as error:
    message = "scalerfm.mlflow needs MLflow. Install it with `pip install mlflow`."
    raise ImportError(message) from error

import numpy as np

from scalerfm._estimators import RFMGPClassifier, RFMGPRegressor, RFMRegressor, load
from scalerfm._outputs import class_columns, prediction_columns

__all__ = ["load_model", "log_model", "save_model"]

_COVERAGE = 0.95  # as in `predict_table`
_PACKAGES = ("scalerfm", "scalerfm_dask", "scalerfm_solvers")

_Estimator = RFMGPRegressor | RFMRegressor | RFMGPClassifier


def log_model(
    model: _Estimator, name: str = "model", *, training_rows: bool = False, **options: Any
) -> Any:
    """Log the model to the active run, and return MLflow's `ModelInfo`.

    Whoever can read the run can read the rows that a model holds. So any model but one fitted with
    ``keep_rows=False`` is refused, unless ``training_rows`` is True.

    The options are those of `mlflow.pyfunc.log_model`, such as ``registered_model_name``. The
    signature names the columns and leaves their types to the model. scalerfm's own code goes with
    the model, so the environment that serves it needs only scalerfm's dependencies.
    """
    if not isinstance(training_rows, bool | np.bool_):
        raise TypeError(f"training_rows={training_rows!r} is not valid. It must be True or False.")
    if model._fitted().holds_rows and not training_rows:
        raise ValueError(
            f"This {type(model).__name__} holds training rows, and whoever can read the run could "
            "read them. Pass training_rows=True to upload them, or log an RFMGPRegressor or an "
            "RFMGPClassifier that was fitted with keep_rows=False."
        )
    return _write(mlflow.pyfunc.log_model, model, {"name": name} | options)


def save_model(model: _Estimator, path: str | os.PathLike[str], **options: Any) -> None:
    """As `log_model`, to a folder and without a run. Like `save`, it writes any rows that the model holds."""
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
    example = options.get("input_example")
    rows, *parameters = example if isinstance(example, tuple) else (example,)
    rows = rows.to_pandas() if hasattr(rows, "to_pandas") else rows  # from Arrow or Polars
    defaults: dict[str, Any] = {"signature": _signature(model, rows)}
    if isinstance(rows, pd.DataFrame):
        request = _as_request(rows)
        options["input_example"] = (request, *parameters) if parameters else request
    options["code_paths"] = [*_own_code(), *(options.get("code_paths") or [])]
    if not {"conda_env", "pip_requirements"} & options.keys():
        extra = options.pop("extra_pip_requirements", None) or []
        extra = [f"-r {extra}"] if isinstance(extra, str) else extra
        defaults["pip_requirements"] = [*_dependencies(), *extra]
    with tempfile.TemporaryDirectory() as scratch:
        model.save(folder := Path(scratch) / "model")
        with warnings.catch_warnings():  # the signature needs no example
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            return write(loader_module=__name__, data_path=str(folder), **defaults | options)


def _own_code() -> list[str]:
    """The folders of scalerfm's packages. A package of that name on an index need not be this one."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]


def _dependencies() -> list[str]:
    """Those of scalerfm and of this module, as installed. No index has a build such as "+cpu"."""
    needs = map(Requirement, metadata.requires("scalerfm") or ())
    names = [
        need.name
        for need in needs
        if need.marker is None or need.marker.evaluate({"extra": "mlflow"})
    ]
    return list(map(_pinned, names))


def _pinned(name: str) -> str:
    try:
        return f"{name}=={Version(metadata.version(name)).public}"
    except metadata.PackageNotFoundError:  # it came under another name, as from conda
        return name


def _as_request(example: pd.DataFrame) -> pd.DataFrame:
    """The rows as a client would send them, since MLflow saves an example as JSON without its index."""
    levels = [name for name in example.index.names if name is not None and name not in example]
    return example.reset_index(levels).astype(object).map(_as_json)


def _as_json(value: Any) -> Any:
    """A value that JSON lacks, or that a float would round, becomes text, which the model reads too."""
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, int | np.integer) and float(value) != int(value):
        return str(value)
    try:
        json.dumps(value, cls=NumpyEncoder)
    except TypeError:
        return str(value)
    return value


def _inputs(model: _Estimator, example: Any) -> Schema | None:
    """Every column that a prediction may read, since MLflow drops any other.

    They have no types: MLflow's would refuse an int64 for a double, a category, or a time with a zone.
    """
    fitted = model._fitted()
    schema = fitted.schema
    names = list(dict.fromkeys(fitted.columns))
    if not schema.named and set(names) <= set(schema.array_columns):
        return Schema([ColSpec(AnyType()) for _ in schema.array_columns])

    if isinstance(example, pd.DataFrame):
        has_text_names = all(isinstance(name, str) for name in example.columns)
        optional = set(example.index.names)  # where MLflow does not look
    else:
        has_text_names = not any(name.isdigit() for name in names)
        optional = set()
    if not has_text_names:  # MLflow would not find the column 0 by the name "0"
        return None
    known = schema.encoder.known_noise
    if known is not None and known.name is not None and known.name not in names:
        names.append(known.name)
        optional.add(known.name)
    if schema.exposure_name not in (None, *names):
        names.append(str(schema.exposure_name))
        if isinstance(example, pd.DataFrame) and schema.exposure_name not in example:
            optional.add(names[-1])
    return Schema([ColSpec(AnyType(), name, required=name not in optional) for name in names])


def _signature(model: _Estimator, example: Any) -> ModelSignature:
    inputs = _inputs(model, example)
    if isinstance(model, RFMRegressor):
        return ModelSignature(inputs, Schema([ColSpec("double", name) for name in _means(model)]))
    outputs = Schema([ColSpec(_type_of(name), name) for name in _columns(model)])
    parameters = ParamSchema([ParamSpec("coverage", "double", _COVERAGE)])
    return ModelSignature(inputs, outputs, parameters)


def _means(model: RFMRegressor) -> list[str]:
    return [f"mean of {name}" for name in model._output_names] or ["mean"]


def _columns(model: RFMGPRegressor | RFMGPClassifier) -> list[str]:
    if isinstance(model, RFMGPClassifier):
        return class_columns([], model._head.classes, with_sets=model.n_calibration_rows_ > 0)
    return prediction_columns([], np.empty(0), model._output_names)


def _type_of(column: str) -> Any:
    if column == "prediction":
        return AnyType()
    return "boolean" if column.startswith(("extrapolating", "set has")) else "double"


class _Refusal(mlflow.MlflowException, ValueError, TypeError):  # type: ignore[misc]
    """The estimator's error for a bad request. MLflow's server passes on only its own kind's message."""


class _Pyfunc:
    def __init__(self, model: _Estimator) -> None:
        self.model = model

    def get_raw_model(self) -> _Estimator:
        return self.model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        try:
            frame = self._frame(data, (params or {}).get("coverage", _COVERAGE))
        except (ValueError, TypeError) as error:
            raise _Refusal.invalid_parameter_value(str(error)) from error
        return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame

    def _frame(self, data: Any, coverage: float) -> pd.DataFrame:
        if isinstance(self.model, RFMRegressor):
            return pd.DataFrame(self.model.predict(data), columns=_means(self.model))
        return self.model.predict_table(data, coverage).to_pandas()


def _load_pyfunc(path: str) -> _Pyfunc:
    """MLflow calls this by name."""
    return _Pyfunc(load(path))
