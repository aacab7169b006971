"""Interventional Shapley values of the mean, by antithetic walks (Mitchell et al., 2022).

A walk starts at a background row, and takes on the query's values one input column at a time. Each
column gets the change in the mean at its own step, so the changes sum to f(query) - f(start). Each
background row starts two walks, in a random order and in its reverse. That gives the exact Shapley
values if columns interact at most in pairs, and an unbiased estimate otherwise.

With b background rows and d columns, a query costs under 2 b d predictions: a step to a value that
the walk has already is free. The function is the whole of `predict`, whatever lies behind it.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from scalerfm._encoding import lacking
from scalerfm._explain.mixing import Mixer
from scalerfm._heads import Head
from scalerfm._setup import Schema, representatives, stratified
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows

_VALUES_AT_ONCE = 1 << 22  # coordinates of the mixed rows; arbitrary, as is the next
_STEPS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Walks:
    """The same w walks serve every query, so a row's values do not depend on the other rows."""

    starts: Rows
    start_means: Array  # (w,), or (w, classes) of probabilities
    shares: Array  # (w,) which sum to 1
    orders: Array  # (w, d) the column that each step takes

    @classmethod
    def of(cls, head: Head, sample: Rows, count: int, products: Products) -> Self:
        """From at most ``count`` rows that stand for the sample."""
        schema = head.schema
        mixer = Mixer(schema.encoder)
        sample = mixer.completed(sample)
        means = head.means(sample, products)
        kept, weights = stratified(sample.weight.numpy(), means)
        sample = replace(sample[torch.from_numpy(kept)], weight=torch.from_numpy(weights))
        means = means[kept]
        places, shares = representatives(sample, means, _scales(schema), count)

        unshuffled = np.tile(np.arange(len(schema.encoder.inputs)), (len(places), 1))
        orders = np.random.default_rng(0).permuted(unshuffled, axis=1)
        twice = np.tile(places, 2)
        return cls(
            starts=sample[torch.from_numpy(twice)],
            start_means=means[twice],
            shares=np.tile(shares / 2, 2),
            orders=np.concatenate([orders, orders[:, ::-1]]),
        )

    @property
    def base_value(self) -> Array:
        return np.asarray(self.shares @ self.start_means)

    def attribute(self, head: Head, batch: Batch, products: Products) -> Array:
        """(n, d), which sum to the prediction over an exposure of 1, less the `base_value`."""
        batch = replace(batch, exposure=None)
        rows = head.schema.encoder.encode(batch)
        means = head.means(rows, products)
        values = np.empty((len(rows), self.orders.shape[1], *means.shape[1:]))
        at_once = max(1, _STEPS_AT_ONCE // (self.orders.size * self.base_value.size))
        for start in range(0, len(rows), at_once):
            part = slice(start, start + at_once)
            values[part] = self._walk(head, rows[part], means[part], products)
        return values + _of_unknown_values(head, batch, means, products)

    def _walk(self, head: Head, rows: Rows, means: Array, products: Products) -> Array:
        mixer = Mixer(head.schema.encoder)
        n_walks, d = self.orders.shape
        step_of = self.orders.argsort(1)  # for each column
        # These are (queries, walks, steps).
        moves = np.take_along_axis(mixer.differs(rows, self.starts), self.orders[None], 2)
        made = moves.cumsum(2)
        arrived = made == made[..., -1:]

        # The mean after each number of moves.
        after = np.empty((len(rows), n_walks, d + 1, self.base_value.size))
        after[:, :, 0] = self.start_means.reshape(n_walks, -1)
        on_the_way = np.argwhere(moves & ~arrived)
        at_once = max(1, _VALUES_AT_ONCE // rows.x.shape[1])
        for start in range(0, len(on_the_way), at_once):
            query, walk, step = on_the_way[start : start + at_once].T
            taken = step_of[walk] <= step[:, None]
            mixed = mixer(rows[torch.tensor(query)], self.starts[torch.tensor(walk)], taken)
            after[query, walk, made[query, walk, step]] = head.means(mixed, products).reshape(
                len(mixed), -1
            )

        path = np.take_along_axis(after, made[..., None], 2)
        path = np.where((arrived & (made > 0))[..., None], means.reshape(len(rows), 1, 1, -1), path)
        changes = np.diff(path, axis=2, prepend=after[:, :, :1])
        by_column = np.take_along_axis(changes, step_of[None, ..., None], 2)
        values = self.shares @ by_column.reshape(len(rows), n_walks, -1)
        return np.asarray(values.reshape(len(rows), d, *means.shape[1:]))


def _scales(schema: Schema) -> Array:
    """For each coordinate, about the share of the mean's sd that its columns account for."""
    encoder = schema.encoder
    importance = dict(zip(encoder.inputs, schema.importances, strict=True))
    return np.sqrt([sum(importance[name] for name in names) for _, names in encoder.outputs])


def _of_unknown_values(head: Head, batch: Batch, means: Array, products: Products) -> Array:
    """What `predict` adds for a value that the encoding does not know goes to that column.

    A new level has a departure of its own. A value that a row lacks raises its mean under a
    transform, and fades a classifier's probabilities.
    """
    unknown = np.stack([lacking(column, batch) for column in head.encoder.columns], 1)
    values = np.zeros((*unknown.shape, *means.shape[1:]))
    rows = np.asarray(unknown.any(1))
    if not rows.any():
        return values
    own = batch.where(rows)
    prediction = head.for_means.predict(own, products)
    gaps = prediction.mean - means[rows]

    placed = head.placed(own)
    none = np.zeros(len(own), bool)
    causes = np.stack(
        [
            prediction.lacking.get(name, none) | placed.get(name, none)
            for name in head.encoder.inputs
        ],
        1,
    )
    values[rows] = np.einsum(
        "nd,n...->nd...", causes / causes.sum(1, keepdims=True).clip(min=1), gaps
    )
    return values
