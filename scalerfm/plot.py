"""Pictures of a fitted model. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("scalerfm.plot needs matplotlib. Install it with `pip install matplotlib`.") from error

from scalerfm._estimators import RFMGPRegressor, RFMRegressor
from scalerfm_solvers._machine import Array

__all__ = ["calibration", "convergence", "feature_matrix", "importances", "intervals"]

_LEVELS = np.arange(1, 40) / 40
_LONGEST_NAME = 32


def feature_matrix(model: RFMGPRegressor | RFMRegressor, *, most: int = 25, ax: Axes | None = None) -> Axes:
    """The metric M, over the ``most`` coordinates with the largest diagonal."""
    matrix, ax = model.feature_matrix_, _axes(ax, 7, 6)
    shown = np.sort(np.argsort(-matrix.diagonal(), kind="stable")[:most])
    limit, names = np.abs(matrix).max(), _short(model.encoded_feature_names_[shown])
    image = ax.imshow(matrix[np.ix_(shown, shown)], "RdBu_r", vmin=-limit, vmax=limit)
    ax.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_title("Feature matrix" + _among(len(shown), len(matrix)))
    ax.figure.colorbar(image, ax=ax, shrink=0.8)
    return ax


def importances(model: RFMGPRegressor | RFMRegressor, *, most: int = 25, ax: Axes | None = None) -> Axes:
    """`feature_importances_`, by input column."""
    shares = model.feature_importances_
    shown = np.argsort(shares, kind="stable")[-most:]
    ax, names = _axes(ax, 6, 1.5 + len(shown) / 4), np.array(model._fitted().schema.encoder.inputs, object)
    ax.barh(range(len(shown)), shares[shown])
    ax.set_yticks(range(len(shown)), _short(names[shown]), parse_math=False)
    ax.set(xlabel="share of the squared gradient", title="Importance" + _among(len(shown), len(shares)))
    return ax


def calibration(model: RFMGPRegressor, data: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The share of held-out rows below each predicted quantile, with the band that sampling error allows."""
    below = model._against_truth(data, y, lambda truth, each: truth[:, None] <= each.quantiles(_LEVELS))
    variance = _LEVELS * (1 - _LEVELS) * (1 / len(below) + 1 / (model.n_calibration_rows_ or np.inf))
    ax = _axes(ax, 5, 5)
    ax.fill_between(_LEVELS, _LEVELS - 2 * variance**0.5, _LEVELS + 2 * variance**0.5, color="0.85", label="± 2 sd")
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=0.8)
    ax.plot(_LEVELS, below.mean(0), ".-", label=f"{len(below):,} rows")
    ax.set(
        xlabel="quantile level", ylabel="share of rows at or below it", title="Calibration", xlim=(0, 1), ylim=(0, 1)
    )
    ax.legend(loc="upper left")
    return ax


def intervals(
    model: RFMGPRegressor, data: Any, y: Any = None, *, coverage: float = 0.95, most: int = 200, ax: Axes | None = None
) -> Axes:
    """Intervals and the truth, for ``most`` rows that are evenly spaced in order of their predicted mean."""
    tails = model._tails(coverage)
    rows = model._against_truth(data, y, lambda truth, each: np.c_[each.mean, each.quantiles(tails), truth])
    covered = (rows[:, 1] <= rows[:, 3]) & (rows[:, 3] <= rows[:, 2])
    shown = rows[:, 0].argsort()[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]
    (mean, lower, upper, truth), inside, place = rows[shown].T, covered[shown], np.arange(len(shown))
    ax = _axes(ax, 8, 4)
    ax.vlines(place, lower, upper, color="lightsteelblue", label=f"{100 * coverage:g}% interval")
    ax.plot(place, mean, linewidth=1, label="mean")
    ax.plot(place[inside], truth[inside], ".", color="0.2", markersize=4, label="truth")
    ax.plot(place[~inside], truth[~inside], "x", color="crimson", markersize=5, label="missed")
    ax.set(xlabel="rows, by predicted mean", title=f"{covered.mean():.1%} of {len(rows):,} rows covered", xticks=[])
    ax.set_ylabel(model._fitted().schema.target_name or "target", parse_math=False)
    ax.legend(loc="upper left")
    return ax


def convergence(model: RFMGPRegressor | RFMRegressor, *, ax: Axes | None = None) -> Axes:
    """Each solve's residual after each step. The dot is the true residual of its answer."""
    ax = _axes(ax, 7, 4)
    for solve in model.solves_:
        label = f"{solve.stage}: {solve.solver}" + (solve.status != "converged") * f" ({solve.status})"
        (line,) = ax.semilogy(range(1, len(solve.history) + 1), solve.history, label=label)
        ax.semilogy(solve.steps, max(solve.residual, 1e-17), "o", color=line.get_color())
    ax.set(xlabel="step", ylabel="relative residual", title="Convergence")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _axes(ax: Axes | None, width: float, height: float) -> Axes:
    return ax or pyplot.figure(figsize=(width, height), layout="constrained").add_subplot()


def _short(names: Iterable[str] | Array) -> list[str]:
    printable = ("".join(each if each.isprintable() else " " for each in name) for name in names)
    return [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in printable]


def _among(shown: int, total: int) -> str:
    return f" (the top {shown} of {total:,})" if shown < total else ""
