"""Refinement: gradient steps on the likelihood of each row given its neighbours.

The AGOP describes a smooth global fit. A local GP can use more: the directions along which *nearby* rows
agree. Training runs in phases, since the neighbours move as the metric does. Each phase indexes the table
afresh, and the tuning rows pick the phase to keep.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalerfm._adam import Adam
from scalerfm._embedding import Embedding, Warps
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._devices import moved
from scalerfm_solvers._indexing import build_index
from scalerfm_solvers._likelihood import RIDGES, rms_distance
from scalerfm_solvers._local import neighbour_noise
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import sample, take, thinned

_PHASES, _STEPS, _EPOCHS, _BATCH = 4, 50, 5, 384  # a phase takes the fewer of those steps and epochs
_SIZING_STEPS = 20
_NEIGHBOURS = 32
_MOST_DIRECTIONS = 32
_KNOTS = 15
_LONG_ROWS = 500_000
_PROBE_ROWS, _JUDGE_ROWS = 16_384, 4_096
_DEGREES_OF_FREEDOM = 6


@dataclass(frozen=True)
class Refined:
    embedding: Embedding  # with the lengthscale folded in
    ridge: Tensor


def refine(training: Training, embedding: Embedding, settings: Settings) -> Refined:
    """Fit a local GP's lengthscale and ridge, and with ``settings.refine`` its embedding too."""
    pool = _Pool(training, settings)
    probe = sample(training.shards, _PROBE_ROWS, settings.seed("probe"))
    phases = _PHASES if settings.refine and settings.form != "fixed" and training.can_tune else 0
    unit_size = embedding.scaled(1 / rms_distance(embedding(probe).x)).principal(probe)

    with settings.progress.stage("Refining", phases + 1) as advance:
        sizing = _Size(Refined(unit_size, torch.tensor(0.02, dtype=torch.float64)))
        pool.index(unit_size)
        pool.train(sizing, Adam(sizing.rates, _SIZING_STEPS), _SIZING_STEPS)
        best = sizing()
        advance(1)
        if not phases:
            return best

        judges = pool.examples(training.tuning[:_JUDGE_ROWS])
        lowest, shaping = (pool.loss(best, judges), _Shape(best, probe, training.n_levels, settings.form == "full"))
        steps = min(_STEPS, math.ceil(_EPOCHS * len(pool.positions) / _BATCH))
        optimiser = Adam(shaping.rates, phases * steps)
        for phase in range(phases):
            pool.train(shaping, optimiser, steps)
            current = shaping()
            current = replace(current, embedding=current.embedding.principal(probe))
            # The late, small steps hardly move the neighbours, and a long table's index is dear.
            if phase < phases - (2 if len(pool.positions) > _LONG_ROWS else 1):
                pool.index(current.embedding)
                judges = pool.examples(judges.rows)
            if (loss := pool.loss(current, judges)) < lowest:
                best, lowest = current, loss
            advance(1)
    return best


class _Size:
    """Trainable changes to the lengthscale and the ridge. Like `_Shape`'s, they start at zero."""

    def __init__(self, start: Refined) -> None:
        self.start, self.log_size, self.log_ridge = start, torch.zeros(()), torch.zeros(())
        self.rates = [(self.log_size, 0.3), (self.log_ridge, 0.3)]

    def __call__(self) -> Refined:
        return self._sized(self.start.embedding)

    def _sized(self, embedding: Embedding) -> Refined:
        return Refined(embedding.scaled(self.log_size.exp()), (self.start.ridge * self.log_ridge.exp()).clamp(*RIDGES))


class _Shape(_Size):
    """Also a scale and a warp for each column and, if ``full``, any linear change and offsets for levels."""

    def __init__(self, start: Refined, probe: Rows, n_levels: tuple[int, ...], full: bool) -> None:
        super().__init__(start)
        self.factor = start.embedding.factor[:, : _MOST_DIRECTIONS if full else None]
        (d, r), self.unit = self.factor.shape, rms_distance(probe.x.double() @ self.factor)
        self.warps = Warps.straight(probe.x, _KNOTS)
        self.log_scales, self.log_slopes = torch.zeros(d, 1), torch.zeros_like(self.warps.slopes)
        self.log_directions, self.correction = torch.zeros(r), torch.zeros(d, r)
        self.offsets = [torch.zeros(count + 1, r) for count in n_levels if full]
        self.rates = [(self.log_size, 0.1), (self.log_ridge, 0.15), (self.log_scales, 0.06), (self.log_slopes, 0.03)]
        if full:
            self.rates += [(self.log_directions, 0.03), (self.correction, 0.003)]
            self.rates += [(table, 0.002) for table in self.offsets]

    def __call__(self) -> Refined:
        factor = self.log_scales.exp() * (self.factor + self.unit * self.correction) * self.log_directions.exp()
        offsets = tuple(self.unit * table for table in self.offsets)
        return self._sized(Embedding(factor, replace(self.warps, slopes=self.log_slopes.exp()), offsets))


@dataclass(frozen=True)
class _Examples:
    """Rows to predict, each with its neighbours' places in ``near`` and their merged y and weight."""

    rows: Rows
    near: Rows
    places: Tensor
    y: Tensor
    weight: Tensor

    def __getitem__(self, part: slice) -> "_Examples":
        return _Examples(self.rows[part], self.near, self.places[part], self.y[part], self.weight[part])


class _Pool:
    """The rows that serve as neighbours, with their latest index. Only the examples in use are held in memory."""

    def __init__(self, training: Training, settings: Settings) -> None:
        self.training, self.settings, cap = training, settings, settings.max_refine_rows or training.n_rows
        whole = training.n_rows <= cap
        self.shards = training.shards if whole else thinned(training.shards, cap, settings.seed("pool")).cache()
        self.positions = torch.cat(list(self.shards.map(lambda rows: rows.position.clone())))
        self.generator = settings.generator("batches")

    def index(self, embedding: Embedding) -> None:
        self.embedding = embedding
        vars(self).pop("neighbours", None)  # before its successor needs the memory
        self.neighbours = build_index(self.settings.products, self.shards.map(embedding), self.settings.seed("cells"))

    def examples(self, rows: Rows) -> _Examples:
        """A row's repeats are left out with it, or they would drive the fitted noise to zero."""
        k, before = min(_NEIGHBOURS, self.settings.n_neighbours), self.training.cutoffs(rows)
        found = self.neighbours.query(self.settings.products, self.embedding(rows).x, k, rows.group, before)
        positions = torch.where(found.weight > 0, found.position, self.positions[0])
        y, weight = found.y.clone(), found.weight.clone()
        del found
        return _Examples(rows, *take(self.shards, positions), y, weight)

    def train(self, parameters: _Size, optimiser: Adam, steps: int) -> None:
        batch = min(_BATCH, len(self.positions))
        draws = torch.randint(len(self.positions), (steps * batch,), generator=self.generator)
        distinct, places = take(self.shards, self.positions[draws])
        # As many batches at a time as there is room for the neighbours of. The steps are the same either way.
        batch_bytes = 4 * batch * _NEIGHBOURS * distinct.nbytes / len(distinct)
        for some in places.split(batch * max(1, int(self.settings.runner.spare_bytes / batch_bytes))):
            drawn = self.examples(distinct[some])
            with torch.enable_grad():
                for first in range(0, len(some), batch):
                    optimiser.step(self.loss(parameters(), drawn[first : first + batch]))

    def loss(self, refined: Refined, examples: _Examples) -> Tensor:
        """The mean negative log likelihood of the rows given their neighbours.

        Each row's output scale is the one that its neighbours suggest, and its error is Student-t. Under one
        normal law, the noisiest few rows would choose the metric for all.
        """
        products, places = self.settings.products, examples.places.flatten()
        near = examples.near.x.index_select(0, places), examples.near.levels.index_select(0, places)
        refined, rows, near, y, weight = moved(
            (refined, examples.rows, near, examples.y, examples.weight), products.device
        )
        embed = refined.embedding.coordinates
        offsets = embed(*near).view(*y.shape, -1) - embed(rows.x, rows.levels)[:, None]
        local = products.local(offsets, neighbour_noise(refined.ridge, weight), y)
        variance = (local.variance.clamp_min(0) + refined.ridge / rows.weight) * (
            local.energy + 0.05 * local.energy.mean() + 1e-12
        )
        return variance.log().mean() / 2 + _profiled_student_t((rows.y - local.mean).square() / variance)


def _profiled_student_t(squared: Tensor) -> Tensor:
    """The mean negative log density at the best scale, which a few EM steps find."""
    nu, scale = _DEGREES_OF_FREEDOM, squared.detach().mean() + 1e-12
    for _ in range(8):
        scale = ((nu + 1) * squared.detach() / (nu + squared.detach() / scale)).mean() + 1e-12
    return (scale.log() + (nu + 1) * (squared / scale / nu).log1p().mean()) / 2
