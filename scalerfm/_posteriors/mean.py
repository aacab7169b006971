"""The mean of the local GP, whole, and the fit of its weights on the tuning rows.

A query has local weights w on its neighbours. Then l = w'y is the local GP's mean, g the global
model's and h the trees', which are out of fold at the neighbours. y₀ is the target of a row that the
query repeats, and a is the share of w on rows that were added after g and h were fitted.

    near = l + γ (g - w'g) + τ (y₀ - l) + (1 - a) [ρ (g - l) + α (h - l) + β (h + w'(y - h) - l)]

Beyond the data, the refined metric is no guide. So as the trust t falls from 1, the mean goes to

    far  = lerp(lerp(g, l + g - w'g, t), l + (1 - a) (h - l + t w'(y - h)), s)
    mean = lerp(far, near, t)

where s is the trees' share. The neighbours' residuals stay useful for longer than their own values
do, which is why the far mean has them too. Without trees, α, β and s are 0.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import lsq_linear
from torch import Tensor

_EVIDENCE = 1.5  # standard errors, by which a share must exceed 0. Arbitrary
_ONLY_TREES = np.array([0.0, 0.0, 0.0, 1.0, 0.0])  # the blend under which the mean is h


class Terms(NamedTuple):
    """Of n queries' means, each (n,). After the first two come the corrections, in a blend's order."""

    local: Tensor  # l
    global_mean: Tensor  # g
    unexplained: Tensor  # g - w'g, for γ
    to_global: Tensor  # (1 - a) (g - l), for ρ
    to_repeat: Tensor  # y₀ - l, or 0 for a query that repeats no row, for τ
    to_trees: Tensor | None = None  # (1 - a) (h - l), for α
    to_corrected_trees: Tensor | None = None  # (1 - a) (h + w'(y - h) - l), for β

    def table(self) -> Tensor:
        """(n, 5), or with trees (n, 7). As one tensor they cost a card one copy."""
        return torch.stack([term for term in self if term is not None], 1)

    @classmethod
    def of(cls, table: Tensor) -> "Terms":
        return cls(*table.unbind(1))

    def corrections(self) -> Tensor:
        """(n, 3), or with trees (n, 5)."""
        _, _, *corrections = self
        return torch.stack([term for term in corrections if term is not None], 1)

    def correction(self, blend: tuple[float, ...]) -> Tensor:
        """(n,) what the mean among the data adds to the local GP's."""
        return self.corrections() @ self.local.new_tensor(blend)

    def mean(self, blend: tuple[float, ...], trees_share: float, trust: Tensor) -> Tensor:
        local = self.local
        near = local + self.correction(blend)
        far = self.global_mean.lerp(local + self.unexplained, trust)
        if self.to_trees is not None and self.to_corrected_trees is not None:
            trees = (local + self.to_trees).lerp(local + self.to_corrected_trees, trust)
            far = far.lerp(trees, trees_share)
        return far.lerp(near, trust)


def fit_blend(terms: Terms, error: Tensor, size: Tensor, weight: Tensor) -> tuple[float, ...]:
    """The weights, from 0 to 1, with which the corrections explain the local mean's errors.

    Each row counts by the ``size`` of its neighbours' own errors, or the noisiest few would choose
    for all. But beside a step those errors are large too, and there the trees are right. So the
    blend then moves towards the trees, if that clearly lowers the plain squared error.
    """
    design = (terms.corrections() / size[:, None]).numpy()
    blend = lsq_linear(design, (error / size).numpy(), bounds=(0, 1), method="bvls").x
    if terms.to_trees is not None:
        towards_trees = _ONLY_TREES - blend
        remaining = error - terms.correction(tuple(blend))
        share, is_clear = share_of(terms.correction(tuple(towards_trees)), remaining, weight)
        if is_clear:
            blend = blend + share * towards_trees
    return tuple(blend.tolist())


def fit_trees_share(terms: Terms, error: Tensor, weight: Tensor) -> float:
    """The s from 0 to 1 for which g + s (h - g) has the least squared error."""
    if terms.to_trees is None:
        return 0.0
    return share_of(terms.to_trees - terms.to_global, error - terms.to_global, weight)[0]


def share_of(gap: Tensor, errors: Tensor, weight: Tensor) -> tuple[float, bool]:
    """The s from 0 to 1 with the least squares of errors - s gap, and whether it is clearly above 0."""
    weighted = weight * gap
    size = weighted @ gap + 1e-300
    share = float((weighted @ errors / size).clamp(0, 1))
    standard_error = float((weighted * (errors - share * gap)).norm() / size)
    return share, share > _EVIDENCE * standard_error
