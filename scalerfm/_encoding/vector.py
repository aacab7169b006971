"""How a list of numbers, such as an embedding, becomes coordinates.

It is centred, projected on its principal directions, and divided by one number. So distances stay
in proportion, and rotating every list would change nothing. The whole list then has the variance of
a few ordinary columns. `directions` adds and stretches those directions that the target follows.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd

from scalerfm._tables import Batch, Column, lengths, vectors
from scalerfm_solvers._machine import Array, over_chunks

MOST_NUMBERS = 8_192  # arbitrary. A block of such lists takes 2 GB
_DIRECTIONS = 96  # arbitrary
_COLUMNS_WORTH = 4  # arbitrary
_TASK_ROWS = 1_024  # arbitrary
_FURTHEST = 1e6  # spreads; keeps squared distances within float32


@dataclass(frozen=True)
class Vector:
    name: str
    centre: Array  # (size,), and what a null stands at
    directions: Array  # (size, r) orthogonal
    spread: float  # by which the projections are divided
    flag_nulls: bool

    @classmethod
    def fit(cls, name: str, sample: Column, positions: Array, least_rows: int = 1) -> Self:
        """From a sample of m lists, at a cost of m · size · r. Each direction needs ``least_rows``."""
        sizes = lengths(sample)
        if (sizes > 0).sum() < least_rows:
            return cls(name, np.empty(0), np.empty((0, 0)), 1.0, False)
        size = int(np.bincount(sizes[sizes > 0]).argmax())
        if size > MOST_NUMBERS:
            raise ValueError(
                f"Column {name!r} has lists of {size:,} numbers, and the limit is {MOST_NUMBERS:,}. "
                "Reduce their dimension first, or leave it out with `features`."
            )
        values, known = vectors(sample, size, f"column {name!r}", positions)
        centre = values.mean(0, dtype=np.float64)
        rank = min(size, _DIRECTIONS, len(values) // least_rows if least_rows > 1 else size)
        _, singular, right = randomized_svd(values - centre, rank, random_state=0)
        spread = float(np.linalg.norm(singular) / np.sqrt(len(values) * min(size, _COLUMNS_WORTH)))
        directions = np.ascontiguousarray(right[singular > 1e-6 * singular[0]].T)
        return cls(name, centre, directions, spread or 1.0, not known.all())

    @property
    def rank(self) -> int:
        return int(self.directions.shape[1])

    @property
    def outputs(self) -> list[str]:
        names = [f"{self.name} direction {place}" for place in range(self.rank)]
        return [*names, f"{self.name} is null"] if self.flag_nulls else names

    def read(self, batch: Batch) -> tuple[Array, Array]:
        """As `vectors`."""
        name = f"column {self.name!r}"
        return vectors(batch.columns[self.name], len(self.centre), name, batch.position)

    def encode(self, batch: Batch) -> list[Array]:
        """In float64, so that a row lands in the same place whatever its batch."""
        if not self.outputs:
            return []
        values, known = self.read(batch)
        projection = torch.tensor(self.directions / self.spread)

        def project(rows: slice) -> Array:
            return (torch.from_numpy(values[rows] - self.centre) @ projection).numpy()

        coordinates = np.zeros((len(batch), self.rank), np.float32)
        if len(values):
            projected = np.concatenate(over_chunks(project, len(values), _TASK_ROWS))
            coordinates[known] = projected.clip(-_FURTHEST, _FURTHEST)
        return [*coordinates.T, ~known] if self.flag_nulls else list(coordinates.T)

    def led_by(self, leading: Array, stretches: Array) -> Self:
        """With these (size, s) directions first, in place of the narrowest principal ones."""
        directions, _ = np.linalg.qr(np.c_[leading, self.directions][:, : self.rank])
        directions[:, : len(stretches)] *= stretches
        return replace(self, directions=np.ascontiguousarray(directions))
