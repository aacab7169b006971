"""The method for several outputs: the stages that they share, and then each one's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np

from scalerfm._calibration import Calibration, Scored
from scalerfm._encoding import Encoder, SeveralTargets, Split, Training, prepare
from scalerfm._fit.cross import Stretches, fit_stretches, jackknifed, stretched, with_models
from scalerfm._fit.held_out import HeldOut
from scalerfm._fit.hiding import fit_unseen_values
from scalerfm._fit.pipeline import fit_in_metric, fit_points_in_metric, global_noise_of
from scalerfm._fit.setup import Setup
from scalerfm._fit.sharing import Sharing
from scalerfm._fit.splits import fit_and_hold_out, small_fits
from scalerfm._fit.spread import fit_spread, left_out_rows
from scalerfm._metric import Metric
from scalerfm._model import (
    Model,
    PointModel,
    Schema,
    SeveralOutputs,
    SeveralPoints,
    with_joint_scores,
)
from scalerfm._posteriors import (
    Posterior,
    SharedGP,
    VecchiaPosterior,
    fit_shared_gp,
    over_shared_queries,
)
from scalerfm._runtime import Context, Workspace
from scalerfm._tables import Batch
from scalerfm._trees import TreeTraining
from scalerfm_solvers._shards import Rows, Shards

_SHORT_ROWS = 50_000  # arbitrary: up to here, outputs are fitted side by side

T = TypeVar("T")


def fit_several(setup: Setup, context: Context, workspace: Workspace) -> SeveralOutputs:
    model, held_out = fit_and_hold_out(_fit_split, setup, context)

    places = list(range(len(model.names)))
    scored = held_out
    if setup.plan.folds:
        scored = [_jackknifed(each, setup) for each in held_out]
        by_output = [
            fit_stretches(model.parts[place], [_having(each, place) for each in scored])
            for place in places
        ]
        own, *of_folds = zip(*by_output, strict=True)
        model = _stretched(model, own)
        held_out, scored = (with_models(each, _stretched, of_folds) for each in (held_out, scored))

    def unseen_values(place: int) -> object:
        trials = [_having(each, place) for each in held_out]
        return fit_unseen_values(model.outputs[place], trials, setup.having(place))

    hide = partial(_each_output, "Hiding columns", unseen_values, places, setup, context)
    unseen = context.resume("unseen values", hide)
    model = replace(
        model.changed([{"unseen": each} for each in unseen]), sketch=setup.survey.sketch
    )
    if setup.plan.calibrates:
        calibrations = context.resume("calibration", partial(_calibrations, scored, workspace))
        model = model.calibrated(calibrations)
    if setup.has_latest_rows:
        model = _refitted(model, setup.every_row(model.encoder, context), setup, context)
    return model


def fit_several_points(setup: Setup, context: Context) -> SeveralPoints:
    prepared = _Prepared.of(setup, setup.plan.split, context)

    def fit(place: int) -> PointModel:
        return fit_points_in_metric(*prepared.output(place, context.aside()), context.aside())

    outputs = _each_output(
        "Fitting each output", fit, list(range(len(prepared.names))), setup, context
    )
    return SeveralPoints(
        prepared.schema(outputs[0].schema, outputs), prepared.names, tuple(outputs)
    )


class _Prepared(NamedTuple):
    """The encoded rows, and the metric of the outputs that share one."""

    setup: Setup
    encoder: Encoder
    training: Training
    sharing: Sharing

    @classmethod
    def of(cls, setup: Setup, split: Split, context: Context) -> Self:
        encoder, training = prepare(setup.table, setup.encoding(split, context), context)
        return cls(setup, encoder, training, Sharing.of(training, setup.options.metric, context))

    @property
    def names(self) -> tuple[str, ...]:
        return cast(SeveralTargets, self.setup.target).names

    def output(self, place: int, context: Context) -> tuple[Setup, Encoder, Training, Metric]:
        training = self.training.having(place)
        if not training.shards.reduce(len):
            raise ValueError(
                f"Too few rows have a value for the output {self.names[place]!r}. Leave it out."
            )
        trend = self.encoder.trend and self.encoder.trend.output(place)
        metric = self.sharing.metric_of(place, training, self.setup.options.metric, context)
        return self.setup.having(place), replace(self.encoder, trend=trend), training, metric

    def schema(self, first: Schema, outputs: list[Model] | list[PointModel]) -> Schema:
        """With the outputs' mean metric and importances."""
        return replace(
            first,
            encoder=replace(self.encoder, trend=None),
            target_name=None,
            feature_matrix=np.mean([each.schema.feature_matrix for each in outputs], 0),
            importances=np.mean([each.schema.importances for each in outputs], 0),
            spellings=self.setup.table.spellings,
        )


def _fit_split(setup: Setup, split: Split, context: Context) -> SeveralOutputs:
    prepared = _Prepared.of(setup, split, context)
    sharing = prepared.sharing.places if setup.posterior.name == "vecchia" else ()
    models: dict[int, Model] = {}
    shared = None
    if sharing:
        shared, fitted = _fit_together(prepared, context)
        models = dict(zip(sharing, fitted, strict=True))

    def fit_alone(place: int) -> Model:
        aside = context.aside()
        return context.resume(
            f"output {place}", lambda: fit_in_metric(*prepared.output(place, aside), aside)
        )

    alone = [place for place in range(len(prepared.names)) if place not in sharing]
    models |= zip(
        alone, _each_output("Fitting each output", fit_alone, alone, setup, context), strict=True
    )
    parts = [models[place] for place in sorted(models)]
    return SeveralOutputs(
        prepared.schema(parts[0].schema, parts), prepared.names, tuple(parts), shared, sharing
    )


def _fit_together(prepared: _Prepared, context: Context) -> tuple[SharedGP, list[Model]]:
    """The models come back detached."""
    setup = prepared.setup
    places, metric = prepared.sharing
    assert metric is not None
    training = prepared.training.with_outputs(places)
    shared_stage = partial(fit_shared_gp, training, metric.embedding, setup.posterior, context)
    kernel, shared = context.resume("shared posterior", shared_stage)
    context = context.with_kernel(kernel)
    aside = context.aside()
    own = [prepared.output(place, aside) for place in places]
    numbers = list(range(len(places)))

    def tune(number: int) -> VecchiaPosterior:
        own_training = own[number][2]
        with TreeTraining.begin(own_training, setup.posterior.trees, aside) as trees:
            return shared.output(number).tuned(own_training, trees, aside, global_noise_of(setup))

    def fit_each() -> list[Model]:
        posteriors = _each_output("Tuning", tune, numbers, setup, context)
        rows = left_out_rows(training, setup, context)
        left_out = partial(shared.leave_one_out, posteriors)
        each = over_shared_queries(shared, rows, training.horizon, left_out, context)

        def finish(number: int) -> Model:
            own_setup, encoder, own_training, own_metric = own[number]
            known = (~rows.y[:, number].isnan()).nonzero()[:, 0]
            predicted = rows.having(number), each.moments[number][known]
            spread = fit_spread(own_training, posteriors[number], own_setup, aside, predicted)
            schema = own_setup.schema(encoder, own_metric, own_training, context)
            return Model(
                schema, kernel, "vecchia", shared.detached(posteriors[number]), **spread._asdict()
            )

        return _each_output("Learning the spread", finish, numbers, setup, context)

    return shared, context.resume("shared outputs", fit_each)


def _each_output(
    stage: str, fit: Callable[[int], T], places: list[int], setup: Setup, context: Context
) -> list[T]:
    return small_fits(stage, fit, places, context, side_by_side=setup.table.n_rows <= _SHORT_ROWS)


def _jackknifed(fold: HeldOut[SeveralOutputs], setup: Setup) -> HeldOut[SeveralOutputs]:
    """Outputs that share a local GP stay as they are."""
    model = fold.model
    parts = tuple(
        part if place in model.sharing else jackknifed(_having(fold, place), setup.posterior).model
        for place, part in enumerate(model.parts)
    )
    return replace(fold, model=replace(model, parts=parts))


def _stretched(model: SeveralOutputs, stretches: tuple[Stretches, ...]) -> SeveralOutputs:
    return replace(model, parts=tuple(map(stretched, model.parts, stretches)))


def _having(held_out: HeldOut[SeveralOutputs], place: int) -> HeldOut[Model]:
    model = held_out.model.outputs[place]
    batches = held_out.batches.map(partial(Batch.having, place=place))
    context = held_out.context.with_kernel(model.kernel)
    return HeldOut(
        held_out.table.having(place), held_out.split, model, batches, held_out.n_rows, context
    )


def _calibrations(
    held_out: list[HeldOut[SeveralOutputs]], workspace: Workspace
) -> list[Calibration | None]:
    scores = (block for each in held_out for block in each.scores(_scorer(each)))
    return Calibration.fit_each(scores, scratch_dir=workspace.own_folder)


def _scorer(held_out: HeldOut[SeveralOutputs]) -> Callable[[Batch], list[Scored]]:
    """With a stated horizon, each output is scored from its own past."""
    model = held_out.model
    if held_out.table.splitter.options.horizon is None:
        return partial(model.score, products=held_out.context.products)
    scorers = [_having(held_out, place).scorer() for place in range(len(model.names))]

    def score(batch: Batch) -> list[Scored]:
        return with_joint_scores(
            batch, [own(batch.having(place)) for place, own in enumerate(scorers)]
        )

    return score


def _refitted(
    model: SeveralOutputs, everything: Shards[Rows], setup: Setup, context: Context
) -> SeveralOutputs:
    def refit(posterior: Posterior, shards: Shards[Rows], own: Context) -> Posterior:
        return posterior.refit(shards, setup.posterior, own)

    refitted = model.conditioned(refit, everything, context)
    changes: list[dict[str, object]] = [{} for _ in model.names]
    for place in model.sharing:
        trees = cast(VecchiaPosterior, model.outputs[place].posterior).refitted_trees(
            everything.map(partial(Rows.having, place=place)), setup.posterior, context
        )
        changes[place] = {
            "posterior": replace(cast(VecchiaPosterior, model.parts[place].posterior), trees=trees)
        }
    return refitted.changed(changes)
