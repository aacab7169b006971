"""Trees as a prior mean for the local GP.

The GP needs the trees' residuals at a query's neighbours, and a tree's residual on its own training
row is too small. So there is a booster for each fold. A row's value comes from the one that did not
see it, and a new row's from their average. Folds keep groups and repeats together or, with a time
axis, are interleaved windows of one horizon.

A table that is longer than one sample is boosted a sample at a time: further trees are fitted to what
the earlier ones leave of rows that they never saw. Only the first sample's values are kept, so neither
the fit nor the model holds more for a longer table.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._runtime import Context
from scalerfm._trees.boosting import Examples, Stopping, boost_mean, features_of, side_by_side
from scalerfm._trees.forest import Forest
from scalerfm._trees.lookup import Lookup
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.samples import Samples, folds_of
from scalerfm_solvers._machine import Array, Transient, as_array
from scalerfm_solvers._shards import Rows, Shards


@dataclass(frozen=True)
class TreeMean(Transient):
    forest: Forest  # the average of the folds' boosters
    identities: Tensor  # sorted, of the first sample's rows
    out_of_fold: Tensor  # the value at each
    window: float | None  # of a fold in time
    rounds: int  # of one booster, on the first sample
    later_rounds: tuple[int, ...] = ()  # and on each of the others

    @classmethod
    def fit(
        cls,
        rows: Rows,
        tuning: Rows,
        window: float | None,
        stopping: Stopping,
        options: TreeOptions,
        seed: int,
    ) -> Self:
        """On the host. The tuning rows get values too, from all the boosters."""
        boosters = _boosters(rows, folds_of(rows, window, options, seed), stopping, options, seed)
        return cls._of(boosters, rows, tuning, window, options, seed)

    @classmethod
    def _of(
        cls,
        boosters: dict[int, Forest],
        rows: Rows,
        tuning: Rows,
        window: float | None,
        options: TreeOptions,
        seed: int,
    ) -> Self:
        forest = Forest.joined(list(boosters.values()), weight=1 / len(boosters))
        x = features_of(rows).numpy()
        folds = folds_of(rows, window, options, seed)
        values = np.zeros(len(rows))
        for fold, booster in boosters.items():
            values[folds == fold] = booster(x, np.flatnonzero(folds == fold))
        values = np.r_[values, forest(features_of(tuning).numpy())]
        identities, first = np.unique(
            torch.cat([rows.identity, tuning.identity]), return_index=True
        )
        rounds = len(forest) // len(boosters)
        return cls(
            forest, torch.from_numpy(identities), torch.from_numpy(values[first]), window, rounds
        )

    def continued(
        self,
        later: Rows,
        first: Rows,
        tuning: Rows,
        stopping: Stopping,
        options: TreeOptions,
        seed: int,
    ) -> Self:
        """With more trees, fitted to a later sample. ``first`` and ``tuning`` are the rows of `fit`."""
        residuals = replace(later, y=later.y - self.predict(later))
        if (watched := stopping.tuning) is not None:
            stopping = stopping._replace(
                tuning=watched._replace(y=watched.y - self.forest(watched.x))
            )
        folds = folds_of(later, self.window, options, seed)
        own_options = options.for_a_later_sample(1 + len(self.later_rounds))
        boosters = _boosters(residuals, folds, stopping, own_options, seed + len(self.forest))
        added = self._of(boosters, first, tuning, self.window, options, seed)
        return replace(
            self,
            forest=Forest.joined([self.forest, added.forest]),
            out_of_fold=self.out_of_fold + added.out_of_fold,
            later_rounds=(*self.later_rounds, added.rounds),
        )

    def refit(
        self, shards: Shards[Rows], width: int, options: TreeOptions, context: Context
    ) -> Self:
        """Train again on other rows, for the numbers of rounds that early stopping chose."""
        samples = Samples.of(shards, width, options, context)
        first, seed = samples.first, samples.seed
        stopping = Stopping(None, self.rounds)
        trees = context.runner.call(
            partial(self.fit, first, first[:0], self.window, stopping, options, seed)
        )
        for rounds, later in zip(self.later_rounds, samples.later(), strict=False):
            stopping = Stopping(None, rounds)
            trees = context.runner.call(
                partial(trees.continued, later, first, first[:0], stopping, options, seed)
            )
        return trees

    def predict(self, rows: Rows) -> Tensor:
        return self.forest.at(features_of(rows))

    def leave_one_out(self, rows: Rows) -> Tensor:
        return self.out_of_fold_at(rows.identity, otherwise=self.predict(rows))

    def out_of_fold_at(self, identity: Tensor, otherwise: Tensor) -> Tensor:
        """The value at each row of the sample, and ``otherwise`` at any other."""
        own = self.on(identity.device)
        if identity.is_cpu:
            places = torch.from_numpy(own._lookup.places(as_array(identity)))
        else:
            places = torch.searchsorted(own.identities, identity.contiguous())
            places = places.clamp_max_(len(own.identities) - 1)
        is_sampled = own.identities.take(places) == identity
        return torch.where(is_sampled, own.out_of_fold.take(places), otherwise)

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup.of(self.identities.numpy())


def _boosters(
    rows: Rows, folds: Array, stopping: Stopping, options: TreeOptions, seed: int
) -> dict[int, Forest]:
    """For each fold, one that is trained on the others."""
    examples = Examples.of(rows)
    numbers = np.unique(folds).tolist()

    def boost(fold: int, threads: int) -> Forest:
        others = examples.at(folds != fold) if len(numbers) > 1 else examples
        return boost_mean(others, stopping, options, seed + fold, threads)

    return dict(zip(numbers, side_by_side(boost, numbers), strict=True))
