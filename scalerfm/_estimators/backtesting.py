"""A rolling origin: each window of a table is predicted from the rows before it."""

import math
import numbers
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import clone, is_classifier

from scalerfm._encoding import check_labelled
from scalerfm._estimators.classifier import RFMGPClassifier
from scalerfm._estimators.explaining import check_count
from scalerfm._estimators.rfmgp import RFMGPRegressor
from scalerfm._runtime import Workspace
from scalerfm._tables import (
    Batch,
    Outputs,
    Roles,
    as_outputs,
    attach_lazy_values,
    count_classes,
    is_instant,
    open_source,
    read_batches,
)
from scalerfm_solvers._machine import Array, held_warnings, warn

_METHODS = ("observe", "refit", "frozen")
_MOST_HORIZONS = 2  # in a window, without a warning. Arbitrary

_Calibrated = RFMGPRegressor | RFMGPClassifier


def backtest(
    model: _Calibrated,
    data: Any,
    y: Any,
    windows: int = 10,
    *,
    start: float = 0.5,
    method: str = "observe",
    coverage: float = 0.95,
    sample_weight: Any = None,
    groups: Any = None,
    noise_variance: Any = None,
    exposure: Any = None,
) -> Any:
    """How the model would have fared, window by window, knowing only the rows before each.

    Args:
        model: A clone of it is fitted. Rows go by its ``order_by``, or else as they lie in the table.
        data: The table. It is read again for each window.
        y: The target, as in `fit`.
        windows: How many, of about equal rows. Rows of one time stay together.
        start: The share of the rows that the first fit gets.
        method: What follows each window: "observe", "refit", or nothing if "frozen".
        coverage: Of the intervals or the sets that are scored.
        sample_weight: This and the next three are as in `fit`. By default, each is in the column that the
            model's own fit named.

    Returns:
        A `Backtest`, a `ClassBacktest`, or for several outputs an `OutputsReport` with a `Backtest` of each.
    """
    _check(model, y, windows, start, method, coverage)
    if not is_classifier(model):
        y = as_outputs(y)
    elif noise_variance is not None or exposure is not None:
        name = "noise_variance" if exposure is None else "exposure"
        raise ValueError(f"{name} is for a regression's targets. Leave it out.")
    given = {
        "sample_weight": sample_weight,
        "groups": groups,
        "noise_variance": noise_variance,
        "exposure": exposure,
    }
    given = _named_by_the_fit(model) | {
        role: each for role, each in given.items() if each is not None
    }
    model = clone(model)
    if isinstance(data, pa.RecordBatchReader):  # which can be read only once
        data = data.read_all()
    data, given = attach_lazy_values(data, y=y, **given)
    cuts = _Cuts.of(model, data, given, int(windows), start)

    totals = {}
    # Each pass would count the rows without a target again, and `_Cuts` has done that.
    with held_warnings() as notices:
        for window, label in enumerate(cuts.labels):
            if window == 0 or method == "refit":
                model._fit_table(data, chosen=cuts.before(window), **given)
            elif method == "observe":
                model._add(data, observes=True, chosen=cuts.within(window - 1), **given)
            totals[label] = _totals(model, data, given, cuts.within(window), coverage)
    for message, category in dict.fromkeys(notices):
        if not message.endswith("rows that have no target."):
            warn(message, category)
    by_window = {label: own.report(coverage) for label, own in totals.items()}
    return reduce(add, totals.values()).report(coverage)._with_windows(by_window)


def _named_by_the_fit(model: _Calibrated) -> dict[str, str | None]:
    """The columns of the weights, the groups, the noise and the exposure. An unfitted model has none."""
    if not model.__sklearn_is_fitted__():
        return dict.fromkeys(["sample_weight", "groups", "noise_variance", "exposure"])
    schema = model._fitted().schema
    known_noise = schema.encoder.known_noise
    return {
        "sample_weight": schema.weight_name,
        "groups": schema.groups_name,
        "noise_variance": None if known_noise is None else known_noise.name,
        "exposure": schema.exposure_name,
    }


@dataclass(frozen=True)
class _Cuts:
    """The table is never copied, so a window is a mask."""

    labels: list[str]
    windows: Array  # of each row with a target and a weight, with -1 before the first
    labelled: Array  # of all the rows, those with a target and a weight
    labelled_for_fit: Array  # the same, without a CSV file's empty rows, which a fit skips

    @classmethod
    def of(
        cls, model: _Calibrated, data: Any, given: dict[str, Any], count: int, start: float
    ) -> Self:
        split = model._configuration()[0].split
        order_by = split.order_by
        with model._running(model.client) as workspace:
            y = given["y"]
            is_named = isinstance(y.columns[0] if isinstance(y, Outputs) else y, str)
            read = partial(_read, data, given, is_classifier(model), workspace)
            for_fit, times, dated, unlabelled = read(order_by, skip_empty_rows=is_named)
            labelled = read((), skip_empty_rows=False)[0]
        check_labelled(len(times), unlabelled)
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
            "further ahead than its calibration is made for. "
            f"Ask for {math.ceil(horizons):,} windows, or raise start or the horizon."
        )


def _read(
    data: Any,
    given: dict[str, Any],
    classifies: bool,
    workspace: Workspace,
    order_by: tuple[str, ...],
    skip_empty_rows: bool,
) -> tuple[Array, Array, bool, int]:
    """Which rows are usable, their times, whether those are seconds since 1970, and how many lack a target."""
    source = open_source(data, workspace, skip_empty_rows)
    read_roles = {role: given[role] for role in ("y", "sample_weight", "exposure")}
    roles = Roles.resolve(source, order_by, **read_roles)
    if classifies:
        roles = replace(roles, classes=count_classes(source, roles.y, workspace.runner))

    def read(batch: Batch) -> tuple[Array, Array, bool, int]:
        labelled = batch.is_usable
        dated = len(order_by) > 1 or any(is_instant(batch.columns[name].type) for name in order_by)
        return labelled, batch.time[labelled], dated, int(batch.unlabelled.sum())

    blocks = read_batches(source, [], roles, workspace.runner).map(read)
    labelled, times, dated, unlabelled = zip(*blocks, strict=True)
    return np.concatenate(labelled), np.concatenate(times), any(dated), sum(unlabelled)


def _moments(seconds: Array) -> Array:
    """As briefly as they can all be written."""
    exact = np.round(1e6 * seconds).astype("datetime64[us]")
    shorter = (exact.astype(f"datetime64[{unit}]") for unit in ("D", "m", "s"))
    return next((each for each in shorter if (each == exact).all()), exact)


def _spread(chosen: Array, labelled: Array) -> Array:
    mask = np.zeros(len(labelled), bool)
    mask[labelled] = chosen
    return mask


def _totals(
    model: _Calibrated, data: Any, given: dict[str, Any], mask: Array, coverage: float
) -> Any:
    totals_of = model._totals(coverage)
    with model._labelled(data, chosen=mask, **given) as (query, roles):
        return reduce(add, query.labelled("Evaluating", model._fitted().columns, roles, totals_of))


def _check(model: Any, y: Any, windows: Any, start: Any, method: Any, coverage: Any) -> None:
    """Before the first fit."""
    if not isinstance(model, _Calibrated):
        raise TypeError(
            f"backtest scores intervals or sets, so it needs an RFMGPRegressor or an RFMGPClassifier. "
            f"Got a {type(model).__name__}."
        )
    if y is None:
        raise ValueError("y is None. Give a column name, or one value a row.")
    check_count("windows", windows)
    for name, share in {"start": start, "coverage": coverage}.items():
        if not (isinstance(share, numbers.Real) and 0 < float(share) < 1):
            raise ValueError(f"{name}={share!r} is not valid. It must lie between 0 and 1.")
    if method not in _METHODS:
        raise ValueError(f"method={method!r} is not valid. Use one of {_METHODS}.")
    if method == "observe" and not model.keep_rows:
        raise ValueError(
            "method='observe' adds rows to the model, and one with keep_rows=False holds none. "
            "Use 'refit' or 'frozen'."
        )
    if method == "observe" and model._configuration()[0].calibration_share == 0:
        raise ValueError(
            "method='observe' adapts a calibration, and this model will have none. "
            "Use 'refit' or 'frozen', or let the fit calibrate."
        )
