"""Encoded rows that take some input columns from one row, and the rest from another."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from scalerfm._encoding import Encoder
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows


@dataclass(frozen=True)
class Mixer:
    """Its rows are what `Encoder.encode` would make of the mixed raw values. All lie on the host."""

    encoder: Encoder

    def __call__(self, first: Rows, second: Rows, from_first: Array) -> Rows:
        """``from_first`` is (n, input columns)."""
        own = len(self._owners)
        x = second.x.numpy().copy()
        np.copyto(x[:, :own], first.x.numpy()[:, :own], where=from_first[:, self._owners])
        levels = np.where(from_first[:, self._level_owners], first.levels, second.levels)
        return self.completed(
            replace(first, x=torch.from_numpy(x), levels=torch.from_numpy(levels))
        )

    def completed(self, rows: Rows) -> Rows:
        """With what follows from the columns' own coordinates: the target means, and the trend."""
        x = rows.x.numpy().copy()
        for place, means in enumerate(self.encoder.target_means, len(self._owners)):
            x[:, place] = means.encode(rows.levels.numpy())
        trend = self.encoder.trend
        baseline = np.zeros(len(rows)) if trend is None else trend(x)
        return replace(rows, x=torch.from_numpy(x), baseline=torch.from_numpy(baseline))

    def differs(self, first: Rows, second: Rows) -> Array:
        """(n, m, input columns): whether the model can tell two rows' values apart."""
        differs = np.zeros((len(self.encoder.columns), len(first), len(second)), bool)
        coordinates = self._owners, first.x.numpy().T, second.x.numpy().T
        levels = self._level_owners, first.levels.numpy().T, second.levels.numpy().T
        for owners, a, b in coordinates, levels:
            for place, owner in enumerate(owners):
                differs[owner] |= a[place, :, None] != b[place]
        return differs.transpose(1, 2, 0)

    @cached_property
    def _owners(self) -> Array:
        """The input column of each coordinate that comes before the target means."""
        counts = [len(column.outputs) for column in self.encoder.columns]
        return np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def _level_owners(self) -> Array:
        inputs = self.encoder.inputs
        return np.array([inputs.index(each.name) for each in self.encoder.many_levelled], np.int64)
