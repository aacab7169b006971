"""Adding rows to a fitted model."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from scalerfm._encoding import check_labelled, with_identities
from scalerfm._fit.footprint import row_bytes
from scalerfm._fit.options import FitOptions
from scalerfm._predict import Model, Query
from scalerfm._runtime import LIBRARY_BYTES, Context
from scalerfm._tables import Batch, Roles, read_batches
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, placed


def update_model(model: Model, query: Query, roles: Roles, options: FitOptions, context: Context) -> Model:
    """Only the posterior's rows change. The encoding, metric, hyperparameters and calibration stay."""
    assert options.posterior is not None
    schema = model.schema
    workspace = query.workspace
    n_rows = schema.n_rows + query.source.n_rows
    held = 3 * n_rows * row_bytes(len(schema.feature_matrix))  # while the index is rebuilt
    crowded = LIBRARY_BYTES + held > workspace.budget
    on_disk = workspace.runner.remote or model.index_file is not None or crowded
    context = context.running_on(workspace.sized(on_disk, working_bytes=0))

    def encode(batch: Batch) -> tuple[Rows, int]:
        unlabelled = int(np.isnan(batch.y).sum())
        batch = schema.target.check(batch).usable()
        added = replace(
            batch,
            y=schema.target.standardise(batch.y),
            weight=batch.weight / schema.mean_weight,
            position=schema.n_rows + batch.position,
        )
        return with_identities(schema.encoder.encode(added), grouped=False), unlabelled

    blocks = read_batches(query.source, schema.encoder.inputs, roles, context.runner).map(encode).cache()
    shards = blocks.map(itemgetter(0))
    check_labelled(shards.reduce(len), blocks.reduce(itemgetter(1)))

    shards = placed(shards, context.products.used_names)
    posterior = model.posterior.extend(shards, options.posterior, context)
    updated = replace(model, schema=replace(schema, n_rows=n_rows), posterior=moved(posterior, HOST))
    workspace.kept = updated.index_file
    return updated
