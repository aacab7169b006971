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
from scalerfm._metric import X
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._likelihood import RIDGES, rms_distance
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import gather, sample, split

_PHASES, _STEPS, _BATCH = X("PH", 4), X("ST", 50), X("BA", 384)
_NEIGHBOURS = X("NB", 32)
_MOST_DIRECTIONS = X("MD", 32)
_KNOTS = X("KN", 15)
_JUDGES = 4_096  # tuning rows


@dataclass(frozen=True)
class Refined:
    embedding: Embedding  # with the lengthscale folded in
    ridge: float


@dataclass(frozen=True)
class _Examples:
    """Rows to predict, each with its neighbours' places in the pool and their merged y and weight."""

    rows: Rows
    places: Tensor
    y: Tensor
    weight: Tensor

    def __getitem__(self, part: slice) -> "_Examples":
        return _Examples(self.rows[part], self.places[part], self.y[part], self.weight[part])


class _Parameters:
    """Changes to an embedding and a ridge. All start at zero."""

    def __init__(self, start: Refined, pool: Rows, n_levels: tuple[int, ...], form: str) -> None:
        self.start, factor = start, start.embedding.factor.float()
        self.log_size, self.log_ridge = torch.zeros(()), torch.zeros(())
        self.rates = [(self.log_size, 0.1), (self.log_ridge, 0.15)]
        self.form = form
        if form == "fixed":
            return
        self.log_scales, self.knots = torch.zeros(len(factor), 1), _knots(pool.x[:16_384])
        self.log_slopes = torch.zeros(len(self.knots[0]), _KNOTS + 1)
        self.log_directions = torch.zeros(factor.shape[1])
        self.rates += [(self.log_scales, X("LRS", 0.06)), (self.log_slopes, X("LRW", 0.03))]
        if form == "full":
            self.unit = float((pool.x[:16_384] @ factor).var(0).sum().sqrt())
            self.correction = torch.zeros_like(factor)
            self.mixing = torch.zeros(len(factor), len(factor))
            self.offsets = [torch.zeros(count + 1, factor.shape[1]) for count in n_levels]
            self.rates += [(self.correction, X("LRC", 0.004)), (self.log_directions, X("LRD", 0.03)), (self.mixing, X("LRM", 0.0)), *((table, X("LRO", 0.003)) for table in self.offsets)]

    def refined(self) -> tuple[Embedding, Tensor]:
        embedding = self.start.embedding
        if self.form != "fixed":
            factor, offsets = embedding.factor.float(), []
            if self.form == "full":
                factor = factor + self.unit * self.correction + self.mixing @ factor
                factor = factor * self.log_directions.exp()
                offsets = [self.unit * table for table in self.offsets]
            embedding = Embedding(self.log_scales.exp() * factor, Warps(*self.knots, self.log_slopes.exp()), tuple(offsets))
        ridge = (self.start.ridge * self.log_ridge.double().exp()).clamp(*RIDGES)
        return embedding.scaled(self.log_size.exp()), ridge

    @torch.no_grad()
    def snapshot(self, pool: Rows) -> Refined:
        embedding, ridge = self.refined()
        embedding = replace(embedding, factor=embedding.factor.double(), offsets=tuple(t.double() for t in embedding.offsets))
        return Refined(embedding.principal(pool[:16_384]), float(ridge))


def refine(training: Training, embedding: Embedding, settings: Settings) -> Refined:
    """Fit lengthscale and ridge for a local GP, and with ``settings.refine`` the embedding too."""
    pool = sample(training.shards, settings.max_refine_rows or training.n_rows, settings.seed("pool"))
    judges = training.tuning[:_JUDGES]
    form = settings.form if settings.refine and training.can_tune else "fixed"
    generator = torch.Generator().manual_seed(settings.seed("batches") % 2**63)
    size = rms_distance(embedding(pool[:16_384]).x)
    start = Refined(embedding.scaled(X("S0", 1.0) / size).principal(pool[:16_384]), 0.02)
    phases = 0 if form == "fixed" else _PHASES
    steps = min(_STEPS, math.ceil(X("EP", 5.0) * len(pool) / _BATCH))

    def index(refined: Refined, rows: Rows) -> Neighbours:
        numbered = split(replace(rows, position=torch.arange(len(rows))), 8_192)
        return Neighbours.build(split(gather(numbered.map(lambda part: part.at(refined.embedding.coordinates(part.x, part.levels))))), settings.seed("cells"))

    def examples(rows: Rows, refined: Refined, neighbours: Neighbours) -> _Examples:
        k = min(_NEIGHBOURS, settings.n_neighbours)
        found = neighbours.search(refined.embedding(rows).x, k, rows.group, training.cutoffs(rows))
        near, at = neighbours.rows, found.clamp_min(0)
        return _Examples(rows, near.position[at], near.y[at], near.weight[at] * (found >= 0))

    def train(parameters: _Parameters, optimiser: Adam, refined: Refined, neighbours: Neighbours, steps: int) -> None:
        chosen = torch.randint(len(pool), (steps * _BATCH,), generator=generator)
        drawn = examples(pool[chosen], refined, neighbours)
        for first in range(0, len(chosen), _BATCH):
            optimiser.step(_loss(settings.products, *parameters.refined(), pool, drawn[first : first + _BATCH]))

    def judge(refined: Refined, held: _Examples) -> float:
        return float(_loss(settings.products, refined.embedding, torch.tensor(refined.ridge, dtype=torch.float64), pool, held))

    with settings.progress.stage("Refining", phases + 1) as advance, torch.enable_grad():
        neighbours, parameters = index(start, pool), _Parameters(start, pool, (), "fixed")
        train(parameters, Adam([(p, 0.3) for p, _ in parameters.rates], 20), start, neighbours, 20)
        best = parameters.snapshot(pool)
        advance(1)
        if not phases:
            return best
        held = examples(judges, start, neighbours)
        lowest, current = judge(best, held), start
        log = [lowest]
        wide = replace(best, embedding=best.embedding.principal(pool[:16_384], most=_MOST_DIRECTIONS))
        parameters = _Parameters(wide, pool, training.n_levels, form)
        optimiser = Adam(parameters.rates, phases * steps)
        for phase in range(phases):
            train(parameters, optimiser, current, neighbours, steps)
            del neighbours
            current = parameters.snapshot(pool)
            if phase < phases - 1:
                neighbours = index(current, pool)
                held = examples(judges, current, neighbours)
            if (loss := judge(current, held)) < lowest:
                best, lowest = current, loss
            log.append(loss)
            advance(1)
    if X("V", 0): print([round(l, 3) for l in log], best.ridge, best.embedding.factor.shape, float(best.embedding(pool[:999]).x.var(0).sum().sqrt()))
    return best


def _loss(products: Products, embedding: Embedding, ridge: Tensor, pool: Rows, examples: _Examples) -> Tensor:
    """The mean negative log likelihood of the rows given their neighbours, with the output scale profiled out."""
    rows, places = examples.rows, examples.places.flatten()
    near = embedding.coordinates(pool.x.index_select(0, places), pool.levels.index_select(0, places))
    offsets = near.view(*examples.places.shape, -1) - embedding.coordinates(rows.x, rows.levels)[:, None]
    local = products.local(offsets, ridge / examples.weight.clamp_min(1e-30), examples.y)
    variance = local.variance + ridge / rows.weight
    if X("EN", 1.0):
        energy = local.energy / examples.y.shape[1]
        variance = variance * (energy + X("FL", 0.05) * energy.mean() + 1e-12) ** X("EN", 1.0)
    squared = (rows.y - local.mean).square() / variance
    if X("NU", 6.0):
        nu = X("NU", 6.0)
        scale = squared.detach().mean()
        for _ in range(8):
            scale = ((nu + 1) * squared.detach() / (nu + squared.detach() / scale)).mean() + 1e-12
        return (variance.log().mean() + scale.log() + (nu + 1) * (squared / scale / nu).log1p().mean()) / 2
    return (variance.log().mean() + (squared.mean() + 1e-12).log()) / 2


def _knots(x: Tensor) -> tuple[Tensor, Tensor]:
    """The columns that take enough values to be worth bending, and their quantiles."""
    ordered = x.sort(0).values
    columns = ((ordered.diff(dim=0) > 0).sum(0) >= 2).nonzero()[:, 0]
    return columns, ordered[(torch.arange(1, _KNOTS + 1) * len(x)) // (_KNOTS + 1)][:, columns].T.contiguous()
