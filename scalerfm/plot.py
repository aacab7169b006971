"""Pictures of a fitted model. Each draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import numpy as np

from scalerfm._reports import ClassBacktest

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ImportError as error:
    message = "scalerfm.plot needs matplotlib. Install it with `pip install matplotlib`."
    raise ImportError(message) from error

from scalerfm._estimators import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from scalerfm._explain import Dependence, Explanation
from scalerfm._heads import Prediction
from scalerfm._reports import Backtest, ClassReport
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array

__all__ = [
    "backtest",
    "calibration",
    "convergence",
    "feature_matrix",
    "importances",
    "intervals",
    "partial_dependence",
    "reliability",
    "waterfall",
]

_LEVELS = np.arange(1, 40) / 40  # the outer two are the ends of the 95% interval
_LONGEST_NAME = 32  # characters. Arbitrary
_MOST_TICKS = 12  # arbitrary
_LEAST_RESIDUAL = 1e-17  # a log axis cannot show zero. This is just under float64's rounding

_Estimator = RFMGPRegressor | RFMRegressor | RFMGPClassifier


def feature_matrix(model: _Estimator, *, most: int = 25, ax: Axes | None = None) -> Axes:
    """The metric M, over the ``most`` coordinates with the largest diagonal."""
    matrix = model.feature_matrix_
    shown = np.sort(np.argsort(-matrix.diagonal(), kind="stable")[:most])
    names = _short(model.encoded_feature_names_[shown])
    limit = np.abs(matrix).max()

    ax = _axes(ax, 7, 6)
    image = ax.imshow(matrix[np.ix_(shown, shown)], "RdBu_r", vmin=-limit, vmax=limit)
    ax.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_title("Feature matrix" + _among(len(shown), len(matrix)))
    ax.figure.colorbar(image, ax=ax, shrink=0.8)
    return ax


def importances(model: _Estimator, *, most: int = 25, ax: Axes | None = None) -> Axes:
    """`feature_importances_`, by input column."""
    shares = model.feature_importances_
    shown = np.argsort(shares, kind="stable")[-most:]
    names = np.array(model._fitted().schema.encoder.inputs, object)

    ax = _axes(ax, 6, 1.5 + len(shown) / 4)
    ax.barh(range(len(shown)), shares[shown])
    ax.set_yticks(range(len(shown)), _short(names[shown]), parse_math=False)
    ax.set_xlabel("share of the squared gradient")
    ax.set_title("Importance" + _among(len(shown), len(shares)))
    return ax


def calibration(model: RFMGPRegressor, data: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The share of held-out rows below each quantile, in the band that sampling error allows."""

    def is_below(batch: Batch, prediction: Prediction) -> Array:
        return prediction.are_below(batch, _LEVELS)

    below = model._against_truth(data, y, is_below)
    # Both these rows and the calibration rows are samples, and their binomial variances add.
    n_calibration = model.n_calibration_rows_ or np.inf
    sd = (_LEVELS * (1 - _LEVELS) * (1 / len(below) + 1 / n_calibration)) ** 0.5

    ax = _axes(ax, 5, 5)
    ax.fill_between(_LEVELS, _LEVELS - 2 * sd, _LEVELS + 2 * sd, color="0.85", label="± 2 sd")
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=0.8)
    ax.plot(_LEVELS, below.mean(0), ".-", label=f"{len(below):,} rows")
    ax.set(xlabel="quantile level", ylabel="share of rows at or below it", title="Calibration")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left")
    return ax


def reliability(report: ClassReport, *, ax: Axes | None = None) -> Axes:
    """How often a classifier's predictions came true at each probability, from what `evaluate` returned."""
    rows, predicted, observed = np.array([astuple(each) for each in report.reliability]).T
    sd = np.sqrt(predicted * (1 - predicted) / rows)

    ax = _axes(ax, 5, 5)
    ax.vlines(
        predicted, predicted - 2 * sd, predicted + 2 * sd, color="0.85", linewidth=6, label="± 2 sd"
    )
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=0.8)
    ax.plot(predicted, observed, "o-", label=f"{report.rows:,} rows")
    ax.set(xlabel="predicted probability", ylabel="share that came true", xlim=(0, 1), ylim=(0, 1))
    ax.set_title(f"Reliability (calibration error {report.calibration_error:.3f})")
    ax.legend(loc="upper left")
    return ax


def intervals(
    model: RFMGPRegressor,
    data: Any,
    y: Any = None,
    *,
    coverage: float = 0.95,
    most: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """Intervals and the truth, for ``most`` rows evenly spaced in order of their predicted mean."""
    tails = model._tails(coverage)

    def columns(batch: Batch, prediction: Prediction) -> Array:
        return np.column_stack([prediction.mean, prediction.quantiles(tails), batch.y])

    rows = model._against_truth(data, y, columns)
    mean, lower, upper, truth = rows.T
    covered = (lower <= truth) & (truth <= upper)

    ranks = np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)
    shown = mean.argsort()[ranks]
    mean, lower, upper, truth = rows[shown].T
    inside = covered[shown]
    place = np.arange(len(shown))

    ax = _axes(ax, 8, 4)
    ax.vlines(place, lower, upper, color="lightsteelblue", label=f"{100 * coverage:g}% interval")
    ax.plot(place, mean, linewidth=1, label="mean")
    ax.plot(place[inside], truth[inside], ".", color="0.2", markersize=4, label="truth")
    ax.plot(place[~inside], truth[~inside], "x", color="crimson", markersize=5, label="missed")
    ax.set_title(f"{covered.mean():.1%} of {len(rows):,} rows covered")
    ax.set(xlabel="rows, by predicted mean", xticks=[])
    ax.set_ylabel(model._fitted().schema.target_name or "target", parse_math=False)
    ax.legend(loc="upper left")
    return ax


def convergence(model: _Estimator, *, ax: Axes | None = None) -> Axes:
    """Each solve's residual after each step. The dot is the true residual of its answer."""
    ax = _axes(ax, 7, 4)
    for solve in model.solves_:
        label = f"{solve.stage}: {solve.solver}"
        if solve.status != "converged":
            label += f" ({solve.status})"
        (line,) = ax.semilogy(range(1, len(solve.history) + 1), solve.history, label=label)
        ax.semilogy(solve.steps, max(solve.residual, _LEAST_RESIDUAL), "o", color=line.get_color())
    ax.set(xlabel="step", ylabel="relative residual", title="Convergence")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def waterfall(
    explanation: Explanation, row: int = 0, *, most: int = 12, ax: Axes | None = None
) -> Axes:
    """From the base value to one row's prediction, with the ``most`` largest steps named."""
    if names := explanation.output_names:
        raise ValueError(
            f"This plot is for one output or class. Give explanation.output({names[0]!r})."
        )
    values = explanation.values[row]
    base = explanation.base_values[row]
    ranked = np.argsort(np.abs(values), kind="stable")
    rest, shown = np.split(ranked, [max(len(ranked) - most, 0)])
    steps = values[shown]
    own = explanation.data.take([range(len(explanation))[row]]).to_pylist()[0]
    names = [explanation.feature_names[place] for place in shown]
    written = _short(_written(own[name]) for name in names)
    names = [f"{name} = {value}" for name, value in zip(_short(names), written, strict=True)]
    if len(rest):
        steps = np.r_[values[rest].sum(), steps]
        names = [f"{len(rest):,} more", *names]

    ax = _axes(ax, 8, 1.5 + len(steps) / 3)
    colours = np.where(steps > 0, "indianred", "steelblue")
    bars = ax.barh(range(len(steps)), steps, left=base + steps.cumsum() - steps, color=colours)
    ax.bar_label(bars, [f"{step:+.3g}" for step in steps], padding=3)
    ax.axvline(base, color="0.5", linewidth=0.8, linestyle="--")
    ax.axvline(base + values.sum(), color="0.2", linewidth=0.8)
    ax.set_yticks(range(len(steps)), names, parse_math=False)
    ax.set_title(f"From the base value {base:.5g} to the prediction {base + values.sum():.5g}")
    ax.use_sticky_edges = False
    ax.margins(x=0.15)
    return ax


def partial_dependence(
    model: RFMGPRegressor | RFMRegressor,
    data: Any,
    column: str,
    *,
    coverage: float = 0.95,
    points: int = 25,
    ax: Axes | None = None,
) -> Axes:
    """The mean prediction over about 500 of the rows, as the column takes ``points`` of its values.

    The band is the average of those rows' intervals. `RFMRegressor` has none.
    """
    head, *others = model._fitted().heads
    if others or head.labels is not None:
        raise ValueError(
            "This plot is for one number. Of several outputs, give model.output(name)."
        )
    tails = model._tails(coverage) if isinstance(model, RFMGPRegressor) else np.empty(0)
    with model._querying(data) as query:
        curve = Dependence.of(head, query, column, points, tails)

    ax = _axes(ax, 7, 4)
    band = {"color": "lightsteelblue", "label": f"mean {100 * coverage:g}% interval"}
    if curve.values.dtype == object:
        order = curve.mean.argsort()
        places = np.arange(len(order))
        if len(tails):
            ax.vlines(places, *curve.quantiles[order].T, linewidth=6, **band)  # type: ignore[arg-type]
        ax.plot(places, curve.mean[order], "o", label="mean")
        ax.set_xticks(places, _short(curve.values[order]), rotation=90, parse_math=False)
    else:
        if len(tails):
            ax.fill_between(curve.values, *curve.quantiles.T, **band)  # type: ignore[arg-type]
        ax.plot(curve.values, curve.mean, ".-", label="mean")
    ax.set_xlabel(_short([column])[0], parse_math=False)
    ax.set_ylabel(head.schema.target_name or "target", parse_math=False)
    ax.set_title("Partial dependence")
    ax.legend()
    return ax


def backtest(report: Backtest | ClassBacktest, *, ax: Axes | None = None) -> Axes:
    """Each window's coverage and, on a second axis, its interval score or the size of its sets."""
    windows: list[Any] = list(report.by_window.values())
    score = "interval_score" if isinstance(report, Backtest) else "set_size"
    places = np.arange(len(windows))
    ticks = places[:: -(-len(places) // _MOST_TICKS)]
    starts = np.array(list(report.by_window))

    ax = _axes(ax, 8, 4)
    ax.axhline(report.nominal_coverage, color="0.4", linewidth=0.8)
    ax.plot(places, [each.coverage for each in windows], "o-", color="steelblue")
    ax.set_xticks(ticks, starts[ticks], rotation=30, horizontalalignment="right")
    ax.set_xlabel("start of the window")
    ax.set_ylabel("coverage", color="steelblue")
    ax.set_title(f"{report.coverage:.1%} of {report.rows:,} rows covered")
    scores = ax.twinx()
    scores.plot(places, [getattr(each, score) for each in windows], ".--", color="indianred")
    scores.set_ylabel(score.replace("_", " "), color="indianred")
    scores.set_ylim(bottom=0)
    return ax


def _written(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, list):
        return "[...]"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _axes(ax: Axes | None, width: float, height: float) -> Axes:
    return ax or pyplot.figure(figsize=(width, height), layout="constrained").add_subplot()


def _short(names: Iterable[str] | Array) -> list[str]:
    """Names that fit beside an axis, each on one line."""
    labels = []
    for name in names:
        label = "".join(each if each.isprintable() else " " for each in name)
        labels.append(label if len(label) <= _LONGEST_NAME else label[: _LONGEST_NAME - 1] + "…")
    return labels


def _among(shown: int, total: int) -> str:
    return f" (the top {shown} of {total:,})" if shown < total else ""
