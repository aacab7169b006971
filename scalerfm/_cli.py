"""The `scalerfm` command. Heavy imports wait until the arguments have been parsed."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import scalerfm

if TYPE_CHECKING:
    from scalerfm import RFMGPRegressor

Options = dict[str, Any]
Add = Callable[..., Any]  # a command's `add_argument`

_COLUMN: Options = {"metavar": "COLUMN"}
_COLUMNS: Options = {"metavar": "COLUMN", "nargs": "+", "action": "extend"}
# What a bad table, path or setting raises. Anything else is our fault, and keeps its traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, FloatingPointError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            with ExitStack() as stack:
                options["client"] = _client(options, stack)
                options.pop("run")(options)
        except _USER_ERRORS as error:
            _complain("error", error)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


def _complain(kind: str, message: object) -> None:
    print(f"scalerfm: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _client(options: Options, stack: ExitStack) -> Any:
    workers = options.pop("workers", None)
    scheduler = options.pop("scheduler", None)
    if workers is None and scheduler is None:
        return None
    try:
        from distributed import Client
        from scalerfm_dask import local_client
    except ImportError as error:
        raise ImportError(
            "--workers and --scheduler need Dask. Install scalerfm's `dask` extra."
        ) from error
    if scheduler is not None:
        return stack.enter_context(Client(scheduler))
    return stack.enter_context(local_client(workers, options.get("n_jobs")))


def _fit(options: Options) -> None:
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


def _predict(options: Options) -> None:
    _load(options).predict_parquet(**options)


def _calibrate(options: Options) -> None:
    from scalerfm._store import check_destination

    out = options.pop("out")
    check_destination(out, options.get("storage_options"))
    model = _load(options)
    _save(model.calibrate(**options), out)


def _evaluate(options: Options) -> None:
    as_json = options.pop("json", False)
    model = _load(options)
    report = model.evaluate(**options)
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


def _or_none(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def value(text: str) -> Any:
        return None if text.lower() == "none" else convert(text)

    return value


def _storage_options(text: str) -> Options:
    """No error may quote the text, which holds credentials."""
    try:
        options = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except (OSError, ValueError):
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("must be a JSON object, or a file that holds one")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalerfm", description="Regression with calibrated intervals."
    )
    parser.add_argument("--version", action="version", version=scalerfm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    table = {
        "fit": (_fit, _fit_arguments, "Fit and calibrate a model."),
        "predict": (
            _predict,
            _predict_arguments,
            "Write means, intervals and quantiles to Parquet or CSV.",
        ),
        "calibrate": (
            _calibrate,
            _calibrate_arguments,
            "Replace a model's calibration with one from new rows.",
        ),
        "evaluate": (_evaluate, _evaluate_arguments, "Score a model on held-out rows."),
    }
    for name, (run, own_arguments, summary) in table.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,  # so that the estimator's own defaults hold
            allow_abbrev=False,
        )
        command.set_defaults(run=run)
        _shared_arguments(command, takes_model=run is not _fit)
        own_arguments(command.add_argument)
    return parser


def _shared_arguments(command: argparse.ArgumentParser, takes_model: bool) -> None:
    add = command.add_argument
    if takes_model:
        add("model", metavar="MODEL", help="a saved model's folder or URL")
    add("data", metavar="DATA", help="a Parquet or CSV file, folder, quoted glob or URL")
    add("--encoding", help="of CSV files (default: UTF-8, UTF-16 or Windows-1252)")
    add("--backend", help="auto, cpu, triton, keops or torch")
    add("--device", type=lambda text: text.split(","), help="auto, cpu, or such as cuda:0,cuda:1")
    add("--memory-limit", metavar="SIZE", help="of each process, such as 2GB")
    add("--scratch-dir", metavar="FOLDER", help="a folder or URL for rows that go to disk")
    add(
        "--storage-options",
        type=_storage_options,
        metavar="JSON",
        help="for fsspec, wherever a path is a URL: a JSON object, or a file that holds one",
    )
    cluster = command.add_mutually_exclusive_group()
    cluster.add_argument("--workers", type=int, metavar="N", help="start a local Dask cluster")
    cluster.add_argument("--scheduler", metavar="ADDRESS", help="join a Dask cluster")
    add(
        "--worker-timeout",
        type=_or_none(str),
        metavar="TIME",
        help="how long to wait for a worker: such as 2h, or none for ever (default: 10m)",
    )
    add("--n-jobs", type=int, metavar="N", help="threads (default: all cores)")
    add("--verbose", action="store_const", const=1, help="show progress even outside a terminal")
    add("--quiet", action="store_const", const=0, dest="verbose", help="show no progress")


def _fit_arguments(add: Add) -> None:
    add("--target", required=True, **_COLUMN)
    add("--out", metavar="MODEL", help="the folder or URL to write")
    add("--dry-run", action="store_true", help="print the plan and its costs, and fit nothing")
    add("--checkpoint-dir", metavar="FOLDER", help="save each stage here, and resume from it")
    add("--features", **_COLUMNS, help="default: all the other columns")
    add("--categorical-features", **_COLUMNS, help="numeric columns that hold codes")
    add("--sample-weight", **_COLUMN)
    add("--groups", **_COLUMN, help="rows of one group are never split up")
    add("--order-by", **_COLUMNS, help="the time, if the future is to be predicted")
    add("--horizon", help="how far ahead: such as 12h or 7d, or a number in the time's units")
    add("--effort", help="fast, balanced or best")
    add("--trees", action=argparse.BooleanOptionalAction, help="default: where they help")
    add("--kernel", help="auto, laplace, matern32, matern52 or rbf")
    add("--feature-matrix", help="full, diagonal or identity")
    add("--solver", help="auto, direct, nystrom, cg, eigenpro or falkon")
    add("--preconditioner", help="auto, combined, nystrom or vecchia")
    add("--tolerance", type=float)
    add("--max-steps", type=int, metavar="N")
    add("--variance", help="auto, solve or bound")
    add("--posterior", help="auto, exact, nystrom or vecchia")
    add("--refine", action=argparse.BooleanOptionalAction)
    add("--noise", help="varying or constant")
    add("--calibration", type=_or_none(str), help="sharp, sharp-gp, scaled, residual or none")
    add("--calibration-fraction", type=float, metavar="SHARE")
    add("--target-transform", type=_or_none(str), help="log or log1p")
    add(
        "--target-bounds",
        type=_or_none(float),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="either may be none",
    )
    for count in "rounds", "centres", "neighbours":
        add(f"--n-{count}", type=int, metavar="N")
    for cap in "round", "global", "refine", "tuning", "calibration":
        add(f"--max-{cap}-rows", type=_or_none(int), metavar="N", help="none lifts the cap")
    add("--random-state", type=int, metavar="SEED")


def _predict_arguments(add: Add) -> None:
    add("--out", required=True, metavar="FILE", help="a .parquet, .csv or .tsv file, or a folder")
    add("--coverage", type=float, help="default: 0.95")
    add("--quantiles", type=float, nargs="+", action="extend", metavar="LEVEL")
    add("--keep", **_COLUMNS, help="input columns to copy to the output")
    add("--overwrite", action="store_true")


def _calibrate_arguments(add: Add) -> None:
    add(
        "--out",
        required=True,
        metavar="MODEL",
        help="the folder to write, which may be MODEL itself",
    )
    add("--target", dest="y", **_COLUMN, help="default: the one that the model was fitted to")
    add("--by", **_COLUMN, help="calibrate each of its groups")


def _evaluate_arguments(add: Add) -> None:
    add("--target", dest="y", **_COLUMN, help="default: the one that the model was fitted to")
    add("--by", **_COLUMN, help="also score each of its groups")
    add("--coverage", type=float, help="default: 0.95")
    add("--json", action="store_true")
