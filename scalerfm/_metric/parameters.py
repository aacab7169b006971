"""What refinement trains: changes to an embedding and a ridge, which all start at zero."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm._metric.embedding import Embedding, Warps
from scalerfm_solvers._learning import RIDGES, Adam, rms_distance
from scalerfm_solvers._machine import map_tensors
from scalerfm_solvers._shards import Rows

_MOST_DIRECTIONS = 32  # arbitrary, as are the knots and the learning rates
_KNOTS = 15  # of each column's warp


@dataclass(frozen=True)
class Refined:
    embedding: Embedding  # with the lengthscale folded in
    ridge: Tensor


class _Trained(NamedTuple):
    shape: tuple[int, ...]
    rate: float


class SizeParameters:
    """The logarithms of factors on the embedding's size and on the ridge."""

    def __init__(self, start: Refined, steps: int) -> None:
        self.start = start
        self.optimiser = self._from_zero([_Trained((), 0.3), _Trained((), 0.3)], steps)

    def __call__(self) -> Refined:
        log_size, log_ridge = self.optimiser.parameters
        return Refined(self.start.embedding.scaled(log_size.exp()), self._ridge(log_ridge))

    def snapshot(self) -> Refined:
        """Once the steps so far are known to have been finite."""
        self.optimiser.require_finite()
        return map_tensors(self(), Tensor.detach)

    def _ridge(self, log_ridge: Tensor) -> Tensor:
        return (self.start.ridge * log_ridge.exp()).clamp(*RIDGES)

    def _from_zero(self, trained: list[_Trained], steps: int, pace: float = 1.0) -> Adam:
        zeros = self.start.ridge.new_zeros
        starts = [(zeros(each.shape, dtype=torch.float32), pace * each.rate) for each in trained]
        return Adam(starts, steps)


class ShapeParameters(SizeParameters):
    """Also a scale and a warp for each column and, if ``full``, a linear change and levels' offsets."""

    def __init__(
        self,
        start: Refined,
        probe: Rows,
        n_levels: tuple[int, ...],
        full: bool,
        steps: int,
        pace: float,
    ) -> None:
        self.start = start
        self.factor = start.embedding.factor[:, : _MOST_DIRECTIONS if full else None]
        self.unit = rms_distance(probe.x.double() @ self.factor)
        self.warps = Warps.straight(probe.x, _KNOTS)
        d, r = self.factor.shape
        trained = [
            _Trained((), 0.1),  # the logarithms of the size,
            _Trained((), 0.15),  # the ridge,
            _Trained((d, 1), 0.06),  # the columns' scales
            _Trained(self.warps.slopes.shape, 0.03),  # and the warps' slopes
        ]
        if full:
            trained += [
                _Trained((r,), 0.03),  # the logarithms of the directions' scales
                _Trained((d, r), 0.003),  # a correction to the factor
                *(_Trained((count + 1, r), 0.002) for count in n_levels),  # the levels' offsets
            ]
        self.optimiser = self._from_zero(trained, steps, pace)

    def __call__(self) -> Refined:
        log_size, log_ridge, log_scales, log_slopes, *if_full = self.optimiser.parameters
        factor = self.factor
        log_stretch = log_size + log_scales
        offsets: tuple[Tensor, ...] = ()
        if if_full:
            log_directions, correction, *tables = if_full
            factor = factor.add(correction, alpha=self.unit)
            log_stretch = log_stretch + log_directions
            size = self.unit * log_size.exp()
            offsets = tuple(size * table for table in tables)
        factor = factor * log_stretch.exp()
        warps = replace(self.warps, slopes=log_slopes.exp())
        return Refined(Embedding(factor, warps, offsets), self._ridge(log_ridge))
