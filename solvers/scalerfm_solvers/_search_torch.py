"""The loops of `_search` as batched torch operations, on any device."""

import torch
from torch import Tensor

from scalerfm_solvers._devices import spare_bytes
from scalerfm_solvers._search import Layer


def send(layer: Layer, device: torch.device) -> tuple[Tensor, ...]:
    """The layer's fields on a device, with the tiles undone into (nodes, d)."""
    tiles, *rest = (torch.from_numpy(field).to(device) for field in layer)
    return tiles.transpose(1, 2).flatten(0, 1), *rest


def children(
    layer: tuple[Tensor, ...], k: int, parents: Tensor, queries: Tensor, cutoff: Tensor, own: Tensor
) -> Tensor:
    """Each query's candidates are laid end to end, so that one large family does not pad all the others."""
    points, starts, earliest, groups = layer
    first = starts[parents.clamp_min(0)]
    sizes = (starts[parents.clamp_min(0) + 1] - first) * (parents >= 0)
    ends = sizes.cumsum(1)
    slots = torch.arange(max(int(ends.max()), k), device=points.device)
    step, found = max(1, spare_bytes(points.device) // (len(slots) * (16 * points.shape[1] + 256))), []
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        family = torch.searchsorted(ends[part], slots.repeat(len(ends[part]), 1), right=True)
        eligible = family < parents.shape[1]
        nodes = (slots + (first + sizes - ends)[part].gather(1, family * eligible)) * eligible
        eligible &= earliest[nodes] < cutoff[part, None]
        if len(groups):
            eligible &= groups[nodes] != own[part, None]
        squared = (points[nodes] - queries[part, None]).square().sum(2).masked_fill(~eligible, torch.inf)
        nearest_first, order = squared.sort(dim=1, stable=True)
        found.append(nodes.gather(1, order[:, :k]).masked_fill(nearest_first[:, :k].isinf(), -1))
    return torch.cat(found)


def nearest(x: Tensor, centroids: Tensor, device: torch.device) -> Tensor:
    targets, step = centroids.to(device, torch.float64), max(1, spare_bytes(device) // (64 * len(centroids)))
    return torch.cat([torch.cdist(block.to(targets), targets).argmin(1).cpu() for block in x.split(step)])
