"""Adding rows to a fitted model."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from scalerfm._encoding import check_labelled, with_identities
from scalerfm._predict import Model
from scalerfm._runtime import LIBRARY_BYTES, Settings, Workspace
from scalerfm._tables import Batch, Roles, Source, read_batches
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, placed


def update_model(model: Model, source: Source, roles: Roles, settings: Settings, workspace: Workspace) -> Model:
    """Only the posterior's rows change. The encoding, the metric, the hyperparameters and the calibration stay."""
    schema, n_rows = model.schema, model.schema.n_rows + source.n_rows
    held = 3 * n_rows * (4 * len(schema.feature_matrix) + 64)
    on_disk = workspace.runner.remote or model.index_file is not None or held > workspace.budget - LIBRARY_BYTES
    settings = replace(settings, kernel=model.kernel).running_on(workspace.sized(on_disk, 0))

    def encode(batch: Batch) -> tuple[Rows, int]:
        unlabelled = int(np.isnan(batch.y).sum())
        batch = schema.target.check(batch).usable()
        y, weight = schema.target.standardise(batch.y), batch.weight / schema.mean_weight
        added = replace(batch, y=y, weight=weight, position=schema.n_rows + batch.position)
        return with_identities(schema.encoder.encode(added), grouped=False), unlabelled

    blocks = read_batches(source, schema.encoder.inputs, roles, settings.runner).map(encode).cache()
    shards = blocks.map(itemgetter(0))
    check_labelled(shards.reduce(len), blocks.reduce(itemgetter(1)))
    posterior = model.posterior.extend(placed(shards, settings.products.used_names), settings)
    updated = replace(model, schema=replace(schema, n_rows=n_rows), posterior=moved(posterior, HOST))
    workspace.kept = updated.index_file
    return updated
