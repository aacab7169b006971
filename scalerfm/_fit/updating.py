"""Adding rows to a fitted model."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from scalerfm._encoding import Sketch, admit_real_rows, check_labelled, row_keys, with_identities
from scalerfm._fit.footprint import row_bytes
from scalerfm._fit.options import FitOptions
from scalerfm._predict import Model, Query
from scalerfm._runtime import LIBRARY_BYTES, Context
from scalerfm._tables import Batch, Roles, read_batches
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, placed


def update_model(
    model: Model, query: Query, roles: Roles, options: FitOptions, context: Context
) -> Model:
    """Only the posterior's rows change. The encoding, metric, hyperparameters and calibration stay."""
    assert options.posterior is not None
    schema = model.schema
    workspace = query.workspace
    n_rows = schema.n_rows + query.source.n_rows
    held = 3 * n_rows * row_bytes(len(schema.feature_matrix))  # while the index is rebuilt
    crowded = LIBRARY_BYTES + held > workspace.budget
    on_disk = workspace.runner.remote or model.index_file is not None or crowded
    context = context.running_on(workspace.sized(on_disk, working_bytes=0))

    batches = read_batches(query.source, schema.encoder.inputs, roles, context.runner)
    targets = read_batches(query.source, [], roles, context.runner).map(schema.target.check)
    usable, unlabelled = targets.reduce(
        lambda batch: np.array([len(batch.usable()), np.isnan(batch.y).sum()])
    )
    check_labelled(usable, unlabelled)
    batches = batches.map(Batch.usable)
    target = schema.target
    if options.encoding.tame_outliers:
        target = admit_real_rows(
            target, schema.encoder, batches, targets.map(Batch.usable), context.seed("scales")
        )
        batches = batches.map(target.plausible)

    def encode(batch: Batch) -> tuple[Rows, Sketch]:
        added = replace(
            batch,
            y=target.standardise(batch.y),
            weight=batch.weight / schema.mean_weight,
            position=schema.n_rows + batch.position,
        )
        rows = with_identities(schema.encoder.encode(added), grouped=False)
        return rows, Sketch.of(row_keys(schema.encoder, batch))

    blocks = batches.map(encode).cache()
    shards = blocks.map(itemgetter(0))
    if not shards.reduce(len):
        return model
    posterior = model.posterior.extend(
        placed(shards, context.products.used_names), options.posterior, context
    )
    updated = replace(
        model,
        schema=replace(schema, n_rows=n_rows, target=target),
        posterior=moved(posterior, HOST),
        sketch=None if model.sketch is None else model.sketch + blocks.reduce(itemgetter(1)),
    )
    workspace.kept = updated.index_file
    return updated
