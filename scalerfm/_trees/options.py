"""How much the trees may learn from, and when they are kept."""

import math
from dataclasses import dataclass, replace
from typing import Self

from scalerfm._encoding import Training


@dataclass(frozen=True, kw_only=True)
class TreeOptions:
    always: bool  # rather than only where a pilot shows promise
    thorough: bool  # twice the rounds at half the rate, on every row, in samples thrice as large

    # A sample is what bounds the trees' memory.
    most_rows: int = 1_000_000
    most_values: int = 55_000_000  # rows times coordinates: 220 MB
    long_rows: int = 50_000  # from here on, larger trees and longer steps, and half the folds
    longest_stride: float = 2.5  # over the step at `long_rows`, which grows as the rows' cube root
    long_leaves: tuple[int, int] = 96, 255  # the least and the most of such a tree
    leaf_rows: int = 1_500  # for each leaf, between those
    folds: int = 4  # so that a short table's out-of-fold values come from most of its rows
    most_rounds: int = 600  # early stopping usually comes first
    patience: int = 25  # rounds without a gain, which is two or three over the learning rate
    stopping_rows: int = 10_000  # of the tuning rows, since every round predicts them
    least_table_rows: int = 0  # below which none are tried
    least_tuning_rows: int = 50  # fewer cannot weigh trees that were not asked for

    # On the later samples of a long table.
    takes_later_samples: bool = True
    least_gain: float = 0.0075  # of the RMSE, for which a sample is worth a sixth of the fit's time
    later_share: float = 0.5  # of the first sample's rounds
    pace: float = 1.0  # a factor on the learning rate

    # A pilot whose loss is at most so many times the GP's shows promise.
    pilot_rows: int = 15_000
    pilot_rounds: int = 200
    pilot_judges: int = 8_192  # of the tuning rows, all of which the GP must have predicted
    promise: float = 1.13  # on the benchmark tables where trees helped, it was at most 1.10
    promise_of_a_sample: float = 1.3  # for a pilot that saw under half of the rows
    refined_share: float = 0.8  # of the AGOP rounds' error, below which the local GP's seldom falls
    promise_for_classes: float = 1.6  # in log loss, after the fewer rounds below

    # A round grows a tree for each class.
    few_classes: int = 3  # with more, the steps are longer, and the sample shrinks in proportion
    class_share: float = 0.4  # of the sample, since the steps for classes do not grow with the rows
    most_classes: int = 50  # with more, trees are trained only if they were asked for
    class_pilot_rounds: int = 60
    class_boosters: int = 2  # that are averaged

    # For a model without rows.
    least_rows: int = 1  # behind each leaf, and on each side of a threshold
    most_nodes: int | None = None  # of all the trees together
    least_rounds: int = 100  # that those nodes must last for, with smaller trees if need be

    @property
    def slowness(self) -> int:
        return 2 if self.thorough else 1

    def n_folds(self, n_rows: int) -> int:
        return self.folds if n_rows <= self.long_rows else self.folds // 2

    def goes_on(self, sample_rows: int, rows_left: int) -> bool:
        """Whether to try later samples. Less than half of one would hardly lower the error."""
        return self.takes_later_samples and rows_left > (0 if self.thorough else sample_rows / 2)

    def for_a_later_sample(self, number: int) -> Self:
        """Each finds less that is new among the same noise, so the steps shorten."""
        rounds = math.ceil(self.later_share * self.most_rounds)
        return replace(self, most_rounds=rounds, pace=(1 + number) ** -0.5)

    def in_a_hurry(self) -> Self:
        """A few trees, and only on a table so long that they add about a quarter to a "fast" fit."""
        return replace(
            self,
            least_table_rows=250_000,
            most_rows=200_000,
            most_rounds=150,
            takes_later_samples=False,
        )

    def shared_by(self, count: int) -> Self:
        """For each of so many boosters, or outputs."""
        return replace(self, most_nodes=self.most_nodes and self.most_nodes // count)

    def can_be_weighed(self, training: Training) -> bool:
        return training.can_tune if self.always else len(training.tuning) >= self.least_tuning_rows
