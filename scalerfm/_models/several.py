"""The predictions of several outputs, and intervals that cover them all at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scalerfm._conformal import Calibration, Scored
from scalerfm._heads import Predicted, Prediction
from scalerfm._tables import Batch, labels
from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class SeveralPredictions(Predicted):
    """As a `Prediction`, with an axis of outputs after that of the rows."""

    outputs: tuple[Prediction, ...]
    joint: Calibration | None
    joint_place: Array

    @classmethod
    def of(cls, outputs: Sequence[Prediction], joint: Calibration | None, place: Array) -> Self:
        mean = np.stack([each.mean for each in outputs], 1)
        far_out = np.any([each.far_out for each in outputs], 0)
        lacking: dict[str, Array] = {}
        for each in outputs:
            lacking |= {
                name: rows | lacking.get(name, False) for name, rows in each.lacking.items()
            }
        return cls(mean, far_out, lacking, tuple(outputs), joint, place)

    @property
    def std(self) -> Array:
        return np.stack([each.std for each in self.outputs], 1)

    @property
    def function_std(self) -> Array:
        return np.stack([each.function_std for each in self.outputs], 1)

    def quantiles(self, levels: Array) -> Array:
        return np.stack([each.quantiles(levels) for each in self.outputs], 1)

    def cdf(self, y: Array) -> Array:
        return np.stack([each.cdf(own) for each, own in zip(self.outputs, y.T, strict=True)], 1)

    def joint_intervals(self, tails: Array) -> Array:
        """(n, t, 2), and never narrower than each output's own.

        Without enough joint scores, each output gets a t-th of the misses (Bonferroni).
        """
        if not has_joint_scores(self.joint, tails):
            return self.quantiles(bonferroni(tails, len(self.outputs)))
        together = [
            replace(each, calibration=self.joint, place=self.joint_place) for each in self.outputs
        ]
        both = np.stack(
            [np.stack([each.quantiles(tails) for each in together], 1), self.quantiles(tails)]
        )
        return np.stack([both[..., 0].min(0), both[..., 1].max(0)], 2)


def has_joint_scores(joint: Calibration | None, tails: Array) -> bool:
    return joint is not None and bool(joint.pooled.supports(tails).all())


def bonferroni(tails: Array, n_outputs: int) -> Array:
    return np.array([tails[0] / n_outputs, 1 - tails[0] / n_outputs])


def joint_scores(batch: Batch, scored: list[Scored]) -> Scored:
    """A row is covered if its largest absolute score is. Only rows with every output count.

    Each is entered with both signs. The two tails of the usual conformal step then meet at the
    conformal rank of the largest scores, or one past it.
    """
    known = ~np.isnan(batch.y)
    complete = np.asarray(known.all(1))
    largest = np.max(
        [np.abs(own.score[complete[rows]]) for own, rows in zip(scored, known.T, strict=True)], 0
    )
    groups = None
    if batch.by is not None:
        distinct, index = labels(batch.by.filter(complete), "by")
        groups = distinct, np.tile(index, 2)
    ones = np.ones(2 * len(largest))
    weight = np.tile(batch.weight[complete], 2)
    return Scored(np.r_[-largest, largest], ones, ones, groups, weight=weight)
