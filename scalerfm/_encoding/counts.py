"""A target that is a count, or an amount of zero or more, over each row's exposure."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Shards

LIKELIHOODS = ("gaussian", "poisson", "tweedie")


@dataclass(frozen=True)
class CountTarget:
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
        return replace(self, rate=amount / exposure, exposure=exposure / weight)

    def check(self, batch: Batch) -> Batch:
        rules = {"needs 0 or more. Mend or remove the row": batch.y < 0}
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

    def blanked(self, batch: Batch) -> Batch:
        return batch

    def plausible(self, batch: Batch) -> Batch:
        """All the rows: a total needs its largest amounts."""
        return batch

    def standardise(self, y: Array) -> Array:
        return y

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
