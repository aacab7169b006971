"""The commands, and the arguments of each."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import scalerfm
from scalerfm._cli import commands
from scalerfm._cli.commands import Options

Add = Callable[..., Any]  # a command's `add_argument`

_COLUMN: Options = {"metavar": "COLUMN"}
_COLUMNS: Options = {"metavar": "COLUMN", "nargs": "+", "action": "extend"}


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


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(
        prog="scalerfm",
        description="Regression with calibrated intervals, and classification with sets.",
    )
    whole.add_argument("--version", action="version", version=scalerfm.__version__)
    choice = whole.add_subparsers(required=True, metavar="COMMAND")
    table = [
        (commands.fit, _fit, "Fit and calibrate a model, and report on its held-out rows."),
        (
            commands.predict,
            _predict,
            "Write means and intervals, or probabilities and sets, to a file or a folder.",
        ),
        (commands.sample, _sample, "Write joint draws of the targets, or of the function."),
        (commands.calibrate, _calibrate, "Replace a model's calibration with one from new rows."),
        (commands.evaluate, _evaluate, "Score a model on held-out rows."),
        (commands.explain, _explain, "Write each column's effect on each prediction."),
        (commands.neighbours, _neighbours, "Write the training rows behind each prediction."),
        (commands.gradient, _gradient, "Write each prediction's slope in each numeric column."),
        (commands.total, _total, "Write sums of the targets, with their intervals."),
        (commands.observe, _observe, "Adapt a model's calibration to outcomes, and add them."),
        (commands.backtest, _backtest, "Score a table in windows, each from the rows before it."),
    ]
    without_data = [
        (commands.doctor, "Print the versions, the hardware, and the state of each back end."),
        (commands.compile, "Compile the CPU's loops now, so that no first fit has to."),
    ]
    for run, own_arguments, summary in table:
        command = _command(choice, run, summary)
        _shared_arguments(command, takes_model=run not in (commands.fit, commands.backtest))
        own_arguments(command.add_argument)
    for run, summary in without_data:
        add = _command(choice, run, summary).add_argument
        add("--scheduler", metavar="ADDRESS", help="do so on each worker of a Dask cluster too")
    return whole


def _command(choice: Any, run: Callable[[Options], None], summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = choice.add_parser(
        run.__name__,
        help=summary,
        description=summary,
        argument_default=argparse.SUPPRESS,  # so that the estimator's own defaults hold
        allow_abbrev=False,
    )
    command.set_defaults(run=run)
    return command


def _shared_arguments(command: argparse.ArgumentParser, takes_model: bool) -> None:
    add = command.add_argument
    if takes_model:
        add("model", metavar="MODEL", help="a saved model's folder or URL")
    add(
        "data",
        metavar="DATA",
        help="a Parquet, CSV, JSON Lines, Feather or ORC file, folder, quoted glob or URL",
    )
    add("--encoding", help="of CSV and JSON Lines files (default: UTF-8, UTF-16 or Windows-1252)")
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


def _fit(add: Add) -> None:
    add("--target", required=True, action="append", **_COLUMN, help="repeat it for several outputs")
    add("--noise-variance", **_COLUMN, help="each target's own error bar, squared")
    add("--exposure", **_COLUMN, help="over which each count was made, with --likelihood")
    add("--out", metavar="MODEL", help="the folder or URL to write")
    add("--dry-run", action="store_true", help="print the plan and its costs, and fit nothing")
    add("--checkpoint-dir", metavar="FOLDER", help="save each stage here, and resume from it")
    add("--sample-weight", **_COLUMN)
    add("--groups", **_COLUMN, help="rows of one group are never split up")
    _parameters(add)


def _parameters(add: Add) -> None:
    add("--classify", action="store_true", help="the target holds labels")
    add("--likelihood", help="gaussian, poisson for counts, or tweedie for amounts with zeros")
    add("--class-weight", choices=["balanced"], help="with --classify")
    add("--features", **_COLUMNS, help="default: all the other columns")
    add("--categorical-features", **_COLUMNS, help="numeric columns that hold codes")
    add("--order-by", **_COLUMNS, help="the time, if the future is to be predicted")
    add("--horizon", help="how far ahead: such as 12h or 7d, or a number in the time's units")
    add("--effort", help="fast, balanced or best")
    add("--trees", action=argparse.BooleanOptionalAction, help="default: where they help")
    add(
        "--keep-rows",
        action=argparse.BooleanOptionalAction,
        help="without them, the model is small and holds only averages (default: it keeps them)",
    )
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


def _predict(add: Add) -> None:
    _table_out(add)
    _coverage(add)
    add("--quantiles", type=float, nargs="+", action="extend", metavar="LEVEL")
    add("--keep", **_COLUMNS, help="input columns to copy to the output")
    add("--joint", action="store_true", help="intervals that cover all of a row's outputs at once")
    _noise(add)


def _sample(add: Add) -> None:
    _table_out(add)
    add("--n-samples", type=int, metavar="N", help="default: 1")
    add("--random-state", type=int, metavar="SEED", help="default: 0")
    add(
        "--include-noise",
        action=argparse.BooleanOptionalAction,
        help="draw new observations, which is the default, or else the function",
    )
    add("--keep", **_COLUMNS, help="input columns to copy to the output")
    _noise(add)


def _calibrate(add: Add) -> None:
    _model_out(add)
    _outcomes(add)
    add("--by", **_COLUMN, help="calibrate each of its groups, or with `class` each class")


def _evaluate(add: Add) -> None:
    _outcomes(add)
    add("--by", **_COLUMN, help="also score each of its groups")
    _coverage(add)
    add("--json", action="store_true")


def _explain(add: Add) -> None:
    _table_out(add)
    add("--background", metavar="DATA", help="the rows to compare with (default: training rows)")
    add("--n-background", type=int, metavar="N", help="default: 32")
    _exposure(add)


def _neighbours(add: Add) -> None:
    _table_out(add)
    add("--k", type=int, metavar="N", help="default: 10")


def _gradient(add: Add) -> None:
    _table_out(add)
    add("--step", type=float, help="each way, in standard deviations of the column")
    _exposure(add)


def _total(add: Add) -> None:
    _table_out(add)
    add("--by", **_COLUMNS, help="the key (default: one total)")
    add("--weights", **_COLUMN, help="what multiplies each row's target")
    _exposure(add)
    _coverage(add)


def _observe(add: Add) -> None:
    _model_out(add)
    _outcomes(add)


def _backtest(add: Add) -> None:
    add("--target", dest="y", required=True, action="append", **_COLUMN, help="as in fit")
    for role in "--sample-weight", "--groups", "--noise-variance", "--exposure":
        add(role, **_COLUMN, help="as in fit")
    add("--windows", type=int, metavar="N", help="default: 10")
    add(
        "--start", type=float, metavar="SHARE", help="of the rows, for the first fit (default: 0.5)"
    )
    add("--method", help="after each window: observe, refit or frozen")
    _coverage(add)
    add("--json", action="store_true")
    _parameters(add)


def _table_out(add: Add) -> None:
    add(
        "--out",
        required=True,
        metavar="FILE",
        help="a file, such as .parquet, .csv, .csv.gz, .jsonl or .feather, or a folder",
    )
    add("--overwrite", action="store_true")


def _model_out(add: Add) -> None:
    add("--out", required=True, metavar="MODEL", help="the folder to write, which may be MODEL")


def _outcomes(add: Add) -> None:
    add("--target", dest="y", action="append", **_COLUMN, help="default: as in the fit")
    add("--sample-weight", **_COLUMN, help="default: as in the fit")
    _noise(add)


def _noise(add: Add) -> None:
    add("--noise-variance", **_COLUMN, help="default: as in the fit")
    _exposure(add)


def _exposure(add: Add) -> None:
    add("--exposure", **_COLUMN, help="default: as in the fit")


def _coverage(add: Add) -> None:
    add("--coverage", type=float, help="default: 0.95")
