"""What each command does. It gets only the options that the user gave."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import scalerfm

Options = dict[str, Any]

_OF_THE_RUN = "backend", "device", "scratch_dir", "encoding", "worker_timeout"


def fit(options: Options) -> None:
    from scalerfm._store import check_destination

    out = options.pop("out", None)
    dry_run = options.pop("dry_run", False)
    table = _taken(options, "sample_weight", "groups", "noise_variance", "exposure")
    table |= {"X": options.pop("data"), "y": options.pop("target")}
    estimator = _estimator(options)
    if dry_run:
        print(_use(estimator, "plan", table))
    elif out is None:
        raise ValueError("--out is needed, unless this is a --dry-run. Give the folder to write.")
    else:
        check_destination(out, estimator.storage_options)
        _save(_use(estimator, "fit", table), out)
        if estimator.report_ is not None:
            print(f"On the held-out rows:\n\n{estimator.report_}")


def predict(options: Options) -> None:
    model, own = _load(options)
    _use(model, "predict_parquet", own)


def sample(options: Options) -> None:
    model, own = _load(options)
    _use(model, "sample_parquet", own)


def calibrate(options: Options) -> None:
    _change(options, "calibrate")


def observe(options: Options) -> None:
    _change(options, "observe")


def evaluate(options: Options) -> None:
    as_json = options.pop("json", False)
    model, own = _load(options)
    _show(_use(model, "evaluate", own), as_json)


def backtest(options: Options) -> None:
    as_json = options.pop("json", False)
    own = _taken(options, "data", "y", "windows", "start", "method", "coverage")
    own |= _taken(options, "sample_weight", "groups", "noise_variance", "exposure")
    model = _estimator(options)
    _show(scalerfm.backtest(model, **_with_targets(model, own)), as_json)


def explain(options: Options) -> None:
    from scalerfm._outputs import effects_table

    _write(options, "explain", effects_table)


def neighbours(options: Options) -> None:
    _write(options, "neighbours")


def gradient(options: Options) -> None:
    from scalerfm._outputs import named_slopes

    _write(options, "predict_gradient", named_slopes)


def total(options: Options) -> None:
    _write(options, "predict_total")


def doctor(options: Options) -> None:
    from scalerfm._cli.doctor import examine

    _here_and_on_workers(examine, options["client"])


def compile(options: Options) -> None:
    from scalerfm._cli.compiling import compile_loops

    _here_and_on_workers(compile_loops, options["client"])


def _here_and_on_workers(job: Callable[[Any], str], client: Any) -> None:
    """Print what the job says, which is given Dask's `Worker` or None. No worker's failure hides the rest."""
    print(job(None), flush=True)
    if client is None:
        return
    from scalerfm._runtime import Progress
    from scalerfm_dask._workers import Workers

    workers = Workers(client, scalerfm.__version__, 0, Progress(verbose=0).waiting)
    answers = workers.answers(job)
    if not answers:
        raise ConnectionError("The cluster has no workers. Start some, and run this again.")
    for address, answer in sorted(answers.items()):
        print(f"\nWorker {address}\n{answer}")
    if failed := [address for address, answer in answers.items() if isinstance(answer, Exception)]:
        raise ChildProcessError(f"These workers failed, as is shown above: {', '.join(failed)}")


def _estimator(options: Options) -> Any:
    """The options that are left are its parameters."""
    kind = scalerfm.RFMGPClassifier if options.pop("classify", False) else scalerfm.RFMGPRegressor
    return _call(kind, kind, options)


def _change(options: Options, method: str) -> None:
    from scalerfm._store import check_destination

    out = options.pop("out")
    check_destination(out, options.get("storage_options"))
    model, own = _load(options)
    _save(_use(model, method, own), out)


def _write(
    options: Options, method: str, as_table: Callable[[Any], Any] = lambda table: table
) -> None:
    from scalerfm._outputs import checked_output, write_tables

    data = options.pop("data")
    out = options.pop("out")
    overwrite = options.pop("overwrite", False)
    checked_output(out, overwrite, data, options.get("storage_options"))
    model, own = _load(options)
    table = as_table(_use(model, method, own | {"X": data}))
    with model._running(client=None) as workspace:
        write_tables([table], out, overwrite, [data], workspace)


def _show(report: Any, as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def _save(model: Any, folder: str) -> None:
    """--encoding tells of one command's DATA, so a later command must not inherit it."""
    model.set_params(encoding=None).save(folder)


def _load(options: Options) -> tuple[Any, Options]:
    """The model, and the options that are left for its method."""
    from scalerfm._io import without_secrets

    left = dict(options)
    path = left.pop("model")
    model = scalerfm.load(path, **_taken(left, "memory_limit", "storage_options"))
    if isinstance(model, scalerfm.RFMRegressor):
        raise TypeError(
            f"{without_secrets(path)} is an RFMRegressor, which has no intervals. Use it from Python, or fit again."
        )
    model.set_params(n_jobs=None, verbose=None)
    return model.set_params(**_taken(left, *_OF_THE_RUN, "n_jobs", "verbose", "client")), left


def _use(model: Any, method: str, options: Options) -> Any:
    if not hasattr(model, method):
        raise TypeError(
            f"This command is for regression, and the model is an {type(model).__name__}."
        )
    return _call(getattr(model, method), type(model), _with_targets(model, options))


def _with_targets(model: Any, options: Options) -> Options:
    """--target gives a list, which for one output becomes its name."""
    if len(targets := options.get("y", ())) == 1:
        return options | {"y": targets[0]}
    if targets and isinstance(model, scalerfm.RFMGPClassifier):
        raise ValueError("A classifier has one target. Give --target once.")
    return options


def _call(function: Callable[..., Any], kind: type, options: Options) -> Any:
    if strangers := [
        name for name in options if name not in inspect.signature(function).parameters
    ]:
        flag = strangers[0].replace("_", "-")
        raise ValueError(f"--{flag} does not apply to an {kind.__name__}. Leave it out.")
    return function(**options)


def _taken(options: Options, *names: str) -> Options:
    """Those that were given, which leave the options."""
    return {name: options.pop(name) for name in names if name in options}
