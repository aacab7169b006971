"""Samples in which rare classes survive."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from scipy.optimize import brentq
from torch import Tensor

from scalerfm_solvers._shards import Rows, Shards, gather


@dataclass(frozen=True)
class Strata:
    """Of the training rows' classes, on the host."""

    rows: Tensor  # (classes,)
    priors: Tensor  # their shares of the weight. None is zero

    @classmethod
    def of(cls, shards: Shards[Rows], n_classes: int) -> Self:
        def tally(rows: Rows) -> Tensor:
            terms = torch.stack([torch.ones_like(rows.weight), rows.weight], 1)
            return terms.new_zeros(n_classes, 2).index_add_(0, class_of(rows.y), terms)

        counts, weights = shards.reduce(tally).cpu().unbind(1)
        weights = weights + 0.5  # Jeffreys' prior
        return cls(counts, weights / weights.sum())

    def __len__(self) -> int:
        return len(self.rows)

    def thinned(self, shards: Shards[Rows], count: int | None, seed: int) -> Shards[Rows]:
        """About ``count`` rows, shared between the classes as the roots of their sizes.

        The weights make up for each class's rate, so that the sample stands for all the rows.
        """
        total = float(self.rows.sum())
        if count is None or count >= total:
            return shards
        roots = self.rows.clamp_min(1).sqrt()
        level = brentq(lambda each: float(self.rows.minimum(each * roots).sum()) - count, 0, total)
        rates = (level / roots).clamp_max(1)

        def thin(rows: Rows) -> Rows:
            rate = rates.to(rows.device)[class_of(rows.y)]
            weighed = replace(rows, weight=rows.weight / rate * (count / total))
            return weighed[rows.draws(seed) < rate]

        return shards.map(thin)

    def sample(self, shards: Shards[Rows], count: int | None, seed: int) -> Rows:
        """Those rows in this process, in random order."""
        rows = gather(self.thinned(shards, count, seed))
        return rows[rows.draws(seed + 1).argsort()]


def class_of(y: Tensor) -> Tensor:
    """Merging repeated rows averages their y, which may round."""
    return y.round().long()
