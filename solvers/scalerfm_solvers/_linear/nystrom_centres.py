"""The choice of a Nyström approximation's centres."""

import torch
from torch import Tensor

from scalerfm_solvers._neighbours import assign
from scalerfm_solvers._shards import Rows, Shards, sample

_CANDIDATES = 10  # rows sampled for each centre. Arbitrary


def choose_centres(shards: Shards[Rows], count: int, seed: int) -> Tensor:
    """(m, d) distinct rows, with m = ``count`` unless there are too few. Costs a sample and m² d.

    Half are uniform. The rest are drawn in proportion to their squared distance from that half, as
    in k-means++ (Arthur and Vassilvitskii, 2007) but all at once. They cover the table's thin
    outskirts, which uniform centres miss.
    """
    candidates = sample(shards, _CANDIDATES * count, seed).merge_repeats()
    if len(candidates) <= count:
        return candidates.x

    n_uniform = (count + 1) // 2
    shuffled = candidates.draws(seed + 1).argsort()
    uniform = candidates.x[shuffled[:n_uniform]]
    rest = candidates[shuffled[n_uniform:]]

    squared_distance = (rest.x - uniform[assign(rest.x, uniform)]).square().sum(1)
    # Exponential clocks draw without replacement (Efraimidis and Spirakis, 2006).
    clocks = -rest.draws(seed + 2).log() / squared_distance
    earliest = clocks.argsort(stable=True)[: count - n_uniform]
    return torch.cat([uniform, rest.x[earliest]])
