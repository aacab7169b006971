"""A rolling origin: each window of a table is predicted from the rows before it."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from scalerfm._encoding import check_labelled
from scalerfm._estimators.explaining import check_count
from scalerfm._estimators.rfmgp import RFMGPRegressor
from scalerfm._predict import Backtest, Totals, evaluate
from scalerfm._runtime import Workspace
from scalerfm._tables import (
    Batch,
    Outputs,
    Roles,
    as_outputs,
    attach_lazy_values,
    is_instant,
    open_source,
    read_batches,
)
from scalerfm_solvers._machine import Array, held_warnings, warn

_METHODS = ("observe", "refit", "frozen")
_MOST_HORIZONS = 2  # in a window, without a warning. Arbitrary


def backtest(
    model: RFMGPRegressor,
    data: Any,
    y: Any,
    windows: int = 10,
    *,
    start: float = 0.5,
    method: str = "observe",
    coverage: float = 0.95,
) -> Backtest:
    """How the model would have fared, window by window, knowing only the rows before each.

    Args:
        model: A clone of it is fitted. Rows go by its ``order_by``, or else as they lie in the table.
        data: The table. It is read again for each window.
        y: The target: a column's name, or one value a row.
        windows: How many, of about equal rows. Rows of one time stay together.
        start: The share of the rows that the first fit gets.
        method: What follows each window: "observe", "refit", or nothing if "frozen".
        coverage: Of the intervals that are scored.
    """
    _check(model, y, windows, start, method, coverage)
    if isinstance(as_outputs(y), Outputs):
        raise ValueError("backtest scores one output at a time. Call it for each.")
    model = clone(model)
    if isinstance(data, pa.RecordBatchReader):  # which can be read only once
        data = data.read_all()
    data, roles = attach_lazy_values(data, y=y)
    y = roles["y"]
    cuts = _Cuts.of(model, data, y, int(windows), start)

    totals = {}
    # Each pass would count the rows without a target again, and `_Cuts` has done that.
    with held_warnings() as notices:
        for window, label in enumerate(cuts.labels):
            if window == 0 or method == "refit":
                model.fit(data, y, sample_weight=cuts.before(window))
            elif method == "observe":
                model._observe(data, y, cuts.within(window - 1))
            totals[label] = _totals(model, data, y, cuts.within(window), coverage)
    for message, category in dict.fromkeys(notices):
        if not message.endswith("rows that have no target."):
            warn(message, category)
    by_window = {label: evaluate(blocks, coverage) for label, blocks in totals.items()}
    everything = (block for blocks in totals.values() for block in blocks)
    return Backtest.of(evaluate(everything, coverage), by_window)


@dataclass(frozen=True)
class _Cuts:
    """A row that has no weight is left out, so a window is a mask."""

    labels: list[str]
    windows: Array  # of each row with a target, with -1 before the first
    labelled: Array  # of all the rows, those with a target
    labelled_for_fit: Array  # the same, without a CSV file's empty rows, which a fit skips

    @classmethod
    def of(cls, model: RFMGPRegressor, data: Any, y: Any, count: int, start: float) -> Self:
        split = model._configuration()[0].split
        order_by = split.order_by
        with model._running(model.client) as workspace:
            for_fit, times, dated = _read(data, y, order_by, workspace, isinstance(y, str))
            labelled = _read(data, y, (), workspace, skip_empty_rows=False)[0]
        check_labelled(len(times), len(for_fit) - len(times))
        if not order_by:
            times = np.flatnonzero(labelled)

        shares = np.linspace(start, 1, count, endpoint=False)
        starts = np.quantile(times, shares, method="higher")
        if len(np.unique([times.min(), *starts])) <= count:
            raise ValueError(
                f"The data has too few rows or distinct times for a first fit and {count:,} windows. "
                "Ask for fewer windows, or change start."
            )
        if order_by and split.horizon is not None:
            _warn_of_long_windows((times.max() - starts[0]) / split.horizon, count)
        if dated:
            labels = [str(each) for each in _moments(starts)]
        else:
            labels = [f"{each:.15g}" for each in starts]
        windows = starts.searchsorted(times, "right") - 1
        return cls(labels, windows, labelled, for_fit)

    def before(self, window: int) -> Array:
        return _spread(self.windows < window, self.labelled_for_fit)

    def within(self, window: int) -> Array:
        return _spread(self.windows == window, self.labelled)


def _warn_of_long_windows(horizons: float, count: int) -> None:
    if horizons > _MOST_HORIZONS * count:
        warn(
            f"A window spans about {horizons / count:.0f} times the model's horizon, so most rows lie "
            "further ahead than its intervals are made for. "
            f"Ask for {math.ceil(horizons):,} windows, or raise start or the horizon."
        )


def _read(
    data: Any, y: Any, order_by: tuple[str, ...], workspace: Workspace, skip_empty_rows: bool
) -> tuple[Array, Array, bool]:
    """Which rows have a target, the times of those, and whether they are seconds since 1970."""
    source = open_source(data, workspace, skip_empty_rows)
    roles = Roles.resolve(source, order_by, y=y)

    def read(batch: Batch) -> tuple[Array, Array, bool]:
        labelled = ~np.isnan(batch.y)
        dated = len(order_by) > 1 or any(is_instant(batch.columns[name].type) for name in order_by)
        return labelled, batch.time[labelled], dated

    blocks = read_batches(source, [], roles, workspace.runner).map(read)
    labelled, times, dated = zip(*blocks, strict=True)
    return np.concatenate(labelled), np.concatenate(times), any(dated)


def _moments(seconds: Array) -> Array:
    """As briefly as they can all be written."""
    exact = np.round(1e6 * seconds).astype("datetime64[us]")
    shorter = (exact.astype(f"datetime64[{unit}]") for unit in ("D", "m", "s"))
    return next((each for each in shorter if (each == exact).all()), exact)


def _spread(chosen: Array, labelled: Array) -> Array:
    mask = np.zeros(len(labelled), bool)
    mask[labelled] = chosen
    return mask


def _totals(model: RFMGPRegressor, data: Any, y: Any, mask: Array, coverage: float) -> list[Totals]:
    model._tails(coverage)
    fitted = model._one_output("backtest")
    products = model._products

    def total(batch: Batch) -> Totals | None:
        batch = batch.usable()
        return Totals.of(batch, fitted.predict(batch, products), coverage) if len(batch) else None

    with model._labelled(data, y, sample_weight=mask) as (query, roles):
        return list(filter(None, query.map("Evaluating", fitted.columns, roles, total)))


def _check(model: Any, y: Any, windows: Any, start: Any, method: Any, coverage: Any) -> None:
    """Before the first fit."""
    if not isinstance(model, RFMGPRegressor):
        raise TypeError(
            f"backtest scores intervals, so it needs an RFMGPRegressor. Got a {type(model).__name__}."
        )
    if y is None:
        raise ValueError("y is None. Give a column name, or one value a row.")
    check_count("windows", windows)
    for name, share in {"start": start, "coverage": coverage}.items():
        if not (isinstance(share, numbers.Real) and 0 < float(share) < 1):
            raise ValueError(f"{name}={share!r} is not valid. It must lie between 0 and 1.")
    if method not in _METHODS:
        raise ValueError(f"method={method!r} is not valid. Use one of {_METHODS}.")
    if method == "observe" and (model.calibration is None or model.calibration_fraction == 0):
        raise ValueError(
            "method='observe' adapts a calibration, and this model will have none. "
            "Use 'refit' or 'frozen', or let the fit calibrate."
        )
