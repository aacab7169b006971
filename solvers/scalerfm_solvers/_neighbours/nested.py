"""Ever thinner samples of an index's rows, whose nearest rows lie ever further from a query.

In a gap, a query's nearest rows all lie on one edge. Those of a thin sample surround it, as the
earlier rows do in a random ordering (Vecchia, 1988). Each sample is part of the one before, and the
largest is bounded, so they stay in memory whatever the table's length.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import ON_HOST
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._neighbours.building import build_index
from scalerfm_solvers._neighbours.index import Neighbours
from scalerfm_solvers._neighbours.one_output import OneOutput
from scalerfm_solvers._shards import IN_MEMORY, Rows, Shards, gather, in_blocks, sample

_NO_ROW = torch.iinfo(torch.int64).min  # in place of the identity of an empty place


@dataclass(frozen=True)
class NestedSamples:
    indexes: tuple[Neighbours | OneOutput, ...] = ()  # the largest first
    seed: int = 0

    @classmethod
    def of(cls, rows: Shards[Rows], sizes: list[int], seed: int) -> Self:
        """Samples of these falling sizes, from rows as an index holds them. Costs one pass."""
        if not sizes:
            return cls((), seed)
        largest = moved(sample(rows, sizes[0], seed), HOST)
        indexes = (build_index(ON_HOST, in_blocks(largest[:size]), seed) for size in sizes)
        return cls(tuple(indexes), seed)

    def drawn_from(self, rows: Shards[Rows]) -> Self:
        """Samples of the same sizes, from other rows."""
        wholes = (each.index if isinstance(each, OneOutput) else each for each in self.indexes)
        return self.of(rows, list(map(len, wholes)), self.seed)

    def extended(self, added: Shards[Rows]) -> Self:
        """Samples of the same sizes, from the earlier rows and these together."""
        if not self.indexes:
            return self
        earlier = gather(self.indexes[0].shards(IN_MEMORY))
        new = moved(sample(added, len(earlier), self.seed), HOST)
        return self.drawn_from(in_blocks(Rows.concatenate([earlier, new])))

    def with_the_thinner(self) -> list[tuple[Neighbours | OneOutput, Self]]:
        """Each sample, and those that are thinner than it."""
        return [
            (index, replace(self, indexes=self.indexes[place + 1 :]))
            for place, index in enumerate(self.indexes)
        ]

    def output(self, place: int) -> Self:
        """As one of several outputs sees them."""
        wholes = (index for index in self.indexes if isinstance(index, Neighbours))
        return replace(self, indexes=tuple(OneOutput(index, place) for index in wholes))


def side_by_side(parts: list[Rows]) -> Rows:
    """Join each query's neighbours from several searches. A row that was found before has no weight.

    The fields have shapes (q, k, ...), for a k of each part's own. Costs a sort of them.
    """
    if len(parts) == 1:
        return parts[0]
    near = Rows(
        *(torch.cat([getattr(part, each.name) for part in parts], 1) for each in fields(Rows))
    )
    # After a stable sort, a row's first finding comes just before its others.
    keys, order = near.identity.masked_fill(near.weight <= 0, _NO_ROW).sort(dim=1, stable=True)
    is_found = torch.zeros_like(keys, dtype=torch.bool)
    is_found.scatter_(1, order[:, 1:], (keys[:, 1:] == keys[:, :-1]))
    return replace(near, weight=near.weight * ~is_found)


def with_rows_at(near: Rows, places: Tensor, wider: Rows) -> Rows:
    """(q, k) neighbours, with (p, k + f) others for the queries at p ``places``.

    The other queries get f empty places.
    """
    q, k = near.weight.shape
    columns = torch.arange(wider.weight.shape[1], device=near.device)
    firsts = k * torch.arange(q, device=near.device)
    padded = near.flatten()[firsts[:, None] + columns.clamp_max(k - 1)]
    padded = replace(padded, weight=padded.weight * (columns < k))
    names = [each.name for each in fields(Rows)]
    return Rows(
        *(getattr(padded, name).index_copy_(0, places, getattr(wider, name)) for name in names)
    )
