"""Boosted trees beside a small table's exact GP.

With the GP's mean m and the trees' h, the mean is m + s (h - m). The share s has the least squared
error on the tuning rows, where m is left out and h has not trained. The variances shrink as that
error did, among the data. Beyond the data they stay the GP's own, which alone knows that it is lost.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._posteriors.base import Moments, novelty_threshold_of, trust
from scalerfm._posteriors.error_features import tree_error_features
from scalerfm._runtime import Context
from scalerfm._trees import TreeMean, TreeOptions, TreesIfPromising
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, Shards, gather, in_blocks

_EVIDENCE = 1.5  # standard errors, by which a share must exceed 0. Arbitrary


@dataclass(frozen=True)
class TreeBlend:
    trees: TreeMean
    share: float
    shrinkage: float  # of the variances
    novelty_threshold: float
    rows: Rows  # encoded, so that the trees can train again when rows are added

    @classmethod
    def fit(
        cls, training: Training, left_out: Moments, trees: TreesIfPromising, always: bool
    ) -> Self | None:
        """``left_out`` is the GP's prediction of each tuning row from all other rows."""
        tuning, left_out = moved((training.tuning, left_out), HOST)
        errors = tuning.y - left_out.mean
        tree_mean = trees(errors)
        if tree_mean is None:
            return None

        gap = tree_mean.leave_one_out(tuning) - left_out.mean
        share, is_clear = share_of(gap, errors, tuning.weight)
        if not (always or is_clear):
            return None
        remaining = errors - share * gap
        shrinkage = tuning.weight @ remaining.square() / (tuning.weight @ errors.square() + 1e-300)
        threshold = novelty_threshold_of(left_out.novelty)
        rows = moved(gather(training.everything), HOST)
        return cls(tree_mean, share, max(float(shrinkage), 1e-12), threshold, rows)

    def refit(self, shards: Shards[Rows], options: TreeOptions | None, context: Context) -> Self:
        return self._on(moved(gather(shards), HOST), options, context)

    def extend(self, shards: Shards[Rows], options: TreeOptions | None, context: Context) -> Self:
        added = moved(gather(shards), HOST)
        return self._on(Rows.concatenate([self.rows, added]), options, context)

    def predict(self, rows: Rows, gp: Moments) -> Moments:
        return self._blended(self.trees.predict(rows), gp)

    def leave_one_out(self, rows: Rows, gp: Moments) -> Moments:
        return self._blended(self.trees.leave_one_out(rows), gp)

    def variance_factor(self, gp: Moments) -> Tensor:
        return 1 + trust(gp.novelty, self.novelty_threshold) * (self.shrinkage - 1)

    def _blended(self, h: Tensor, gp: Moments) -> Moments:
        factor = self.variance_factor(gp)
        return Moments(
            mean=gp.mean.lerp(h, self.share),
            variance=factor * gp.variance,
            noise=factor * gp.noise,
            novelty=gp.novelty,
            error_features=tree_error_features(h, torch.zeros_like(h), gp.mean),
        )

    def _on(self, rows: Rows, options: TreeOptions | None, context: Context) -> Self:
        options = options or TreeOptions(always=True, thorough=False)
        trees = self.trees.refit(in_blocks(rows), rows.x.shape[1], options, context)
        return replace(self, trees=trees, rows=rows)


def share_of(gap: Tensor, errors: Tensor, weight: Tensor) -> tuple[float, bool]:
    """The s from 0 to 1 with the least squares of errors - s gap, and whether it is clearly above 0."""
    weighted = weight * gap
    size = weighted @ gap + 1e-300
    share = float((weighted @ errors / size).clamp(0, 1))
    standard_error = float((weighted * (errors - share * gap)).norm() / size)
    return share, share > _EVIDENCE * standard_error
