"""One answer from two tiers of an index, as if their rows had been indexed together."""

from dataclasses import fields, replace

import torch
from torch import Tensor

from scalerfm_solvers._shards import Rows


def nearest_of_both(z: Tensor, newer: Rows, older: Rows, k: int) -> Rows:
    """The k nearest to each of the (q, d) queries, from fields of shapes (q, a) and (q, b).

    Costs (a + b) (d + log b) a query.
    """
    newer, older = _with_repeats_merged(newer, older)
    names = [field.name for field in fields(Rows)]
    both = Rows(*(torch.cat([getattr(newer, name), getattr(older, name)], 1) for name in names))
    squared = (both.x - z[:, None]).square().sum(2).masked_fill(both.weight == 0, torch.inf)
    nearest = squared.argsort(dim=1, stable=True)[:, :k]
    firsts = squared.shape[1] * torch.arange(len(z), device=z.device)
    return both.flatten()[nearest + firsts[:, None]]


def _with_repeats_merged(newer: Rows, older: Rows) -> tuple[Rows, Rows]:
    """As `Rows.merge_repeats`: a newer row takes its older twin's weight, and leaves it empty."""
    last = torch.iinfo(torch.int64).max
    identities, order = older.identity.masked_fill(older.weight == 0, last).sort(dim=1)
    places = torch.searchsorted(identities, newer.identity.contiguous())
    twins = order.gather(1, places.clamp_max(order.shape[1] - 1))
    is_repeat = (older.identity.gather(1, twins) == newer.identity) & (newer.weight > 0)

    taken = older.weight.gather(1, twins) * is_repeat
    weight = newer.weight + taken
    wide = newer.by_output
    twins_y = older.y.take_along_dim(wide(twins), 1)
    mean = (wide(newer.weight) * newer.y + wide(taken) * twins_y) / wide(weight)
    merged = replace(newer, weight=weight, y=torch.where(wide(taken > 0), mean, newer.y))
    stays = torch.zeros_like(older.weight).scatter_add_(1, twins, taken) == 0
    emptied = {name: getattr(older, name) * stays for name in ("weight", "identity")}
    return merged, replace(older, y=older.y * wide(stays), **emptied)
