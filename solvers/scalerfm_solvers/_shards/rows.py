"""A block of numeric rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array, joined, moved, taken
from scalerfm_solvers._shards.hashing import uniform, uniform_on_card


@dataclass(frozen=True)
class Rows:
    """All the fields lie on one device, and whatever takes rows computes there."""

    x: Tensor  # (n, d) float32 coordinates
    levels: Tensor  # (n, c) int32 codes of categories, for maps that embed them
    y: Tensor  # (n,) float64, or (n, t) for several outputs, with NaN for one that is missing
    weight: Tensor  # (n,) float64: how many observations the row stands for
    position: Tensor  # (n,) int64 place in the source table
    identity: Tensor  # (n,) int64, shared by repeated rows
    group: Tensor  # (n,) int64, shared by rows that may not vouch for each other
    time: Tensor  # (n,) float64, zero without a time axis
    baseline: Tensor  # float64 value of a global model at the row, in the shape of y

    @classmethod
    def of(cls, x: Tensor, y: Tensor, weight: Tensor | None = None) -> Self:
        """Rows that are all distinct, and have no categories, groups or times."""
        y = y.double()
        position = torch.arange(len(x), device=x.device)
        weight = y.new_ones(len(y)) if weight is None else weight.double()
        levels = x.new_empty(len(x), 0, dtype=torch.int32)
        zero = torch.zeros_like(y)
        time = zero if y.ndim == 1 else torch.zeros_like(weight)
        return cls(x, levels, y, weight, position, position, position, time, zero)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """On the device of the first."""
        if len(blocks) == 1:
            return blocks[0]
        blocks = moved(list(blocks), blocks[0].device)
        by_field = zip(*(block._columns() for block in blocks), strict=True)
        return cls(*map(joined, by_field))

    def _columns(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(self.y)

    def __reduce__(self) -> tuple[Any, ...]:
        """As arrays: a pickled tensor is slow, and carries all the storage that it is a view of."""
        return _from_arrays, tuple(column.cpu().numpy() for column in self._columns())

    @property
    def device(self) -> torch.device:
        return self.y.device

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns())

    def __getitem__(self, index: Tensor | slice) -> Self:
        """Rows by slice, by mask, or by indices of any shape."""
        columns = self._columns()
        if isinstance(index, slice):
            return type(self)(*(column[index] for column in columns))
        if index.dtype == torch.bool:
            index = index.nonzero()[:, 0]
        index = index.to(self.device)
        if index.ndim == 1:
            return type(self)(*(taken(column, index) for column in columns))
        flat = self[index.flatten()]._columns()
        return type(self)(*(column.view(*index.shape, *column.shape[1:]) for column in flat))

    @property
    def grouped(self) -> bool:
        """Whether the groups are the user's. Otherwise each is just one set of repeated rows."""
        return not torch.equal(self.group, self.identity)

    @property
    def several(self) -> bool:
        """Whether y has an axis of outputs."""
        return self.y.ndim > self.weight.ndim

    def by_output(self, values: Tensor) -> Tensor:
        """One value a row, shaped to broadcast against y."""
        return values[..., None] if self.several else values

    def output(self, place: int) -> Self:
        """With one of several outputs. A row that lacks it has no weight."""
        y = self.y[..., place]
        weight = self.weight * ~y.isnan()
        return replace(self, y=y.nan_to_num(), weight=weight, baseline=self.baseline[..., place])

    def having(self, place: int) -> Self:
        """Only the rows that have this output."""
        rows = self.output(place)
        return rows[rows.weight > 0]

    def with_outputs(self, places: Sequence[int]) -> Self:
        """Only these outputs, and the rows that have any of them."""
        chosen = torch.tensor(places).to(self.device)
        rows = replace(self, y=self.y[:, chosen], baseline=self.baseline[:, chosen])
        return rows[~rows.y.isnan().all(1)]

    def draws(self, seed: int) -> Tensor:
        """`uniform` of each row's position, on the rows' device."""
        if self.position.is_cpu:
            return torch.from_numpy(uniform(self.position.numpy(), seed))
        return uniform_on_card(self.position, seed)

    def flatten(self) -> Self:
        """From fields of shape (q, k, ...) to q k rows."""
        return type(self)(*(column.flatten(0, 1) for column in self._columns()))

    def at(self, x: Tensor) -> Self:
        """The same rows at other coordinates."""
        return replace(self, x=x, levels=self.levels[:, :0])

    def merge_repeats(self) -> Self:
        """Replace each set of repeated rows by its first, with weight Σ w and y = Σ w y / Σ w."""
        distinct, merged = self.identity.unique(return_inverse=True)
        if len(distinct) == len(self):
            return self
        order = torch.arange(len(self), device=merged.device)
        first = torch.zeros_like(distinct)
        first.scatter_reduce_(0, merged, order, "amin", include_self=False)
        weight = self.y.new_zeros(len(distinct)).index_add_(0, merged, self.weight)
        kept = self[first]
        sums = torch.zeros_like(kept.y).index_add_(0, merged, self.by_output(self.weight) * self.y)
        return replace(kept, y=sums / self.by_output(weight), weight=weight)


def _from_arrays(*arrays: Array) -> Rows:
    return Rows(*(torch.from_numpy(np.require(array, requirements=["A", "W"])) for array in arrays))
