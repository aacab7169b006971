"""What sets the rows of each new level apart: a GP on a model's residuals, level by level.

For a row of level l at z, the residual is b_l + g_l(z) + noise. The effect b_l is the level's mean
residual, shrunk by empirical Bayes. g_l is a local GP on the nearest rows of that level alone, and
is left out unless it clearly predicts left-out rows better. So a few rows teach a level's effect,
and many teach its own shape. A query costs a pass over its level's rows, and one local solve.
"""

import itertools
import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array
from scalerfm_solvers._neighbours import neighbour_noise, solve_local
from scalerfm_solvers._shards import uniform

# All arbitrary.
MOST_ROWS = 1 << 17  # that are kept, of all the levels
_MOST_LEVEL_ROWS = 1 << 13  # of one: the latest
_NEIGHBOURS = 48
_LENGTHSCALES = (1.0, 4.0)  # in the rows' root mean square distance from their centre
_RIDGES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
_CHOOSING_ROWS = 256  # that are left out to choose among those
_LEFT_OUT_ROWS = 1_024  # and to find the size of the errors
_LEAST_ROWS = 12  # for a GP
_QUERIES_AT_ONCE = 512
_CLEAR = 3  # standard errors, past which an effect is not shrunk as the other levels' are

_PRODUCTS = Products("matern32")


@dataclass(frozen=True)
class LevelRows:
    """n rows of new levels, with t targets each: one number, or the indicators of the classes."""

    key: Array  # the level's hash
    position: Array
    z: Array  # (n, r)
    weight: Array
    y: Array  # (n, t)
    expected: Array  # (n, t) by the model, for a level that it does not know
    spread: Array  # the sd that it gave their difference
    novelty: Array  # in units of its threshold

    def __len__(self) -> int:
        return len(self.key)

    def at(self, rows: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def kept(cls, parts: list[Self]) -> Self:
        """In order of level. Where there are too many, the levels keep their latest rows evenly."""
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        rows = cls(*map(np.concatenate, columns))
        rows = rows.at(np.lexsort([-rows.position, rows.key]))
        age = np.arange(len(rows)) - rows.key.searchsorted(rows.key)
        kept = np.lexsort([-rows.position, age])[:MOST_ROWS]
        return rows.at(np.sort(kept[age[kept] < _MOST_LEVEL_ROWS]))


def sampled_shares(counts: Array) -> Array:
    """Of each level's rows, about the share that there is room to keep."""
    cuts = 2.0 ** np.arange(_MOST_LEVEL_ROWS.bit_length())
    has_room = np.minimum(counts[:, None], cuts).sum(0) <= MOST_ROWS
    return np.asarray(cuts[has_room].max(initial=1) / counts)


class Estimate(NamedTuple):
    """For q queries."""

    residual: Array  # (q, t)
    variance: Array  # of a new row's error, over that of the noise


class _Levels(NamedTuple):
    keys: Array
    starts: Array  # of their rows
    counts: Array
    weights: Array
    sums: Array  # (levels, t) of the weighted residuals


@dataclass(frozen=True)
class LevelGP:
    rows: LevelRows  # in order of level
    prior_weights: Array  # of each level: the rows' worth by which its effect is shrunk
    lengthscale: float
    ridge: float | None = None  # None leaves the effects alone

    @classmethod
    def fit(cls, rows: LevelRows, least_prior_weight: float) -> Self:
        size = math.sqrt(rows.z.var(0).sum()) or 1.0
        flat = cls(rows, np.empty(0), size)._with_prior(least_prior_weight)
        probe = flat.probe[:_CHOOSING_ROWS]
        if flat.levels.counts.max() < _LEAST_ROWS:
            return flat

        def losses(gp: Self) -> Array:
            errors = gp._residuals[probe] - gp.left_out(probe).residual
            return np.asarray(rows.weight[probe] * np.square(errors).sum(1))

        candidates = [
            replace(flat, lengthscale=size * lengthscale, ridge=ridge)
            for lengthscale, ridge in itertools.product(_LENGTHSCALES, _RIDGES)
        ]
        gains = losses(flat) - np.array(list(map(losses, candidates)))
        best = int(gains.mean(1).argmax())
        is_clear = gains[best].mean() > 1.5 * gains[best].std() / math.sqrt(len(probe))
        return candidates[best] if is_clear else flat

    def _with_prior(self, least_weight: float) -> Self:
        """By the moments of a one-way random-effects model. The spreads count as one more row."""
        levels = self.levels
        means = levels.sums / levels.weights[:, None]
        departures = np.square(self._residuals - means.repeat(levels.counts, 0)).sum(1)
        squares = self.rows.weight @ departures + np.square(self.rows.spread).mean()
        within = squares / (len(self.rows) - len(levels.keys) + 1)
        squared_means = np.square(means).sum(1)
        sampling = within / levels.weights
        between = max((squared_means - sampling).mean(), 0.01 * within)
        between = between + (squared_means - _CLEAR**2 * sampling).clip(min=0)
        return replace(self, prior_weights=(within / between).clip(min=least_weight))

    @cached_property
    def levels(self) -> _Levels:
        rows = self.rows
        keys, starts, counts = np.unique(rows.key, return_index=True, return_counts=True)
        sums = np.add.reduceat(rows.weight[:, None] * self._residuals, starts)
        return _Levels(keys, starts, counts, np.add.reduceat(rows.weight, starts), sums)

    @cached_property
    def probe(self) -> Array:
        """The places of some rows, in random order."""
        return np.asarray(uniform(self.rows.position, 0).argsort()[:_LEFT_OUT_ROWS])

    def predict(self, keys: Array, z: Array) -> Estimate:
        """For queries of levels that it holds."""
        return self._estimate(keys, z, np.full(len(keys), -1))

    def left_out(self, places: Array) -> Estimate:
        """For its own rows at these places, each from the others."""
        return self._estimate(self.rows.key[places], self.rows.z[places], places)

    def nearest(self, keys: Array, z: Array) -> tuple[Array, Array, Array]:
        """(q, k) places of rows of each query's level, their weights in its residual, and their distances.

        Where a level has fewer rows, the last distances are infinite.
        """
        places, real = self._neighbours(keys, z)
        level = self.levels.keys.searchsorted(keys)
        weights = self.rows.weight[places] * real
        shares = weights / (self.levels.weights + self.prior_weights)[level, None]
        if self.ridge is not None:
            local, _ = self._local(z, places, weights, self.ridge)
            shares = local + (1 - local.sum(1, keepdims=True)) * shares
        apart = np.linalg.norm(self.rows.z[places] - z[:, None], axis=2) / self.lengthscale
        apart = np.where(real, apart, np.inf)
        order = apart.argsort(1, kind="stable")
        places, shares, apart = (
            np.take_along_axis(each, order, 1) for each in (places, shares, apart)
        )
        return places, shares, apart

    @cached_property
    def _residuals(self) -> Array:
        return np.asarray(self.rows.y - self.rows.expected)

    def _estimate(self, keys: Array, z: Array, left_out: Array) -> Estimate:
        """``left_out`` is each query's own place among the rows, or -1."""
        levels = self.levels
        level = levels.keys.searchsorted(keys)
        own_weight = self.rows.weight[left_out] * (left_out >= 0)
        weight = (levels.weights[level] - own_weight + self.prior_weights[level]).clip(min=1e-12)
        sums = levels.sums[level] - own_weight[:, None] * self._residuals[left_out]
        residual = sums / weight[:, None]
        variance = 1 + 1 / weight
        if self.ridge is None:
            return Estimate(residual, variance)

        for start in range(0, len(keys), _QUERIES_AT_ONCE):
            part = slice(start, start + _QUERIES_AT_ONCE)
            places, real = self._neighbours(keys[part], z[part])
            weights = self.rows.weight[places] * (real & (places != left_out[part, None]))
            shares, novelty = self._local(z[part], places, weights, self.ridge)
            rest = 1 - shares.sum(1)  # which falls on the effect
            near = np.einsum("qk,qkt->qt", shares, self._residuals[places])
            residual[part] = near + rest[:, None] * residual[part]
            of_effect = rest**2 * (1 + self.ridge) / weight[part]
            variance[part] = 1 + (novelty + of_effect) / self.ridge
        return Estimate(residual, variance)

    def _neighbours(self, keys: Array, z: Array) -> tuple[Array, Array]:
        """(q, k) places of rows of each query's level, and whether each is real or only pads."""
        levels = self.levels
        level = levels.keys.searchsorted(keys)
        k = min(_NEIGHBOURS, levels.counts.max())
        real = np.arange(k) < levels.counts[level, None]
        places = levels.starts[level, None] + np.arange(k) * real
        for each in np.unique(level[levels.counts[level] > k]):
            start = levels.starts[each]
            own = self.rows.z[start : start + levels.counts[each]]
            apart = torch.cdist(torch.tensor(z[level == each]).double(), torch.tensor(own).double())
            places[level == each] = start + apart.topk(k, largest=False).indices.numpy()
        return places, real

    def _local(self, z: Array, places: Array, weights: Array, ridge: float) -> tuple[Array, Array]:
        """The local GP's (q, k) weights on these rows, and its variance at unit scale."""
        offsets = torch.from_numpy((self.rows.z[places] - z[:, None]) / self.lengthscale)
        noise = neighbour_noise(ridge, torch.from_numpy(weights))
        local = solve_local(_PRODUCTS, offsets, noise, torch.zeros_like(noise))
        return local.weights.numpy(), local.variance.numpy().clip(min=0)
