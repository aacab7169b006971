"""A booster for each fold, so that every training row has an error from one that did not see it.

Unlike `TreeMean`, this keeps no row's value.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scalerfm._trees.boosting import Examples, Stopping, boost_mean, side_by_side
from scalerfm._trees.forest import Forest
from scalerfm._trees.options import TreeOptions
from scalerfm_solvers._machine import Array, available_threads


@dataclass(frozen=True)
class FoldedTrees:
    forest: Forest  # the average of the folds' boosters, or one booster of all the rows
    rounds: int  # of one booster

    @classmethod
    def fit(
        cls, examples: Examples, folds: Array, stopping: Stopping, options: TreeOptions, seed: int
    ) -> tuple[Self, Array]:
        """With the value at each example of the booster that did not see it.

        The average of two boosters that each saw half of the rows is clearly worse than one that saw
        them all. So with two folds, a last booster trains on every row, for as many rounds as both.
        """
        numbers = np.unique(folds).tolist()
        of_a_fold = options.shared_by(len(numbers))

        def boost(fold: int, threads: int) -> Forest:
            others = examples.at(folds != fold) if len(numbers) > 1 else examples
            return boost_mean(others, stopping, of_a_fold, seed + fold, threads)

        boosters = side_by_side(boost, numbers)
        values = np.empty(len(folds))
        for fold, booster in zip(numbers, boosters, strict=True):
            values[folds == fold] = booster(examples.x, np.flatnonzero(folds == fold))
        forest = Forest.joined(boosters, weight=1 / len(boosters))
        rounds = len(forest) // len(boosters)
        if len(numbers) == 2:
            as_both = Stopping(None, len(forest))
            forest = boost_mean(examples, as_both, options, seed, available_threads())
        return cls(forest, rounds), values
