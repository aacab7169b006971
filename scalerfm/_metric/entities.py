"""Entities that nobody has named, such as shops that each have several rows with the shop's size and age.

An entity's rows vouch for each other, so their errors say nothing of a new entity. They show
themselves by columns of many values in which a row and its nearest neighbour agree exactly. A random
mixture of those columns is a *key*: equal within an entity, and different between two. It becomes the
embedding's last coordinate, so small that no search or other kernel notices it. One term of the local
GP magnifies it, and is then the entity's own effect: a random intercept.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._metric.embedding import Embedding
from scalerfm._metric.examples import Examples
from scalerfm_solvers._kernels import Component
from scalerfm_solvers._machine import HOST, Transient
from scalerfm_solvers._shards import Rows, Shards

# A term that does not help is dropped, so these only decide whether it is worth a trial.
_LEAST_AGREEMENT = 0.6  # the share of rows that agree in such a column with their nearest neighbour
_MOST_CHANCE = 0.1  # and with any other row
_LEAST_ENTITIES = 50

_KEY_SIZE = 1e-6  # in the embedding, where a lengthscale is 1
# Of a column's sd: far above float32's rounding, and below the gaps between entities.
_TOLERANCE = 1e-5


def with_key(embedding: Embedding, examples: Examples, generator: torch.Generator) -> Embedding:
    """As it is, unless the examples show entities."""
    own, nearest = examples.x[examples.members[:, :2].T].cpu()
    agreement, chance = ((own == other).double().mean(0) for other in (nearest, own.roll(1, 0)))
    is_shared = (agreement > _LEAST_AGREEMENT) & (chance < _MOST_CHANCE)
    if not is_shared.any() or _effective_count(own[:, is_shared]) < _LEAST_ENTITIES:
        return embedding
    key = _KEY_SIZE * is_shared * (1 + torch.rand(len(is_shared), generator=generator))
    factor = torch.cat([embedding.factor, key[:, None].to(embedding.factor)], 1)
    offsets = tuple(torch.nn.functional.pad(table, (0, 1)) for table in embedding.offsets)
    return replace(embedding, factor=factor, offsets=offsets, has_key=True)


def _effective_count(rows: Tensor) -> float:
    """Of distinct rows: one over the chance that two different ones are equal."""
    _, counts = rows.unique(dim=0, return_counts=True)
    return len(rows) ** 2 / max(float(counts @ (counts - 1)), 1)


def entity_term(like: Tensor, variance: float) -> Component:
    """For an embedding with as many coordinates as ``like``. The RBF has no slope within an entity."""
    scales = torch.zeros_like(like)
    scales[-1] = 1 / (_KEY_SIZE * _TOLERANCE)
    return Component("rbf", scales, like.new_tensor(variance))


def is_of_entities(term: Component) -> bool:
    """Any other term reads the first coordinate."""
    return bool(term.scales[0] == 0)


@dataclass(frozen=True)
class Entities(Transient):
    """Tells the queries of a new entity, and what they lack."""

    known: Tensor  # the sorted keys that several of some sampled rows have, and then infinity
    variance: float = 0.0  # of a new entity's error, beyond the kernel's own
    new_is_novel: bool = False  # since too few held-out rows were of one to learn their spread

    @classmethod
    def of(cls, shards: Shards[Rows], embedding: Embedding, share: float, seed: int) -> Self:
        def keys(rows: Rows) -> Tensor:
            return embedding(rows[rows.draws(seed) < share]).x[:, -1].to(HOST, copy=True)

        distinct, counts = torch.cat(list(shards.map(keys))).unique(return_counts=True)
        return cls(torch.nn.functional.pad(distinct[counts > 1], (0, 1), value=math.inf))

    def are_new(self, keys: Tensor, key_offsets: Tensor, weight: Tensor) -> Tensor:
        """(q,) whether each query's key is neither known, nor that of one of its (q, k) neighbours."""
        known = self.on(keys.device).known
        is_known = known[torch.searchsorted(known, keys.contiguous())] == keys
        same_key = (key_offsets.abs() < _KEY_SIZE * _TOLERANCE) & (weight > 0)
        return ~(is_known | same_key.any(1))
