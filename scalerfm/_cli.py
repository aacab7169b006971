"""The `scalerfm` command. Heavy imports wait until the arguments have been parsed."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import scalerfm

if TYPE_CHECKING:
    from scalerfm import RFMGPRegressor

_SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
# What a bad table, path or setting raises. Anything else is a fault of ours, and keeps its traceback.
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


def _client(options: dict[str, Any], stack: ExitStack) -> Any:
    workers, scheduler = options.pop("workers", None), options.pop("scheduler", None)
    if workers is None and scheduler is None:
        return None
    try:
        from distributed import Client
        from scalerfm_dask import local_client
    except ImportError as error:
        raise ImportError("--workers and --scheduler need Dask. Install scalerfm's `dask` extra.") from error
    return stack.enter_context(local_client(workers, options.get("n_jobs")) if scheduler is None else Client(scheduler))


def _fit(options: dict[str, Any]) -> None:
    from scalerfm._store import check_destination

    out, dry_run = options.pop("out", None), options.pop("dry_run", False)
    table = [options.pop(name, None) for name in ("data", "target", "sample_weight", "groups")]
    estimator = scalerfm.RFMGPRegressor(**options)
    if dry_run:
        print(estimator.plan(*table))
    elif out is None:
        raise ValueError("--out is needed, unless this is a --dry-run. Give the folder to write.")
    else:
        folder = check_destination(out)
        estimator.fit(*table).save(folder)


def _predict(options: dict[str, Any]) -> None:
    _load(options).predict_parquet(**options)


def _calibrate(options: dict[str, Any]) -> None:
    from scalerfm._store import check_destination

    out, model = check_destination(options.pop("out")), _load(options)
    model.calibrate(**options).save(out)


def _evaluate(options: dict[str, Any]) -> None:
    as_json, model = options.pop("json", False), _load(options)
    report = model.evaluate(**options)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def _load(options: dict[str, Any]) -> "RFMGPRegressor":
    """Takes its own options out of the dictionary."""
    model = scalerfm.load(path := options.pop("model"), memory_limit=options.pop("memory_limit", None))
    if not isinstance(model, scalerfm.RFMGPRegressor):
        raise TypeError(f"{path} is an RFMRegressor, which has no intervals. Use it from Python, or fit again.")
    given = {name: options.pop(name) for name in ("backend", "device", "scratch_dir") if name in options}
    model.set_params(**given, **{name: options.pop(name, None) for name in ("n_jobs", "verbose", "client")})
    return model


def _or_none(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def value(text: str) -> Any:
        return None if text.lower() == "none" else convert(text)

    return value


def _horizon(text: str) -> float:
    match = re.fullmatch(r"([\d.]+) *(s|min|h|d|w)", text)
    return float(match[1]) * _SECONDS[match[2]] if match else float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scalerfm", description="Regression with calibrated intervals.")
    parser.add_argument("--version", action="version", version=scalerfm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[dict[str, Any]], None], summary: str) -> Callable[..., Any]:
        # An option that is not given keeps the estimator's own default.
        sub = commands.add_parser(
            run.__name__[1:], help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.set_defaults(run=run)
        if run is not _fit:
            sub.add_argument("model", metavar="MODEL", help="a saved model's folder")
        sub.add_argument("data", metavar="DATA", help="a Parquet or CSV file, folder, quoted glob or URL")
        sub.add_argument("--backend", help="auto, cpu, triton, keops or torch")
        sub.add_argument("--device", type=lambda text: text.split(","), help="auto, cpu, or such as cuda:0,cuda:1")
        sub.add_argument("--memory-limit", metavar="SIZE", help="of each process, such as 2GB")
        sub.add_argument("--scratch-dir", metavar="FOLDER", help="for rows that go to disk; workers must share it")
        cluster = sub.add_mutually_exclusive_group()
        cluster.add_argument("--workers", type=int, metavar="N", help="start a local Dask cluster")
        cluster.add_argument("--scheduler", metavar="ADDRESS", help="join a Dask cluster")
        sub.add_argument("--n-jobs", type=int, metavar="N", help="threads (default: all cores)")
        sub.add_argument("--verbose", action="store_const", const=1, help="show progress even outside a terminal")
        sub.add_argument("--quiet", action="store_const", const=0, dest="verbose", help="show no progress")
        return sub.add_argument

    column: dict[str, Any] = {"metavar": "COLUMN"}
    columns = column | {"nargs": "+", "action": "extend"}

    add = command(_fit, "Fit and calibrate a model.")
    add("--target", required=True, **column)
    add("--out", metavar="MODEL", help="the folder to write")
    add("--dry-run", action="store_true", help="print the plan and its costs, and fit nothing")
    add("--checkpoint-dir", metavar="FOLDER", help="save each stage here, and resume from it")
    add("--features", **columns, help="default: all the other columns")
    add("--categorical-features", **columns, help="numeric columns that hold codes")
    add("--sample-weight", **column)
    add("--groups", **column, help="rows of one group are never split up")
    add("--order-by", **columns, help="the time, if the future is to be predicted")
    add("--horizon", type=_horizon, help="how far ahead: such as 12h or 7d, or a number in the time's units")
    add("--kernel", help="laplace, matern32, matern52 or rbf")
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
    add("--target-bounds", type=_or_none(float), nargs=2, metavar=("LOW", "HIGH"), help="either may be none")
    for count in "rounds", "centres", "neighbours":
        add(f"--n-{count}", type=int, metavar="N")
    for cap in "round", "global", "refine", "tuning", "calibration":
        add(f"--max-{cap}-rows", type=_or_none(int), metavar="N", help="none lifts the cap")
    add("--random-state", type=int, metavar="SEED")

    add = command(_predict, "Write means, intervals and quantiles to Parquet or CSV.")
    add("--out", required=True, metavar="FILE", help="a .parquet, .csv or .tsv file, or a folder")
    add("--coverage", type=float, help="default: 0.95")
    add("--quantiles", type=float, nargs="+", action="extend", metavar="LEVEL")
    add("--keep", **columns, help="input columns to copy to the output")
    add("--overwrite", action="store_true")

    add = command(_calibrate, "Replace a model's calibration with one from new rows.")
    add("--out", required=True, metavar="MODEL", help="the folder to write, which may be MODEL itself")
    add("--target", dest="y", **column, help="default: the one that the model was fitted to")
    add("--by", **column, help="calibrate each of its groups")

    add = command(_evaluate, "Score a model on held-out rows.")
    add("--target", dest="y", **column, help="default: the one that the model was fitted to")
    add("--by", **column, help="also score each of its groups")
    add("--coverage", type=float, help="default: 0.95")
    add("--json", action="store_true")
    return parser
