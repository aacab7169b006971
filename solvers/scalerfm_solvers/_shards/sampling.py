"""Samples of shards that depend on the seed alone, and not on the blocks, threads or workers.

Each row's draw is a hash of its position and the seed, and a sample is the rows with the lowest
draws (bottom-k sampling). It is uniform, without replacement, and part of every larger sample.
"""

from dataclasses import replace

import torch
from torch import Tensor

from scalerfm_solvers._shards.rows import Rows
from scalerfm_solvers._shards.shards import Shards, gather, in_blocks


def thinned(shards: Shards[Rows], count: int, seed: int) -> Shards[Rows]:
    """A sample of ``count`` rows, left in their blocks and their order.

    One pass finds the highest draw that is kept, in O(count) memory beside a block's. Every later
    pass filters by it.
    """

    def lowest_of(draws: Tensor) -> Tensor:
        return draws.topk(count, largest=False, sorted=False).values

    def combine(left: Tensor, right: Tensor) -> Tensor:
        both = torch.cat([left, right])
        return lowest_of(both) if len(both) > 2 * count else both

    candidates = shards.reduce(lambda rows: rows.draws(seed), combine)
    if len(candidates) < count:
        return shards
    bound = lowest_of(candidates).max()
    return shards.map(lambda rows: rows[rows.draws(seed) <= bound.to(rows.device)])


def sample(shards: Shards[Rows], count: int, seed: int) -> Rows:
    """At most ``count`` rows in random order, so that each prefix is a sample too."""
    chosen = gather(shards if shards.n_blocks == 1 else thinned(shards, count, seed))
    return chosen[chosen.draws(seed).argsort()[:count]]


def capped(shards: Shards[Rows], count: int | None, seed: int) -> Shards[Rows]:
    """A sample in this process, or with ``count=None`` all the rows, where they are."""
    if count is None:
        return shards
    cards = None if shards.cards is None else replace(shards.cards, resident=True)
    return in_blocks(sample(shards, count, seed)).on_cards(cards)


def take(shards: Shards[Rows], positions: Tensor) -> tuple[Rows, Tensor]:
    """The rows at these positions, once each, and each position's place among them. One pass."""
    wanted, places = positions.unique(return_inverse=True)

    def pick(rows: Rows) -> Rows:
        own = wanted.to(rows.device)
        nearest = torch.searchsorted(own, rows.position).clamp_max(len(own) - 1)
        return rows[own[nearest] == rows.position]

    found = gather(shards.map_on_threads(pick))
    return found, found.position.argsort()[places]
