"""What each command does. It gets only the options that the user gave."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import scalerfm

if TYPE_CHECKING:
    import pyarrow as pa

    from scalerfm import Report, RFMGPRegressor

Options = dict[str, Any]


def fit(options: Options) -> None:
    from scalerfm._store import check_destination

    out = options.pop("out", None)
    dry_run = options.pop("dry_run", False)
    table = [options.pop(name, None) for name in ("data", "target", "sample_weight", "groups")]
    estimator = scalerfm.RFMGPRegressor(**options)
    if dry_run:
        print(estimator.plan(*table))
    elif out is None:
        raise ValueError("--out is needed, unless this is a --dry-run. Give the folder to write.")
    else:
        check_destination(out, estimator.storage_options)
        _save(estimator.fit(*table), out)


def predict(options: Options) -> None:
    _load(options).predict_parquet(**options)


def calibrate(options: Options) -> None:
    _change(options, scalerfm.RFMGPRegressor.calibrate)


def observe(options: Options) -> None:
    _change(options, scalerfm.RFMGPRegressor.observe)


def evaluate(options: Options) -> None:
    as_json = options.pop("json", False)
    model = _load(options)
    _show(model.evaluate(**options), as_json)


def backtest(options: Options) -> None:
    as_json = options.pop("json", False)
    names = "data", "y", "windows", "start", "method", "coverage"
    own = {name: options.pop(name) for name in names if name in options}
    _show(scalerfm.backtest(scalerfm.RFMGPRegressor(**options), **own), as_json)


def explain(options: Options) -> None:
    from scalerfm._predict import effects_table

    _write(options, lambda model, data: effects_table(model.explain(data, **options)))


def neighbours(options: Options) -> None:
    _write(options, lambda model, data: model.neighbours(data, **options))


def gradient(options: Options) -> None:
    from scalerfm._predict import named_slopes

    _write(options, lambda model, data: named_slopes(model.predict_gradient(data, **options)))


def total(options: Options) -> None:
    _write(options, lambda model, data: model.predict_total(data, **options))


def _change(options: Options, method: Callable[..., "RFMGPRegressor"]) -> None:
    from scalerfm._store import check_destination

    out = options.pop("out")
    check_destination(out, options.get("storage_options"))
    model = _load(options)
    _save(method(model, **options), out)


def _write(options: Options, make: Callable[["RFMGPRegressor", str], "pa.Table"]) -> None:
    """By the time of ``make``, the options that are left are its own."""
    from scalerfm._predict import checked_output, write_tables

    data = options.pop("data")
    out = options.pop("out")
    overwrite = options.pop("overwrite", False)
    checked_output(out, overwrite, data, options.get("storage_options"))
    model = _load(options)
    table = make(model, data)
    with model._running(client=None) as workspace:
        write_tables([table], out, overwrite, [data], workspace)


def _show(report: "Report", as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def _save(model: "RFMGPRegressor", folder: str) -> None:
    """--encoding tells of one command's DATA, so a later command must not inherit it."""
    model.set_params(encoding=None).save(folder)


def _load(options: Options) -> "RFMGPRegressor":
    """Takes its own options out of the dictionary."""
    from scalerfm._runtime import without_secrets

    path = options.pop("model")
    own = {name: options.pop(name, None) for name in ("memory_limit", "storage_options")}
    model = scalerfm.load(path, **own)
    if not isinstance(model, scalerfm.RFMGPRegressor):
        raise TypeError(
            f"{without_secrets(path)} is an RFMRegressor, which has no intervals. Use it from Python, or fit again."
        )
    for name in "backend", "device", "scratch_dir", "encoding", "worker_timeout":
        if name in options:
            model.set_params(**{name: options.pop(name)})
    model.set_params(**{name: options.pop(name, None) for name in ("n_jobs", "verbose", "client")})
    return model
