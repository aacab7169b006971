"""A target that is a count, or an amount of zero or more, over each row's exposure."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from scalerfm._encoding.unscaled import UnscaledTarget
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Shards

LIKELIHOODS = ("gaussian", "poisson", "tweedie")
_RULING_SHARE = 0.25  # of the total, in one row,
_MANY_EVENTS = 100  # among at least this many that have any


@dataclass(frozen=True)
class CountTarget(UnscaledTarget):
    """Encoded rows keep the amount as their y, and have the log of their exposure as their baseline."""

    likelihood: str
    label: str  # what an error calls the target
    rate: float = 1.0  # the table's amount for each unit of exposure
    exposure: float = 1.0  # its mean

    def fit(self, batches: Shards[Batch]) -> Self:
        def sums(batch: Batch) -> Array:
            return np.asarray(
                np.array([batch.y, batch.exposures, np.ones(len(batch))]) @ batch.weight
            )

        amount, exposure, weight = batches.reduce(sums).tolist()
        if not amount:
            raise ValueError(
                f"In every training row, {self.label} is 0, so there is no rate to learn. "
                "Give rows that have some events."
            )
        self._warn_of_a_ruling_row(batches, amount, exposure)
        return replace(self, rate=amount / exposure, exposure=exposure / weight)

    def _warn_of_a_ruling_row(self, batches: Shards[Batch], amount: float, exposure: float) -> None:
        """It may be a typo, or a real catastrophe. Only the user can tell, so it stays."""

        def find(batch: Batch) -> tuple[int, list[tuple[int, float]]]:
            beyond_its_exposure = batch.weight * (batch.y / amount - batch.exposures / exposure)
            rules = beyond_its_exposure > _RULING_SHARE
            return int(np.count_nonzero(batch.y)), list(
                zip(batch.position[rules], batch.y[rules], strict=True)
            )

        events, rows = batches.reduce(find, lambda a, b: (a[0] + b[0], a[1] + b[1]))
        if rows and events >= _MANY_EVENTS:
            position, y = rows[0]
            warn(
                f"In row {position}, {self.label} is {y:g}, which is over {_RULING_SHARE:.0%} of the "
                "table's total, and raises every prediction. If it is a typo, correct it. If it is real, "
                "consider capping it."
            )

    def check(self, batch: Batch) -> Batch:
        rules = {"needs 0 or more. Correct or remove the row": batch.y < 0}
        if self.likelihood == "poisson":
            remedy = "Give the count and its exposure in place of a rate, or use 'tweedie'"
            rules[f"needs whole numbers. {remedy}"] = batch.y % 1 > 0
        for rule, broken in rules.items():
            if broken.any():
                row = int(broken.argmax())
                raise ValueError(
                    f"In row {batch.position[row]}, {self.label} is {batch.y[row]:g}, "
                    f"but likelihood={self.likelihood!r} {rule}."
                )
        return batch

    @property
    def response_names(self) -> tuple[str, ...]:
        return ("rate",)

    def responses(self, batch: Batch) -> Batch:
        """Each row's rate, as a departure from the table's. It counts by its exposure."""
        departure = batch.y / (batch.exposures * self.rate) - 1
        weight = batch.weight * batch.exposures / self.exposure
        return replace(batch, y=departure[:, None], weight=weight)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.float64()
