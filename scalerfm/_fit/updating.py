"""Taking in rows with outcomes: they are scored as the model stands, and only then added.

A sample of them shows whether the target has jumped, which the mean then follows. `observe` goes on
to adapt the calibration to all of them. `update` leaves it alone while it holds. If it fails on the
sample, the model may yet learn what is new from the rows themselves. So they are scored again, each
by a model that has the others, and only what still fails widens the calibration.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self, TypeVar, cast

import numpy as np

from scalerfm._calibration import RECENT_ROWS, WATCHED_COVERAGE, Recent, Shortfall
from scalerfm._encoding import admit_real_rows, check_labelled
from scalerfm._fit.adding import (
    Adding,
    Arrivals,
    Output,
    Single,
    are_among,
    outputs_of,
    with_outputs,
    with_schemas,
)
from scalerfm._fit.footprint import row_bytes
from scalerfm._fit.options import FitOptions
from scalerfm._model import (
    ClassModel,
    Model,
    Query,
    SeveralOutputs,
    Sketched,
    adapted,
    followed,
    judge,
    recent_of,
)
from scalerfm._runtime import LIBRARY_BYTES, Context
from scalerfm._tables import Batch, Roles, read_batches
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Shards, uniform

M = TypeVar("M", bound=Sketched)

# Both are arbitrary.
_FOLDS = 5
_RESCORED_ROWS = 1_000  # once the folds so far hold as many, the others are not needed


def update_model(
    model: M, query: Query, roles: Roles, options: FitOptions, context: Context, observes: bool
) -> M:
    """The encoding, the metric and the hyperparameters stay."""
    if observes and any(own.calibration is None for own, _ in outputs_of(model)):
        raise ValueError(
            "observe adapts a calibration, and this model has none. "
            "Call calibrate() first, or update() only to add the rows."
        )
    n_rows = model.schema.n_rows + query.source.n_rows
    held = 3 * n_rows * row_bytes(len(model.schema.feature_matrix))  # while the index is rebuilt
    crowded = LIBRARY_BYTES + held > query.workspace.budget
    on_disk = query.workspace.runner.remote or bool(model.index_files) or crowded
    context = context.running_on(query.workspace.sized(on_disk, working_bytes=0))

    model, call = _Call.read(model, query, roles, options, context, observes)
    updated = call.observed(model, query) if observes else call.added(model)
    updated = query.workspace.bring_home(updated)
    query.workspace.kept = updated.index_files
    return with_schemas(updated, n_rows=n_rows)


@dataclass(frozen=True)
class _Call:
    batches: Shards[Batch]  # the usable rows, with positions and weights that continue the fit's
    n_rows: int
    start: int  # the first position
    in_time: bool
    adding: Adding

    @classmethod
    def read(
        cls,
        model: M,
        query: Query,
        roles: Roles,
        options: FitOptions,
        context: Context,
        observes: bool,
    ) -> tuple[M, Self]:
        """With a model that knows these rows' placeholders, and has admitted their real extremes."""
        assert options.posterior is not None
        source, schema = query.source, model.schema
        columns = [name for name in model.columns if observes or name in source.names]
        source.require(columns, "the calibration by group")
        batches = read_batches(source, [*schema.encoder.inputs, *columns], roles, context.runner)
        targets = read_batches(source, [], roles, context.runner).map(model.target.check)
        usable, unlabelled = targets.reduce(
            lambda batch: np.array([len(batch.usable()), batch.unlabelled.sum()])
        )
        check_labelled(usable, unlabelled)
        batches = batches.map(Batch.usable)
        if batches.n_blocks == 1:
            batches = batches.cache()
        if options.encoding.tame_outliers:
            seed = context.seed("scales")
            admit = partial(_admitting, batches, targets.map(Batch.usable), seed)
            model = with_outputs(model, list(map(admit, outputs_of(model))))
        grouped = roles.groups is not None

        def continued(batch: Batch) -> Batch:
            position = schema.n_rows + batch.position
            group = batch.group if grouped else position
            weight = batch.weight / schema.mean_weight
            return replace(batch, position=position, group=group, weight=weight)

        batches = batches.map(model.target.blanked).map(Batch.usable).map(continued)
        adding = Adding(options.posterior, context, Arrivals.of(model, batches), grouped)
        return model, cls(batches, int(usable), schema.n_rows, bool(options.split.order_by), adding)

    def observed(self, model: M, query: Query) -> M:
        outputs = []
        for output in outputs_of(model):
            before = cast(Model, output.model)
            after, _, jump = self._scored(output, is_stream=True)
            work = partial(
                judge,
                before,
                cast(Model, after) if jump else before,
                partial(_are_strangers, before, self.adding.arrivals),
                output.products(self.adding.context),
            )
            judgements = query.watch("Observing", self.batches.map(output.own).map(work))
            outputs.append(adapted(cast(Model, after), judgements))
        return _without_joint_scores(self.adding(with_outputs(model, outputs), self.batches))

    def added(self, model: M) -> M:
        if any(own.calibration is None for own, _ in outputs_of(model)):
            return self.adding(model, self.batches)
        scored = [self._scored(output, self.in_time) for output in outputs_of(model)]
        outputs = [own for own, _, _ in scored]
        model = with_outputs(model, outputs)
        for own, _, jump in scored:
            _warn_of_jump(own, jump)
        # In time, the rows of one call would flatter each other as later rows will not.
        if not self.in_time and any(_shortfall(own, recent) for own, recent, _ in scored):
            outputs = self._rescored(model)

        outputs = list(map(_widened, outputs))
        model = with_outputs(model, outputs)
        if any(own.unwidened for own in outputs):
            model = _without_joint_scores(model)
        return self.adding(model, self.batches)

    def _scored(self, output: Output, is_stream: bool) -> tuple[Single, Recent | None, float]:
        """The model with a sample of these rows among its recent ones, and its offset after them.

        It keeps only rows of which its calibration speaks. Next come its recent rows with the whole
        sample, and how far the offset has jumped.
        """
        sample = self.batches.map(partial(_sampled, share=RECENT_ROWS / self.n_rows))
        model = output.model
        whole, ordinary = self._recent(output, sample)
        earlier = model.recent
        jump = 0.0
        if isinstance(model, Model) and ordinary is not None:
            model, jump = followed(model, _joined([earlier, ordinary]) or ordinary, is_stream)
        if jump:  # the scores so far were from the old mean
            earlier = None
            whole, ordinary = self._recent(output._replace(model=model), sample)
        return replace(model, recent=_joined([earlier, ordinary])), _joined([earlier, whole]), jump

    def _rescored(self, model: Sketched) -> list[Single]:
        """Each output, whose recent rows of this call are now scored by models with the other folds."""
        n_folds = min(math.ceil(_RESCORED_ROWS * _FOLDS / self.n_rows), _FOLDS)
        share = RECENT_ROWS * _FOLDS / (n_folds * self.n_rows)
        outputs = [own for own, _ in outputs_of(model)]
        parts = [[own.recent and own.recent.at(own.recent.call < self.start)] for own in outputs]
        for fold in range(n_folds):
            trial = self.adding(model, self.batches.map(partial(_of_fold, fold=fold, inside=False)))
            held_out = self.batches.map(partial(_of_fold, fold=fold, inside=True))
            for own, output in zip(parts, outputs_of(trial), strict=True):
                own.append(self._recent(output, held_out.map(partial(_sampled, share=share)))[1])
        return [
            replace(own, recent=_joined(each)) for own, each in zip(outputs, parts, strict=True)
        ]

    def _recent(
        self, output: Output, batches: Shards[Batch]
    ) -> tuple[Recent | None, Recent | None]:
        """How a model fares on all these rows, and on those that are neither far out nor strangers."""
        model, start, arrivals = output.model, self.start, self.adding.arrivals
        products = output.products(self.adding.context)

        def work(batch: Batch) -> tuple[Recent | None, Recent | None]:
            if not len(batch):
                return None, None
            recent, far_out = recent_of(model, batch, start, products)
            return recent, recent.at(~far_out & ~_are_strangers(model, arrivals, batch))

        whole, ordinary = zip(*batches.map(output.own).map(work), strict=True)
        return _joined(list(whole)), _joined(list(ordinary))


def _admitting(batches: Shards[Batch], targets: Shards[Batch], seed: int, output: Output) -> Single:
    model, own = output
    if isinstance(model, ClassModel):
        return model
    target = admit_real_rows(model.target, model.encoder, batches.map(own), targets.map(own), seed)
    return with_schemas(model, target=target)


def _are_strangers(model: Single, arrivals: list[Arrivals], batch: Batch) -> Array:
    """Which rows have a level that is about to get a place of its own."""
    placed = {each.column.name: each.keys for each in model.new_levels}
    coming = [
        each._replace(keys=np.setdiff1d(each.keys, placed.get(each.column.name, each.keys[:0])))
        for each in arrivals
    ]
    return are_among(coming, batch)


def _sampled(batch: Batch, share: float) -> Batch:
    return batch.where(uniform(batch.position, 2) < share)


def _of_fold(batch: Batch, fold: int, inside: bool) -> Batch:
    return batch.where((uniform(batch.group, 3) * _FOLDS // 1 == fold) == inside)


def _joined(parts: list[Recent | None]) -> Recent | None:
    present = list(filter(None, parts))
    return reduce(Recent.then, present) if present else None


def _shortfall(model: Single, recent: Recent | None) -> Shortfall | None:
    if model.calibration is None or recent is None:
        return None
    return Shortfall.of(model.calibration, recent, two_sided=isinstance(model, Model))


def _unwidened(model: Single) -> Single:
    if model.calibration is None or not model.unwidened:
        return model
    pooled, *groups = model.unwidened
    calibration = replace(model.calibration, pooled=pooled, groups=tuple(groups))
    return replace(model, calibration=calibration, unwidened=())


def _widened(model: Single) -> Single:
    """Afresh after each call, so that a widening rests on all the recent rows, and ends when they allow."""
    plain = _unwidened(model)
    shortfall = _shortfall(plain, plain.recent)
    if plain.calibration is None or shortfall is None:
        return plain
    if (present := _shortfall(model, model.recent)) is not None:
        kind = "intervals" if present.two_sided else "sets"
        warn(
            f"The calibration no longer holds for {_target_label(model)}: {WATCHED_COVERAGE:.0%} {kind} "
            f"covered {present.coverage:.0%} of the latest added rows. They have been widened to cover "
            "those too. Call calibrate() on fresh rows or, if the data has changed for good, fit again."
        )
    unwidened = plain.calibration.pooled, *plain.calibration.groups
    return replace(plain, calibration=shortfall.widened(plain.calibration), unwidened=unwidened)


def _warn_of_jump(model: Single, jump: float) -> None:
    if not jump:
        return
    target = model.schema.target
    size = target.spread * jump
    how = f"by {size:+.3g}" if target.transform is None else f"by a factor of {math.exp(size):.3g}"
    warn(
        f"The added rows show that {_target_label(model)} has jumped {how}, so every prediction has "
        "moved with it. If they are another population, fit again with a column that tells them apart."
    )


def _target_label(model: Single) -> str:
    name = model.schema.target_name
    return "the target" if name is None else f"the target {name!r}"


def _without_joint_scores(model: M) -> M:
    """Those do not adapt, so joint intervals then rest on each output's own."""
    return replace(model, joint=None) if isinstance(model, SeveralOutputs) else model
