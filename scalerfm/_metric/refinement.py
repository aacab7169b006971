"""Refinement: gradient steps on the likelihood of each row given its neighbours (Vecchia, 1988).

The AGOP describes a smooth global fit. A local GP can use more: the directions along which *nearby*
rows agree. Training runs in phases, since the neighbours move as the metric does. Each phase
indexes the table afresh, and the tuning rows pick the phase to keep. A step costs k³ / 3 for each
row of its batch, whatever the table's length.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._metric.effort import EFFORTS, Effort
from scalerfm._metric.embedding import Embedding
from scalerfm._metric.entities import with_key
from scalerfm._metric.examples import Examples, local_kernel
from scalerfm._metric.options import RefinementOptions
from scalerfm._metric.parameters import Refined, ShapeParameters, SizeParameters
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Schedule, rms_distance
from scalerfm_solvers._machine import HOST, joined, moved, spare_bytes
from scalerfm_solvers._neighbours import build_search
from scalerfm_solvers._shards import Rows, sample, take, thinned

# Arbitrary.
_LEAST_BATCH = 384  # rows
_LONG_ROWS = 500_000  # from here on, one index fewer is built
_NEIGHBOURS = 32  # at an eighth of the cost of a prediction's 64
_FIRST_RIDGE = 0.02  # where training starts
_PROBE_ROWS = 16_384  # for the scales, the knots and the principal directions


def refine(
    training: Training,
    embedding: Embedding,
    options: RefinementOptions,
    context: Context,
    chooses_kernel: bool,
    on_kernel: Callable[[str], None] = lambda _: None,
) -> tuple[str, Refined]:
    """Fit a local GP's lengthscale and ridge and, unless the form is "fixed", its embedding too.

    The kernel that comes back is the context's, or one that was chosen in its place.
    ``on_kernel`` is told of it before each phase.
    """
    effort = EFFORTS[options.effort]
    phases = effort.phases if options.form != "fixed" and training.can_tune else 0
    with context.progress.stage("Refining", phases + 1) as advance:
        pool = _Pool(training, options, context)
        schedule = _phase_schedule(len(pool), effort)
        probe = sample(training.shards, _PROBE_ROWS, context.seed("probe"))
        sizing = Schedule(effort.sizing_steps, min(_LEAST_BATCH, schedule.batch))
        best = _fit_size(pool, embedding, probe, sizing)
        tuning_rows = training.tuning[: effort.tuning_rows]
        if chooses_kernel and options.settled_kernel != pool.products.kernel:
            # Two numbers cannot overfit, so training rows make up for a short table's few tuning rows.
            judges = Rows.concatenate([tuning_rows, probe])[: effort.tuning_rows]
            kernel, best = local_kernel(
                pool.products, best, pool.examples(judges), effort.kernel_rows, options
            )
            pool.products = replace(pool.products, kernel=kernel)
        advance(1)
        if not phases:
            return pool.products.kernel, best

        tuning_examples = pool.examples(tuning_rows)
        best_loss = _loss(pool.products, best, tuning_examples)
        full = options.form == "full"
        parameters = ShapeParameters(
            best, probe, training.n_levels, full, phases * schedule.steps, schedule.pace
        )
        # The late, small steps hardly move the neighbours, and a long table's index is dear.
        phases_that_reindex = phases - (2 if training.n_rows > _LONG_ROWS else 1)

        for phase in range(phases):
            on_kernel(pool.products.kernel)
            pool.train(parameters, schedule)
            current = parameters.snapshot()
            current = replace(current, embedding=current.embedding.principal(probe))
            if phase < phases_that_reindex:
                pool.index(current.embedding)
                tuning_examples = pool.examples(tuning_rows)
            loss = _loss(pool.products, current, tuning_examples)
            if loss < best_loss:
                best = current
                best_loss = loss
            advance(1)
    if options.finds_entities:
        keyed = with_key(best.embedding, tuning_examples, context.generator("key"))
        best = replace(best, embedding=keyed)
    return pool.products.kernel, best


def _fit_size(pool: "_Pool", embedding: Embedding, probe: Rows, schedule: Schedule) -> Refined:
    """The lengthscale and the ridge, starting from rows that lie about one lengthscale apart."""
    unit_size = embedding.scaled(1 / rms_distance(embedding(probe).x))
    unit_size = unit_size.principal(probe).on(pool.device)
    start = Refined(unit_size, ridge=unit_size.factor.new_full((), _FIRST_RIDGE))
    parameters = SizeParameters(start, schedule.steps)
    pool.index(unit_size)
    pool.train(parameters, schedule)
    return parameters.snapshot()


def _phase_schedule(n_rows: int, effort: Effort) -> Schedule:
    visits = min(effort.epochs * n_rows, effort.most_visits)
    steps = min(effort.most_steps, math.ceil(visits / _LEAST_BATCH))
    return Schedule.of(steps, visits, _LEAST_BATCH, n_rows)


class _Pool:
    """The rows that serve as neighbours, with their latest index. Only examples in use are gathered."""

    def __init__(self, training: Training, options: RefinementOptions, context: Context) -> None:
        self.training = training
        self.context = context
        self.products = context.products
        self.device = context.products.device
        self.n_neighbours = min(_NEIGHBOURS, options.n_neighbours)
        self.generator = context.generator("batches")
        self.shards = training.shards
        if options.max_rows is not None and training.n_rows > options.max_rows:
            thin = thinned if training.strata is None else training.strata.thinned
            self.shards = thin(self.shards, options.max_rows, context.seed("pool")).cache()
        queries = self.shards
        self.priors = None
        if (
            strata := training.strata
        ) is not None:  # a batch would have next to none of a rare class
            queries = strata.thinned(
                queries, max(training.n_rows // 2, _PROBE_ROWS), context.seed("queries")
            )
            self.priors = strata.priors.to(self.device)
        positions = list(queries.map(lambda rows: rows.position.clone()))
        self.positions = torch.cat(moved(positions, self.device))

    def __len__(self) -> int:
        return len(self.positions)

    def index(self, embedding: Embedding) -> None:
        self.embedding = embedding
        vars(self).pop("neighbours", None)  # before its successor needs the memory
        embedded = self.shards.map(embedding)
        self.neighbours = build_search(self.products, embedded, self.context.seed("cells"))

    def examples(self, rows: Rows) -> Examples:
        """A row's repeats are left out with it, or they would drive the fitted noise to zero."""
        before = self.training.cutoffs(rows)
        z = self.embedding(rows).x
        found = self.neighbours.query(self.products, z, self.n_neighbours, rows.group, before)
        positions = torch.where(found.weight > 0, found.position, self.positions[0])
        y = torch.cat([rows.y[:, None], found.y], 1)
        weight = torch.cat([rows.weight[:, None], found.weight], 1)
        del found

        near, places = take(self.shards, positions)
        own_places = torch.arange(len(rows), device=self.device)[:, None]
        members = torch.cat([own_places, len(rows) + places], 1)
        x = joined([rows.x, near.x])
        return Examples(x, joined([rows.levels, near.levels]), members, y, weight, self.priors)

    def train(self, parameters: SizeParameters, schedule: Schedule) -> None:
        """As many batches are gathered at a time as there is room for. The steps are the same."""
        draws = torch.randint(len(self), (schedule.steps, schedule.batch), generator=self.generator)
        distinct, batches = take(self.shards, self.positions[draws.to(self.device)])
        room = self.context.runner.spare_bytes if self.device == HOST else spare_bytes(self.device)
        batch_bytes = 4 * schedule.batch * _NEIGHBOURS * distinct.nbytes / len(distinct)
        for some in batches.split(max(1, int(room / batch_bytes))):
            wanted, places = some.unique(return_inverse=True)
            examples = self.examples(distinct[wanted])
            with torch.enable_grad():
                for batch in places:
                    loss = _loss(self.products, parameters(), examples.at(batch))
                    parameters.optimiser.step(loss)


def _loss(products: Products, refined: Refined, examples: Examples) -> Tensor:
    """The mean negative log likelihood of the rows given their neighbours."""
    offsets = examples.offsets(refined.embedding)
    return examples.errors(products, offsets, refined.ridge).losses().mean()
