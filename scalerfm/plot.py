"""Pictures of a fitted model. Each draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ImportError as error:
    message = "scalerfm.plot needs matplotlib. Install it with `pip install matplotlib`."
    raise ImportError(message) from error

from scalerfm._estimators import RFMGPRegressor, RFMRegressor
from scalerfm._predict import Prediction
from scalerfm_solvers._machine import Array

__all__ = ["calibration", "convergence", "feature_matrix", "importances", "intervals"]

_LEVELS = np.arange(1, 40) / 40  # the outer two are the ends of the 95% interval
_LONGEST_NAME = 32  # characters. Arbitrary
_LEAST_RESIDUAL = 1e-17  # a log axis cannot show zero. This is just under float64's rounding


def feature_matrix(
    model: RFMGPRegressor | RFMRegressor, *, most: int = 25, ax: Axes | None = None
) -> Axes:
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


def importances(
    model: RFMGPRegressor | RFMRegressor, *, most: int = 25, ax: Axes | None = None
) -> Axes:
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

    def is_below(truth: Array, prediction: Prediction) -> Array:
        return truth[:, None] <= prediction.quantiles(_LEVELS)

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

    def columns(truth: Array, prediction: Prediction) -> Array:
        return np.column_stack([prediction.mean, prediction.quantiles(tails), truth])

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


def convergence(model: RFMGPRegressor | RFMRegressor, *, ax: Axes | None = None) -> Axes:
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
