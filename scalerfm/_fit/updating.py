"""Taking in rows with outcomes: they are scored as the model stands, and only then added.

A sample of them shows whether the target has jumped, which the mean then follows. `observe` goes on
to adapt the calibration to all of them. `update` leaves it alone while it holds. If it fails on the
sample, the model may yet learn what is new from the rows themselves. So they are scored again, each
by a model that has the others, and only what still fails widens the calibration.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self, TypeVar

import numpy as np

from scalerfm._conformal import RECENT_ROWS, WATCHED_COVERAGE, Recent, Shortfall
from scalerfm._encoding import check_labelled
from scalerfm._fit.adding import Adding, Arrivals, are_among, having
from scalerfm._fit.footprint import row_bytes
from scalerfm._fit.observing import adapted, judge
from scalerfm._heads import GPHead
from scalerfm._models import Model, Overlap, Query
from scalerfm._runtime import LIBRARY_BYTES, Context
from scalerfm._setup import FitOptions
from scalerfm._tables import Batch, Roles, read_batches
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Shards, uniform

G = TypeVar("G", bound=GPHead)

# Both are arbitrary.
_FOLDS = 5
_RESCORED_ROWS = 1_000  # once the folds so far hold as many, the others are not needed


def update_model(
    model: Model[G],
    query: Query,
    roles: Roles,
    options: FitOptions,
    context: Context,
    observes: bool,
) -> Model[G]:
    """The encoding, the metric and the hyperparameters stay."""
    if observes and any(head.calibration is None for head in model.heads):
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
    heads = [replace(head, schema=replace(head.schema, n_rows=n_rows)) for head in updated.heads]
    return updated.with_heads(heads)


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
        model: Model[G],
        query: Query,
        roles: Roles,
        options: FitOptions,
        context: Context,
        observes: bool,
    ) -> tuple[Model[G], Self]:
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
            model = model.with_heads(
                [
                    head.admitting(having(batches, place), having(targets, place), seed)
                    for place, head in enumerate(model.heads)
                ]
            )
        grouped = roles.groups is not None

        def continued(batch: Batch) -> Batch:
            position = schema.n_rows + batch.position
            group = batch.group if grouped else position
            weight = batch.weight / schema.mean_weight
            return replace(batch, position=position, group=group, weight=weight)

        batches = batches.map(model.target.blanked).map(Batch.usable).map(continued)
        adding = Adding(options.posterior, context, Arrivals.of(model, batches), grouped)
        return model, cls(batches, int(usable), schema.n_rows, bool(options.split.order_by), adding)

    def observed(self, model: Model[G], query: Query) -> Model[G]:
        heads = []
        for place, before in enumerate(model.heads):
            after, _, jump = self._scored(before, place, is_stream=True)
            is_stranger = partial(_are_strangers, before, self.adding.arrivals)
            work = partial(
                judge, before, after if jump else before, is_stranger, self.adding.products(before)
            )
            judgements = query.watch("Observing", having(self.batches, place).map(work))
            heads.append(adapted(after, judgements))
        narrower = "intervals will become too narrow" if heads[0].two_sided else "sets will shrink"
        self.batches.reduce(partial(Overlap.of, model.sketch, model.schema.encoder)).warn(
            model.sketch, f"the {narrower}"
        )
        # Joint scores do not adapt, so joint intervals then rest on each output's own.
        return self.adding(replace(model.with_heads(heads), joint=None), self.batches)

    def added(self, model: Model[G]) -> Model[G]:
        if any(head.calibration is None for head in model.heads):
            return self.adding(model, self.batches)
        scored = [self._scored(head, place, self.in_time) for place, head in enumerate(model.heads)]
        heads = [head for head, _, _ in scored]
        for head, _, jump in scored:
            _warn_of_jump(head, jump)
        # In time, the rows of one call would flatter each other as later rows will not.
        if not self.in_time and any(_shortfall(head, recent) for head, recent, _ in scored):
            heads = self._rescored(model.with_heads(heads))

        model = model.with_heads(list(map(_widened, heads)))
        if any(head.unwidened for head in model.heads):
            model = replace(model, joint=None)  # which is not widened
        return self.adding(model, self.batches)

    def _scored(self, head: G, place: int, is_stream: bool) -> tuple[G, Recent | None, float]:
        """The head with a sample of these rows among its recent ones, and its offset after them.

        It keeps only rows of which its calibration speaks. Next come its recent rows with the whole
        sample, and how far the offset has jumped.
        """
        sample = having(self.batches.map(partial(_sampled, share=RECENT_ROWS / self.n_rows)), place)
        whole, ordinary = self._recent(head, sample)
        earlier = head.recent
        jump = 0.0
        if ordinary is not None:
            familiar = partial(_without_strangers, head, self.adding.arrivals)
            head, jump = head.followed(
                _joined([earlier, ordinary]) or ordinary,
                is_stream,
                having(self.batches, place).map(familiar),
                self.adding.products(head),
            )
        if jump:  # the scores so far were from the old mean
            earlier = None
            whole, ordinary = self._recent(head, sample)
        return replace(head, recent=_joined([earlier, ordinary])), _joined([earlier, whole]), jump

    def _rescored(self, model: Model[G]) -> list[G]:
        """Each head, whose recent rows of this call are now scored by models with the other folds."""
        n_folds = min(math.ceil(_RESCORED_ROWS * _FOLDS / self.n_rows), _FOLDS)
        share = RECENT_ROWS * _FOLDS / (n_folds * self.n_rows)
        recents = [head.recent for head in model.heads]
        parts = [[recent and recent.at(recent.call < self.start)] for recent in recents]
        for fold in range(n_folds):
            trial = self.adding(model, self.batches.map(partial(_of_fold, fold=fold, inside=False)))
            held_out = self.batches.map(partial(_of_fold, fold=fold, inside=True))
            sample = held_out.map(partial(_sampled, share=share))
            for place, head in enumerate(trial.heads):
                parts[place].append(self._recent(head, having(sample, place))[1])
        pairs = zip(model.heads, parts, strict=True)
        return [replace(head, recent=_joined(own)) for head, own in pairs]

    def _recent(self, head: GPHead, batches: Shards[Batch]) -> tuple[Recent | None, Recent | None]:
        """How a head fares on all these rows, and on those that are neither far out nor strangers."""
        start, arrivals = self.start, self.adding.arrivals
        products = self.adding.products(head)

        def work(batch: Batch) -> tuple[Recent | None, Recent | None]:
            if not len(batch):
                return None, None
            recent, far_out = _pooled_if_ungrouped(head, batch).recent_of(batch, start, products)
            return recent, recent.at(~far_out & ~_are_strangers(head, arrivals, batch))

        whole, ordinary = zip(*batches.map(work), strict=True)
        return _joined(list(whole)), _joined(list(ordinary))


def _pooled_if_ungrouped(head: GPHead, batch: Batch) -> GPHead:
    """Rows that are only added need not have the column by which the head is calibrated."""
    calibration = head.calibration
    if calibration is None or calibration.by in (None, *batch.columns.column_names):
        return head
    return replace(head, calibration=replace(calibration, by=None))


def _are_strangers(head: GPHead, arrivals: list[Arrivals], batch: Batch) -> Array:
    """Which rows have a level that is about to get a place of its own."""
    placed = {each.column.name: each.keys for each in head.new_levels}
    coming = [
        each._replace(keys=np.setdiff1d(each.keys, placed.get(each.column.name, each.keys[:0])))
        for each in arrivals
    ]
    return are_among(coming, batch)


def _without_strangers(head: GPHead, arrivals: list[Arrivals], batch: Batch) -> Batch:
    return batch.where(~_are_strangers(head, arrivals, batch))


def _sampled(batch: Batch, share: float) -> Batch:
    return batch.where(uniform(batch.position, 2) < share)


def _of_fold(batch: Batch, fold: int, inside: bool) -> Batch:
    return batch.where((uniform(batch.group, 3) * _FOLDS // 1 == fold) == inside)


def _joined(parts: list[Recent | None]) -> Recent | None:
    present = list(filter(None, parts))
    return reduce(Recent.then, present) if present else None


def _shortfall(head: GPHead, recent: Recent | None) -> Shortfall | None:
    if head.calibration is None or recent is None:
        return None
    return Shortfall.of(head.calibration, recent, head.two_sided)


def _unwidened(head: G) -> G:
    if head.calibration is None or not head.unwidened:
        return head
    pooled, *groups = head.unwidened
    calibration = replace(head.calibration, pooled=pooled, groups=tuple(groups))
    return replace(head, calibration=calibration, unwidened=())


def _widened(head: G) -> G:
    """Afresh after each call, so that a widening rests on all the recent rows, and ends when they allow."""
    plain = _unwidened(head)
    shortfall = _shortfall(plain, plain.recent)
    if plain.calibration is None or shortfall is None:
        return plain
    if (present := _shortfall(head, head.recent)) is not None:
        kind = "intervals" if present.two_sided else "sets"
        warn(
            f"The calibration no longer holds for {_target_label(head)}: {WATCHED_COVERAGE:.0%} {kind} "
            f"covered {present.coverage:.0%} of the latest added rows. They have been widened to cover "
            "those too. Call calibrate() on fresh rows or, if the data has changed for good, fit again."
        )
    unwidened = plain.calibration.pooled, *plain.calibration.groups
    return replace(plain, calibration=shortfall.widened(plain.calibration), unwidened=unwidened)


def _warn_of_jump(head: GPHead, jump: float) -> None:
    if not jump:
        return
    target = head.schema.target
    size = target.spread * jump
    how = f"by {size:+.3g}" if target.transform is None else f"by a factor of {math.exp(size):.3g}"
    warn(
        f"The added rows show that {_target_label(head)} has jumped {how}, so every prediction has "
        "moved with it. If they are another population, fit again with a column that tells them apart."
    )


def _target_label(head: GPHead) -> str:
    name = head.schema.target_name
    return "the target" if name is None else f"the target {name!r}"
