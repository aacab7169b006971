"""Trees as arrays, so that a saved model needs no booster to predict.

On a card, rows descend in lockstep for as many steps as the trees are deep. A leaf is its own child,
so a row that arrives early waits there. `sweep.py` has the host's way.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._trees.sweep import Sweep
from scalerfm_solvers._machine import HOST, Array, Transient, map_rows, moved, over_chunks

_THREAD_ROWS = 4_096  # arbitrary
_BYTES_A_DESCENT = 40  # of one row down one tree on a card: its node, and a step's temporaries


class _Nodes(NamedTuple):
    """A `Forest` on a card."""

    features: Tensor
    thresholds: Tensor
    children: Tensor
    values: Tensor
    roots: Tensor

    def descend(self, x: Tensor, steps: int) -> Tensor:
        """Every row goes down every tree at once, so the launches depend on the depth alone."""
        nodes = self.roots.expand(len(x), -1)
        for _ in range(steps):
            goes_right = x.gather(1, self.features[nodes]) > self.thresholds[nodes]
            nodes = self.children[nodes, goes_right.long()]
        return self.values[nodes].sum(1)


@dataclass(frozen=True)
class Forest(Transient):
    """The sum of its trees. The first four arrays have an entry for each node of each tree."""

    features: Array
    thresholds: Array  # a row goes right if its feature is above this
    children: Array  # (nodes, 2)
    values: Array
    roots: Array
    depths: Array

    @classmethod
    def of_outputs(cls, booster: Any, least_rows: int = 1) -> list[Self]:
        """From a LightGBM booster on numeric features without nulls: one for each of its outputs.

        A split that sets fewer than ``least_rows`` apart is undone. LightGBM's own limit goes by the
        rows' curvatures, and so lets through a few rows that are heavy or surprising.
        """
        texts = booster.model_to_string().split("end of trees")[0].split("\nTree=")[1:]
        outputs = booster.num_model_per_iteration()
        return [cls._of_trees(texts[place::outputs], least_rows) for place in range(outputs)]

    @classmethod
    def of(cls, booster: Any, least_rows: int = 1) -> Self:
        """Of one output, up to the best round."""
        (forest,) = cls.of_outputs(booster, least_rows)
        return forest

    @classmethod
    def _of_trees(cls, texts: list[str], least_rows: int) -> Self:
        """LightGBM numbers a tree's splits from 0, and writes leaf i as ~i. Here its leaves follow its splits."""
        text = "".join(texts)

        def listed(name: str, dtype: type = np.int64) -> Array:
            return np.array(" ".join(re.findall(f"\n{name}=(.*)", text)).split(), dtype)

        n_splits = listed("num_leaves") - 1
        sizes = 2 * n_splits + 1
        roots = sizes.cumsum() - sizes
        nodes = np.arange(sizes.sum())
        first_nodes, first_leaves = roots.repeat(sizes), (roots + n_splits).repeat(sizes)
        is_split = nodes < first_leaves

        features, thresholds, values = np.zeros((3, len(nodes)))
        features[is_split] = listed("split_feature")
        thresholds[is_split] = listed("threshold", np.float64)
        values[~is_split] = listed("leaf_value", np.float64)
        children = np.c_[nodes, nodes]
        for side, name in enumerate(("left_child", "right_child")):
            own = listed(name)
            of_leaves, of_splits = first_leaves[is_split] + ~own, first_nodes[is_split] + own
            children[is_split, side] = np.where(own < 0, of_leaves, of_splits)
        depths = _depths(children, is_split, roots)

        if least_rows > 1:
            counts = np.zeros_like(nodes)
            counts[is_split], counts[~is_split] = listed("internal_count"), listed("leaf_count")
            values[(counts < least_rows) & (nodes != first_nodes)] = 0
            undone = is_split & (counts[children] < least_rows).any(1)
            larger = np.take_along_axis(children, counts[children].argmax(1)[:, None], 1)
            children[undone] = larger[undone]
            features[undone] = thresholds[undone] = 0
        return cls(
            features=features.astype(np.uint32),
            thresholds=thresholds.copy(),
            children=children.astype(np.uint32),
            values=values.copy(),
            roots=roots.astype(np.uint32),
            depths=depths,
        )

    @classmethod
    def joined(cls, forests: list[Self], weight: float = 1.0) -> Self:
        """Their sum, times a weight."""
        starts = np.cumsum([0, *(len(each.values) for each in forests[:-1])]).astype(np.uint32)
        placed = list(zip(forests, starts, strict=True))
        return cls(
            features=np.concatenate([each.features for each in forests]),
            thresholds=np.concatenate([each.thresholds for each in forests]),
            children=np.concatenate([each.children + start for each, start in placed]),
            values=weight * np.concatenate([each.values for each in forests]),
            roots=np.concatenate([each.roots + start for each, start in placed]),
            depths=np.concatenate([each.depths for each in forests]),
        )

    def __len__(self) -> int:
        return len(self.roots)

    def __call__(self, x: Array, places: Array | None = None) -> Array:
        """(n, d) -> (n,), or only at some of the rows."""
        sweep = self._sweep

        def values(part: slice) -> Array:
            rows = x[part if places is None else places[part]]
            return sweep(np.ascontiguousarray(rows, np.float32))

        parts = over_chunks(values, len(x if places is None else places), _THREAD_ROWS)
        return np.concatenate([np.empty(0), *parts])

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep.of(self.features, self.thresholds, self.children, self.values, self.roots)

    def at(self, x: Tensor) -> Tensor:
        """The same for a tensor, on its own device."""
        if x.device == HOST:
            return torch.from_numpy(self(x.numpy()))
        x = x.float()
        nodes = self._nodes_on(x.device)
        steps = int(self.depths.max())

        def descend(rows: slice) -> Tensor:
            return nodes.descend(x[rows], steps)

        return map_rows(descend, len(x), x.device, _BYTES_A_DESCENT * len(self), _THREAD_ROWS)

    def _nodes_on(self, card: torch.device) -> _Nodes:
        if card not in self._uploaded:
            nodes = _Nodes(
                features=torch.from_numpy(self.features.astype(np.int64)),
                thresholds=torch.tensor(self.thresholds),
                children=torch.from_numpy(self.children.astype(np.int64)),
                values=torch.tensor(self.values),
                roots=torch.from_numpy(self.roots.astype(np.int64)),
            )
            self._uploaded[card] = moved(nodes, card)
        return self._uploaded[card]

    @cached_property
    def _uploaded(self) -> dict[torch.device, _Nodes]:
        return {}


def _depths(children: Array, is_split: Array, roots: Array) -> Array:
    """Of each tree's deepest leaf."""
    depths = np.zeros(len(children), np.int64)
    nodes = roots
    while len(parents := nodes[is_split[nodes]]):
        nodes = children[parents].ravel()
        depths[nodes] = depths[parents].repeat(2) + 1
    return np.maximum.reduceat(depths, roots)
