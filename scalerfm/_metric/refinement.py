"""Refinement: gradient steps on the likelihood of each row given its neighbours.

The AGOP describes a smooth global fit. A local GP can use more: the directions along which *nearby* rows
agree. Training runs in phases, since the neighbours move as the metric does. Each phase indexes the table
afresh, and the tuning rows pick the phase to keep.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._metric.embedding import Embedding, Warps
from scalerfm._runtime import Settings
from scalerfm_solvers._learning import RIDGES, Adam, Schedule, rms_distance
from scalerfm_solvers._machine import HOST, joined, map_tensors, moved, spare_bytes
from scalerfm_solvers._neighbours import build_search, neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows, sample, take, thinned

_PHASES = 4
_EPOCHS, _MOST_VISITS = 5, 19_200  # in a phase: of each row, and of all rows together
_MOST_STEPS, _LEAST_BATCH = 34, 384  # those steps keep a card within 100,000 operations a fit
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
    phases = _PHASES if settings.refine and settings.form != "fixed" and training.can_tune else 0
    with settings.progress.stage("Refining", phases + 1) as advance:
        pool = _Pool(training, settings)
        schedule = _phase_schedule(len(pool.positions))
        probe = sample(training.shards, _PROBE_ROWS, settings.seed("probe"))
        unit_size = embedding.scaled(1 / rms_distance(embedding(probe).x)).principal(probe).on(pool.device)

        sizing = _Size(Refined(unit_size, unit_size.factor.new_full((), 0.02)))
        pool.index(unit_size)
        pool.train(sizing, Schedule(_SIZING_STEPS, min(_LEAST_BATCH, schedule.batch)))
        best = sizing.snapshot()
        advance(1)
        if not phases:
            return best

        judging = training.tuning[:_JUDGE_ROWS]
        judges = pool.examples(judging)
        lowest = pool.loss(best, judges)
        shaping = _Shape(best, probe, training.n_levels, settings.form == "full", schedule)
        for phase in range(phases):
            pool.train(shaping, schedule)
            current = shaping.snapshot()
            current = replace(current, embedding=current.embedding.principal(probe))
            # The late, small steps hardly move the neighbours, and a long table's index is dear.
            if phase < phases - (2 if len(pool.positions) > _LONG_ROWS else 1):
                pool.index(current.embedding)
                judges = pool.examples(judging)
            if (loss := pool.loss(current, judges)) < lowest:
                best, lowest = current, loss
            advance(1)
    return best


def _phase_schedule(n_rows: int) -> Schedule:
    visits = min(_EPOCHS * n_rows, _MOST_VISITS)
    return Schedule.of(min(_MOST_STEPS, math.ceil(visits / _LEAST_BATCH)), visits, _LEAST_BATCH, n_rows)


class _Size:
    """Trainable changes to the lengthscale and the ridge. Like `_Shape`'s, they start at zero."""

    def __init__(self, start: Refined) -> None:
        self.start = start
        self.optimiser = self._from_zero([((), 0.3), ((), 0.3)], _SIZING_STEPS)

    def __call__(self) -> Refined:
        log_size, log_ridge = self.optimiser.parameters
        return Refined(self.start.embedding.scaled(log_size.exp()), self._ridge(log_ridge))

    def snapshot(self) -> Refined:
        """Once the steps so far are known to have been finite."""
        self.optimiser.require_finite()
        return map_tensors(self(), Tensor.detach)

    def _ridge(self, log_ridge: Tensor) -> Tensor:
        return (self.start.ridge * log_ridge.exp()).clamp(*RIDGES)

    def _from_zero(self, shapes_and_rates: list[tuple[tuple[int, ...], float]], steps: int, pace: float = 1.0) -> Adam:
        zeros = self.start.ridge.new_zeros
        return Adam([(zeros(shape, dtype=torch.float32), pace * rate) for shape, rate in shapes_and_rates], steps)


class _Shape(_Size):
    """Also a scale and a warp for each column and, if ``full``, any linear change and offsets for levels."""

    def __init__(self, start: Refined, probe: Rows, n_levels: tuple[int, ...], full: bool, schedule: Schedule) -> None:
        self.start = start
        self.factor = start.embedding.factor[:, : _MOST_DIRECTIONS if full else None]
        self.unit = rms_distance(probe.x.double() @ self.factor)
        self.warps = Warps.straight(probe.x, _KNOTS)
        d, r = self.factor.shape
        # The logarithms of the size, the ridge, the columns' scales and the warps' slopes.
        trained: list[tuple[tuple[int, ...], float]]
        trained = [((), 0.1), ((), 0.15), ((d, 1), 0.06), (self.warps.slopes.shape, 0.03)]
        if full:  # The logarithms of the directions' scales, a correction to the factor, and the levels' offsets.
            trained += [((r,), 0.03), ((d, r), 0.003), *(((count + 1, r), 0.002) for count in n_levels)]
        self.optimiser = self._from_zero(trained, _PHASES * schedule.steps, schedule.pace)

    def __call__(self) -> Refined:
        log_size, log_ridge, log_scales, log_slopes, *if_full = self.optimiser.parameters
        factor, log_stretch = self.factor, log_size + log_scales
        offsets: tuple[Tensor, ...] = ()
        if if_full:
            log_directions, correction, *tables = if_full
            factor = factor.add(correction, alpha=self.unit)
            log_stretch = log_stretch + log_directions
            size = self.unit * log_size.exp()
            offsets = tuple(size * table for table in tables)
        embedding = Embedding(factor * log_stretch.exp(), replace(self.warps, slopes=log_slopes.exp()), offsets)
        return Refined(embedding, self._ridge(log_ridge))


class _Examples(NamedTuple):
    """q rows to predict, each from k neighbours."""

    x: Tensor  # with the levels, of every row that takes part
    levels: Tensor
    members: Tensor  # (q, 1 + k) the places in x of each row, and then of its neighbours
    y: Tensor  # (q, 1 + k) likewise. A neighbour's y and weight are those of its merged repeats
    weight: Tensor

    def at(self, places: Tensor) -> "_Examples":
        return _Examples(self.x, self.levels, *(each.index_select(0, places) for each in self[2:]))


class _Pool:
    """The rows that serve as neighbours, with their latest index. Only the examples in use are gathered."""

    def __init__(self, training: Training, settings: Settings) -> None:
        self.training, self.settings, cap = training, settings, settings.max_refine_rows or training.n_rows
        whole = training.n_rows <= cap
        self.device = settings.products.device
        self.shards = training.shards if whole else thinned(training.shards, cap, settings.seed("pool")).cache()
        self.positions = torch.cat(moved(list(self.shards.map(lambda rows: rows.position.clone())), self.device))
        self.generator = settings.generator("batches")

    def index(self, embedding: Embedding) -> None:
        self.embedding = embedding
        vars(self).pop("neighbours", None)  # before its successor needs the memory
        self.neighbours = build_search(self.settings.products, self.shards.map(embedding), self.settings.seed("cells"))

    def examples(self, rows: Rows) -> _Examples:
        """A row's repeats are left out with it, or they would drive the fitted noise to zero."""
        k, before = min(_NEIGHBOURS, self.settings.n_neighbours), self.training.cutoffs(rows)
        found = self.neighbours.query(self.settings.products, self.embedding(rows).x, k, rows.group, before)
        positions = torch.where(found.weight > 0, found.position, self.positions[0])
        y = torch.cat([rows.y[:, None], found.y], 1)
        weight = torch.cat([rows.weight[:, None], found.weight], 1)
        del found
        near, places = take(self.shards, positions)
        members = torch.cat([torch.arange(len(rows), device=self.device)[:, None], len(rows) + places], 1)
        return _Examples(joined([rows.x, near.x]), joined([rows.levels, near.levels]), members, y, weight)

    def train(self, parameters: _Size, schedule: Schedule) -> None:
        draws = torch.randint(len(self.positions), (schedule.steps, schedule.batch), generator=self.generator)
        distinct, batches = take(self.shards, self.positions[draws.to(self.device)])
        # As many batches at a time as there is room for the neighbours of. The steps are the same either way.
        room = self.settings.runner.spare_bytes if self.device == HOST else spare_bytes(self.device)
        batch_bytes = 4 * schedule.batch * _NEIGHBOURS * distinct.nbytes / len(distinct)
        for some in batches.split(max(1, int(room / batch_bytes))):
            wanted, places = some.unique(return_inverse=True)
            examples = self.examples(distinct[wanted])
            with torch.enable_grad():
                for batch in places:
                    parameters.optimiser.step(self.loss(parameters(), examples.at(batch)))

    def loss(self, refined: Refined, examples: _Examples) -> Tensor:
        """The mean negative log likelihood of the rows given their neighbours.

        Each row's output scale is the one that its neighbours suggest, and its error is Student-t. Under one
        normal law, the noisiest few rows would choose the metric for all.
        """
        offsets = refined.embedding.neighbour_offsets(examples.x, examples.levels, examples.members)
        noise = neighbour_noise(refined.ridge, examples.weight[:, 1:])
        local = solve_local(self.settings.products, offsets, noise, examples.y[:, 1:])
        scale = local.energy + (0.05 * local.energy.mean() + 1e-12)
        variance = (local.variance.clamp_min(0) + refined.ridge / examples.weight[:, 0]) * scale
        return _profiled_student_t((examples.y[:, 0] - local.mean).square(), variance)


def _profiled_student_t(squared_error: Tensor, variance: Tensor) -> Tensor:
    """The mean negative log density, at the best common factor on the variances, which a few EM steps find."""
    nu, squared = _DEGREES_OF_FREEDOM, squared_error / variance
    fixed = squared.detach() + 1e-12
    weighted, base, factor = (nu + 1) * fixed, torch.full_like(fixed, nu), fixed.mean()
    for _ in range(8):
        factor = (weighted / base.addcdiv(fixed, factor)).mean()
    return (factor.log() + variance.log().add((squared / (nu * factor)).log1p(), alpha=nu + 1).mean()) / 2
