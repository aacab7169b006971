"""A block of numeric rows, and the hash that makes every random choice a function of row position."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array, joined, moved

# SplitMix64 (Steele, Lea and Flood, 2014): its increment, its two rounds of (shift, multiplier), and its last shift.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
_LAST_SHIFT = 31


@dataclass(frozen=True)
class Rows:
    """All the fields lie on one device, and whatever takes rows computes there."""

    x: Tensor  # (n, d) float32 coordinates
    levels: Tensor  # (n, c) int32 codes of categories, for maps that embed them
    y: Tensor  # (n,) float64
    weight: Tensor  # (n,) float64: how many observations the row stands for
    position: Tensor  # (n,) int64 place in the source table
    identity: Tensor  # (n,) int64, shared by repeated rows
    group: Tensor  # (n,) int64, shared by rows that may not vouch for each other
    time: Tensor  # (n,) float64, zero without a time axis
    baseline: Tensor  # (n,) float64 value of a global model at the row

    @classmethod
    def of(cls, x: Tensor, y: Tensor, weight: Tensor | None = None) -> Self:
        """Rows that are all distinct, and have no categories, groups or times."""
        y, position = y.double(), torch.arange(len(x), device=x.device)
        weight = torch.ones_like(y) if weight is None else weight.double()
        levels, zero = x.new_empty(len(x), 0, dtype=torch.int32), torch.zeros_like(y)
        return cls(x, levels, y, weight, position, position, position, zero, zero)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """On the device of the first."""
        if len(blocks) == 1:
            return blocks[0]
        blocks = moved(list(blocks), blocks[0].device)
        return cls(*(joined([getattr(block, field.name) for block in blocks]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.y)

    def __reduce__(self) -> tuple[Any, ...]:
        """As arrays: a pickled tensor is slow, and carries all of the storage that it is a slice of."""
        return _from_arrays, tuple(getattr(self, field.name).cpu().numpy() for field in fields(self))

    @property
    def device(self) -> torch.device:
        return self.y.device

    @property
    def nbytes(self) -> int:
        return sum(int(getattr(self, field.name).nbytes) for field in fields(self))

    def __getitem__(self, index: Tensor | slice) -> Self:
        """Rows by slice, by mask, or by indices of any shape."""
        columns = [getattr(self, field.name) for field in fields(self)]
        if isinstance(index, slice):
            return type(self)(*(column[index] for column in columns))
        if index.dtype == torch.bool:
            index = index.nonzero()[:, 0]
        index = index.to(self.device)
        if index.ndim == 1:
            return type(self)(*(column.index_select(0, index) for column in columns))
        flat, shape = index.flatten(), index.shape
        return type(self)(*(column.index_select(0, flat).view(*shape, *column.shape[1:]) for column in columns))

    @property
    def grouped(self) -> bool:
        """Whether the groups are the user's. Otherwise each is just one set of repeated rows."""
        return not torch.equal(self.group, self.identity)

    def draws(self, seed: int) -> Tensor:
        """`uniform` of each row's position, on the rows' device. torch has no uint64, but int64 wraps alike."""
        if self.position.is_cpu:
            return torch.from_numpy(uniform(self.position.numpy(), seed))
        h = self.position + _signed((seed + 1) * _INCREMENT)
        for shift, multiplier in _ROUNDS:
            h = (h ^ _shifted(h, shift)) * _signed(multiplier)
        return _shifted(h ^ _shifted(h, _LAST_SHIFT), 11).double() * 2.0**-53

    def flatten(self) -> Self:
        """From fields of shape (q, k, ...) to q k rows."""
        return type(self)(*(getattr(self, field.name).flatten(0, 1) for field in fields(self)))

    def at(self, x: Tensor) -> Self:
        """The same rows at other coordinates."""
        return replace(self, x=x, levels=self.levels[:, :0])

    def merge_repeats(self) -> Self:
        """Replace each set of repeated rows by its first, with their total weight and weighted mean of y."""
        distinct, merged = self.identity.unique(return_inverse=True)
        if len(distinct) == len(self):
            return self
        order = torch.arange(len(self), device=merged.device)
        first = torch.zeros_like(distinct).scatter_reduce_(0, merged, order, "amin", include_self=False)
        weight = self.y.new_zeros(len(distinct)).index_add_(0, merged, self.weight)
        y = torch.zeros_like(weight).index_add_(0, merged, self.weight * self.y) / weight
        return replace(self[first], y=y, weight=weight)


def _from_arrays(*arrays: Array) -> Rows:
    return Rows(*(torch.from_numpy(np.require(array, requirements="W")) for array in arrays))


def scramble(keys: Array, seed: int = 0) -> Array:
    """The SplitMix64 hash of 64-bit keys, as uint64. For one seed it is a bijection."""
    h = keys.view(np.uint64) + np.uint64((seed + 1) * _INCREMENT % 2**64)
    for shift, multiplier in _ROUNDS:
        h = (h ^ (h >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(h ^ (h >> np.uint64(_LAST_SHIFT)))


def uniform(keys: Array, seed: int) -> Array:
    """A draw from [0, 1) for each key, which depends on nothing but the key and the seed."""
    return np.asarray((scramble(keys, seed) >> np.uint64(11)) * 2.0**-53)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _shifted(words: Tensor, bits: int) -> Tensor:
    """Right, with zeros coming in."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)
