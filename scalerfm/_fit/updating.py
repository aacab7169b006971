"""Adding rows to a fitted model."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar, cast

import numpy as np

from scalerfm._encoding import (
    ClassTarget,
    Sketch,
    admit_real_rows,
    check_labelled,
    row_keys,
    with_identities,
)
from scalerfm._fit.footprint import row_bytes
from scalerfm._fit.options import FitOptions
from scalerfm._posteriors import Posterior, PosteriorOptions
from scalerfm._predict import ClassModel, Model, Query, SeveralOutputs, Sketched
from scalerfm._runtime import LIBRARY_BYTES, Context
from scalerfm._tables import Batch, Roles, read_batches
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, Shards, placed

M = TypeVar("M", bound=Sketched)


def update_model(model: M, query: Query, roles: Roles, options: FitOptions, context: Context) -> M:
    """Only the posterior's rows change. The encoding, metric, hyperparameters and calibration stay."""
    assert options.posterior is not None
    schema = model.schema
    workspace = query.workspace
    n_rows = schema.n_rows + query.source.n_rows
    held = 3 * n_rows * row_bytes(len(schema.feature_matrix))  # while the index is rebuilt
    crowded = LIBRARY_BYTES + held > workspace.budget
    on_disk = workspace.runner.remote or bool(model.index_files) or crowded
    context = context.running_on(workspace.sized(on_disk, working_bytes=0))

    batches = read_batches(query.source, schema.encoder.inputs, roles, context.runner)
    targets = read_batches(query.source, [], roles, context.runner).map(model.target.check)
    usable, unlabelled = targets.reduce(
        lambda batch: np.array([len(batch.usable()), batch.unlabelled.sum()])
    )
    check_labelled(usable, unlabelled)
    batches = batches.map(Batch.usable)
    updated: Sketched = model
    if options.encoding.tame_outliers:
        updated = _admitting(model, batches, targets.map(Batch.usable), context.seed("scales"))
        batches = batches.map(updated.target.plausible)
    target = updated.target
    encoder = model.encoder

    def encode(batch: Batch) -> tuple[Rows, Sketch]:
        added = replace(
            batch,
            y=target.standardise(batch.y),
            weight=batch.weight / schema.mean_weight,
            position=schema.n_rows + batch.position,
        )
        rows = with_identities(encoder.encode(added), False, isinstance(target, ClassTarget))
        return rows, Sketch.of(row_keys(encoder, batch))

    blocks = batches.map(encode).cache()
    shards = blocks.map(itemgetter(0))
    if not shards.reduce(len):
        return model
    updated = _extended(
        updated, placed(shards, context.products.used_names), options.posterior, context
    )
    updated = replace(
        _with_schemas(updated, n_rows=n_rows),
        sketch=None if model.sketch is None else model.sketch + blocks.reduce(itemgetter(1)),
    )
    workspace.kept = updated.index_files
    return cast(M, updated)


def _admitting(
    model: Sketched, batches: Shards[Batch], targets: Shards[Batch], seed: int
) -> Sketched:
    """With the fences moved past any real rows among these."""
    if isinstance(model, Model):
        return _with_schemas(
            model, target=admit_real_rows(model.target, model.encoder, batches, targets, seed)
        )
    if isinstance(model, ClassModel):
        return model
    parts = []
    for place, part in enumerate(model.parts):
        having = partial(Batch.having, place=place)
        parts.append(cast(Model, _admitting(part, batches.map(having), targets.map(having), seed)))
    return replace(model, parts=tuple(parts))


def _extended(
    model: Sketched, shards: Shards[Rows], options: PosteriorOptions, context: Context
) -> Sketched:
    def extend(posterior: Posterior, own: Shards[Rows], own_context: Context) -> Posterior:
        return moved(posterior.extend(own, options, own_context), HOST)

    if isinstance(model, Model):
        return replace(model, posterior=extend(model.posterior, shards, context))
    if isinstance(model, ClassModel):
        return replace(
            model, posterior=model.posterior.extend(shards, model.schema.n_rows, context)
        )
    return model.conditioned(extend, shards, context)


def _with_schemas(model: M, **changes: Any) -> M:
    if isinstance(model, SeveralOutputs):
        model = replace(model, parts=tuple(_with_schemas(part, **changes) for part in model.parts))
    return replace(model, schema=replace(model.schema, **changes))
