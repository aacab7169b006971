"""Rows of counts as arrays, and samples that keep their events.

Throughout this folder, a log rate η is relative to the table's own rate. A row's *usual* amount is
what it would have at that rate, so its mean is usual · exp(η).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import CountTarget
from scalerfm._tables import Batch
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows, Shards, gather

_FEW_ROWS = 50_000  # are not worth thinning


class Amounts(NamedTuple):
    y: Array
    usual: Array
    weight: Array

    @classmethod
    def of(cls, rows: Rows, counts: CountTarget) -> Self:
        """Of encoded rows on the host."""
        return cls(rows.y.numpy(), usual_amounts(rows, counts).numpy(), rows.weight.numpy())

    @classmethod
    def of_batch(cls, batch: Batch, counts: CountTarget) -> Self:
        return cls(batch.y, counts.rate * batch.exposures, batch.weight)

    def at(self, rows: Array | slice) -> "Amounts":
        return Amounts(*(each[rows] for each in self))

    def thinned(self, count: int) -> tuple[Array, "Amounts"]:
        """The places of some rows, up to half with an event, and those rows, weighted to stand for all.

        The rows must be in random order. The new weights have a mean of 1.
        """
        kinds = [
            own for own in (np.flatnonzero(self.y > 0), np.flatnonzero(self.y == 0)) if len(own)
        ]
        chosen = [own[: count // 2] for own in kinds]
        weight = np.concatenate(
            [
                self.weight[own] * len(kind) / len(own)
                for kind, own in zip(kinds, chosen, strict=True)
            ]
        )
        places = np.concatenate(chosen)
        return places, self.at(places)._replace(weight=weight / weight.mean())

    def total(self, log_rate: Array) -> float:
        """That these log rates expect."""
        return float(self.weight @ (self.usual * np.exp(log_rate)))

    def imbalance(self, log_rate: Array) -> float:
        """What to add to the log rates, for them to expect the total that there is."""
        observed = float(self.weight @ self.y)
        return float(np.log(observed / self.total(log_rate))) if observed else 0.0


def usual_amounts(rows: Rows, counts: CountTarget) -> Tensor:
    return counts.rate * rows.baseline.exp()


@dataclass(frozen=True)
class Sample:
    """Where events are rare, nearly all that is known lies in the rows that have one.

    So up to half of the sample is of those, and each row is weighted by the inverse of its chance.
    """

    rows: Rows  # on the host, in random order, with their own weights
    stands_for: Tensor  # (n,) rows of the table, for each

    @classmethod
    def of(cls, shards: Shards[Rows], count: int, seed: int, zeros_an_event: int) -> Self:
        """About ``count`` rows, or fewer where that many zeros would add little. Two passes."""
        n, events = shards.reduce(
            lambda rows: np.array([len(rows), int((rows.y > 0).sum())])
        ).tolist()
        count = min(count, max((1 + zeros_an_event) * events, _FEW_ROWS))
        of_events = min(max(count / max(n, 1), count / 2 / max(events, 1)), 1.0)
        of_zeros = min((count - of_events * events) / max(n - events, 1), 1.0)

        def chances(rows: Rows) -> Tensor:
            return of_zeros + (of_events - of_zeros) * (rows.y > 0).double()

        rows = moved(gather(shards.map(lambda rows: rows[rows.draws(seed) < chances(rows)])), HOST)
        rows = rows[torch.argsort(rows.draws(seed) / chances(rows))]
        return cls(rows, 1 / chances(rows))

    @property
    def weighted(self) -> Rows:
        return replace(self.rows, weight=self.rows.weight * self.stands_for)
