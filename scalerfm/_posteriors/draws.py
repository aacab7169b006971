"""Draws of a GP's error at any number of rows, by Matheron's rule (Wilson and others, 2020).

A posterior's mean is w'y, with weights on its training rows X. For a function p that is drawn from
the prior, and noise σ ε on those rows, the error of that mean is

    e(x) = p(x) - w'(p(X) + σ ε),

whose covariance is the posterior's `covariance`. p is a sum of random features, and ε is hashed from
each training row. So e(x) depends on nothing but x and the seed: not on the batch, or the process.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from scalerfm._metric import Embedding
from scalerfm._posteriors.base import ByRow, Moments
from scalerfm_solvers._kernels import Component, Products, RandomFunctions
from scalerfm_solvers._machine import Array, moved, over_blocks
from scalerfm_solvers._shards import Rows, normals

_LEAST_VARIANCE = 1e-12  # of the prior's, below which a posterior's is rounding
_BLOCK_ENTRIES = 1 << 21  # kernel values at a time on the host: 17 MB
_WHOLE = torch.ones(())

W = TypeVar("W")  # what a rule knows of some queries' weights
Predict: TypeAlias = Callable[[Products, Rows], Moments]


@dataclass(frozen=True)
class DrawOptions:
    count: int
    seed: int
    cache_bytes: float  # for what is kept between blocks. It changes the time, and no value
    dtype: torch.dtype = torch.float64  # of the result
    # For each kernel. A row's sd is then off by about 5% in the draws that share them.
    n_features: int = 1_024
    # Draws that share their features. The sd of so many is off by 6% anyway, and the errors of
    # several bundles average out.
    bundle: int = 128
    # Of the noise's variance. No mean of fewer than 1 / this rows can see a finer part of the prior.
    resolution: float = 1e-3


class Prior(NamedTuple):
    """One bundle of draws from the prior."""

    functions: RandomFunctions
    seed: int
    cache_bytes: float

    def noise(self, keys: Tensor, stream: int = 0) -> Tensor:
        """(n, s) standard normals, which depend only on the keys."""
        return normals(keys, self.functions.amplitudes.shape[1], self.seed + stream)

    def observed(self, z: Tensor, noise: Tensor, keys: Tensor) -> Tensor:
        """(n, s) p(z) + σ ε, for noise of these variances."""
        return self.functions(z).addcmul_(noise.sqrt()[:, None], self.noise(keys))


class Located(NamedTuple, Generic[W]):
    """q queries, as a posterior finds them."""

    moments: Moments
    z: Tensor  # (q, r)
    variance: Tensor  # (q,) of the error, at unit scale
    weights: W


@dataclass(frozen=True)
class Rule(ABC, Generic[W]):
    """A posterior's mean as a linear map of its targets."""

    components: Sequence[Component]  # of the prior. If empty, it is the products' kernel
    ridge: float

    @abstractmethod
    def locate(self, products: Products, rows: Rows) -> Located[W]:
        """The work that all the draws share with each other, and with a prediction."""

    @abstractmethod
    def fit(self, products: Products, prior: Prior) -> Callable[[W], Tensor]:
        """A function that gives the (q, s) means w'(p(X) + σ ε)."""

    @property
    def draw_bytes(self) -> int:
        """What that function must hold for each draw."""
        return 0


@dataclass(frozen=True)
class GlobalRule(Rule[Tensor]):
    """The mean is k(x, points) α. A query costs s operations a point, beside its variance."""

    embedding: Embedding
    points: Tensor  # (n, r)
    predict: Predict  # whose novelty is the variance at unit scale
    coefficients: Callable[[Products, Prior], Tensor]  # (n, s) α

    def locate(self, products: Products, rows: Rows) -> Located[Tensor]:
        z = self.embedding(rows).x
        moments = self.predict(products, rows)
        return Located(moments, z, moments.novelty, z)

    def fit(self, products: Products, prior: Prior) -> Callable[[Tensor], Tensor]:
        alpha = self.coefficients(products, prior)
        points = self.points.to(alpha)
        host_rows = max(_BLOCK_ENTRIES // len(points), 1)

        def means(z: Tensor) -> Tensor:
            def block(rows: slice) -> Tensor:
                return products.matrix(z[rows].double(), points) @ alpha

            return torch.cat(
                list(over_blocks(block, len(z), z.device, 32 * len(points), host_rows))
            )

        return means

    @property
    def draw_bytes(self) -> int:
        return 8 * len(self.points)


class _Neighbourhoods(NamedTuple):
    """The m distinct neighbours of q queries, and each query's weights on them."""

    keys: Tensor  # (m,) increasing, under which their draws are kept
    identity: Tensor  # (m,)
    z: Tensor  # (m, r)
    noise: Tensor  # (m,)
    places: Tensor  # (q, k) among the m
    weights: Tensor  # (q, k) float32


@dataclass(frozen=True)
class LocalRule(Rule[_Neighbourhoods]):
    """Each query has weights on k neighbours, whose draws are kept for later queries."""

    # Beside the moments: the embedded queries, their neighbours, those rows' noise and weights, and
    # the variance of the error at unit scale.
    condition: Callable[
        [Products, Rows], tuple[Moments, tuple[Tensor, Rows, Tensor, Tensor, Tensor]]
    ]

    def locate(self, products: Products, rows: Rows) -> Located[_Neighbourhoods]:
        moments, (z, near, noise, weights, variance) = self.condition(products, rows)
        # A row may come with another weight from another tier, and an empty place has none.
        keys, places = (near.identity + near.weight.view(torch.int64)).unique(return_inverse=True)
        order = torch.arange(places.numel(), device=z.device)
        one_of_each = torch.empty_like(keys).scatter_(0, places.flatten(), order)
        is_row = near.weight > 0
        neighbourhoods = _Neighbourhoods(
            keys,
            near.identity.flatten()[one_of_each],
            near.x.flatten(0, 1)[one_of_each],
            (noise * is_row).flatten()[one_of_each],
            places,
            (weights * is_row).float(),
        )
        return Located(moments, z, variance, neighbourhoods)

    def fit(self, products: Products, prior: Prior) -> Callable[[_Neighbourhoods], Tensor]:
        kept = _KeptDraws(prior)

        def means(near: _Neighbourhoods) -> Tensor:
            return torch.nn.functional.embedding_bag(
                near.places, kept.at(near), mode="sum", per_sample_weights=near.weights
            )

        return means


class _KeptDraws:
    """p(X) + σ ε at the training rows that queries have met. When it is full, it starts again.

    They are in float32, whose rounding is far below σ.
    """

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._lock = threading.Lock()
        amplitudes = prior.functions.amplitudes
        self._values = amplitudes.new_empty(0, amplitudes.shape[1], dtype=torch.float32)
        self._capacity = int(prior.cache_bytes / (4 * amplitudes.shape[1] + 32))
        self._keys = np.empty(0, np.int64)  # increasing
        self._slots = np.empty(0, np.int64)  # of each key, in the values

    def at(self, near: _Neighbourhoods) -> Tensor:
        """(m, s) for the distinct neighbours."""
        keys = near.keys.cpu().numpy()
        values = self._values.new_empty(len(keys), self._values.shape[1])
        with self._lock:
            places, is_kept = self._find(keys)
            slots = self._slots[places[is_kept]]
            values[self._index(is_kept)] = self._values[torch.from_numpy(slots).to(values.device)]
        if not is_kept.all():
            new = self._index(~is_kept)
            drawn = self._prior.observed(near.z[new], near.noise[new], near.identity[new]).float()
            values[new] = drawn
            with self._lock:
                self._keep(keys[~is_kept], drawn)
        return values

    def _keep(self, keys: Array, values: Tensor) -> None:
        if len(keys) > self._capacity:
            return
        if len(self._keys) + len(keys) > self._capacity:
            self._keys = self._keys[:0]
            self._slots = self._slots[:0]
        places, is_kept = self._find(keys)  # another thread may have met the same rows
        start = len(self._keys)
        stop = start + int((~is_kept).sum())
        if stop > len(self._values):
            larger = values.new_empty(min(2 * stop, self._capacity), values.shape[1])
            larger[:start] = self._values[:start]
            self._values = larger
        self._values[start:stop] = values[self._index(~is_kept)]
        self._keys = np.insert(self._keys, places[~is_kept], keys[~is_kept])
        self._slots = np.insert(self._slots, places[~is_kept], np.arange(start, stop))

    def _find(self, keys: Array) -> tuple[Array, Array]:
        """Where each key belongs among those that are kept, and whether it is there."""
        places = self._keys.searchsorted(keys)
        is_kept = places < len(self._keys)
        is_kept[is_kept] = self._keys[places[is_kept]] == keys[is_kept]
        return places, is_kept

    def _index(self, mask: Array) -> Tensor:
        return torch.from_numpy(np.flatnonzero(mask)).to(self._values.device)


class _Bundle(NamedTuple):
    functions: RandomFunctions
    means: Callable[[Any], Tensor]


@dataclass(frozen=True)
class Drawn(ByRow):
    moments: Moments
    scores: Tensor  # (n, count) each draw of the error, over its sd

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        moments = Moments.concatenate([part.moments for part in parts])
        return cls(moments, torch.cat([part.scores for part in parts]))


class ErrorDraws:
    """Draws of a posterior's error, each over its own sd. What it caches stays in its process."""

    def __init__(self, options: DrawOptions) -> None:
        self.options = options
        self._bundles: dict[tuple[torch.device, int], _Bundle] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ErrorDraws, (self.options,)

    def __call__(self, rule: Rule[Any], products: Products, rows: Rows) -> Drawn:
        """For a chunk of rows on the products' device. Every call must have the same posterior's rule."""
        moments, z, variance, weights = rule.locate(products, rows)
        errors = []
        for first in range(0, self.options.count, self.options.bundle):
            functions, means = self._bundle(rule, products, z.shape[1], first)
            errors.append(functions(z).sub_(means(weights)))
        scores = torch.cat(errors, 1).div_(variance.clamp_min(_LEAST_VARIANCE).sqrt()[:, None])
        return Drawn(moments, scores.to(self.options.dtype))

    def _bundle(self, rule: Rule[Any], products: Products, width: int, first: int) -> _Bundle:
        """The draws from ``first`` on. Bundles that the cache has no room for are made each time."""
        options = self.options
        with self._lock:
            if (products.device, first) in self._bundles:
                return self._bundles[products.device, first]
            count = min(options.bundle, options.count - first)
            rng = np.random.default_rng([options.seed, first])
            seed = int(rng.integers(2**62))
            resolution = options.resolution * min(rule.ridge, 1.0)
            components = rule.components or [Component(products.kernel, torch.ones(width), _WHOLE)]
            functions = RandomFunctions.of(components, count, options.n_features, resolution, rng)
            room = options.cache_bytes * count / options.count
            prior = Prior(moved(functions, products.device), seed, room)
            bundle = _Bundle(prior.functions, rule.fit(products, prior))
            if functions.nbytes + count * rule.draw_bytes < room:
                self._bundles[products.device, first] = bundle
            return bundle
