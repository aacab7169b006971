"""The training rows behind each prediction, as a table."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from scalerfm._encoding import class_of, source_rows
from scalerfm._model import ClassModel, Model, NewLevels
from scalerfm._posteriors import QUERY_ROWS, nearest_rows, over_queries
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows

_SCHEMA = pa.schema(
    {
        "query": pa.int64(),
        "row": pa.int64(),
        "weight": pa.float64(),
        "distance": pa.float64(),
        "target": pa.float64(),
    }
)


def comparables_table(
    model: Model | ClassModel, batch: Batch, k: int, products: Products
) -> pa.Table:
    """Up to k rows for each of the batch, nearest first."""
    schema = _SCHEMA
    if isinstance(model, ClassModel):
        schema = schema.set(4, pa.field("target", pa.array(model.classes.values).type))
    if not len(batch):
        return schema.empty_table()
    tables: list[pa.Table] = []
    for levels in model.new_levels:
        placed, keys = levels.find(batch)
        tables += _within_levels(model, levels, batch.where(placed), keys, k, schema)
        batch = batch.where(~placed)
    if len(batch):
        tables += _in_the_posterior(model, batch, k, products, schema)
    table = pa.concat_tables(tables)
    return table.sort_by("query") if model.new_levels else table


def _within_levels(
    model: Model | ClassModel,
    levels: NewLevels,
    batch: Batch,
    keys: Array,
    k: int,
    schema: pa.Schema,
) -> Iterator[pa.Table]:
    """A row of a level that came after the fit rests on the other rows of that level."""
    if levels.gp is None:
        return
    z = levels.coordinates(model.encoder.encode(batch))
    for start in range(0, len(batch), QUERY_ROWS):
        part = slice(start, start + QUERY_ROWS)
        places, weights, distances = (
            each[:, :k] for each in levels.gp.nearest(keys[part], z[part])
        )
        found = np.isfinite(distances)
        near = levels.gp.rows.at(places[found])
        if isinstance(model, ClassModel):
            targets = model.classes.values[near.y.argmax(1)]
        else:
            targets = model.target.restore(near.y[:, 0])
        query = batch.position[part].repeat(found.sum(1))
        yield pa.table(
            [query, near.position, weights[found], distances[found], targets], schema=schema
        )


def _in_the_posterior(
    model: Model | ClassModel, batch: Batch, k: int, products: Products, schema: pa.Schema
) -> list[pa.Table]:
    rows = moved(model.schema.encoder.encode(batch), products.device)

    def table(part: slice) -> pa.Table:
        near, weights, distances = nearest_rows(model.posterior, products, rows[part], k)
        near = moved(near, HOST)
        columns = [
            batch.position[part].repeat(near.y.shape[1]),
            source_rows(near.position.numpy()),
            weights.cpu().numpy(),
            distances.cpu().numpy(),
            _targets(model, near),
        ]
        found = near.weight.numpy().ravel() > 0
        return pa.table([column.ravel()[found] for column in columns], schema=schema)

    return list(over_queries(model.posterior, products, len(rows), table))


def _targets(model: Model | ClassModel, near: Rows) -> Array:
    if isinstance(model, ClassModel):
        return np.asarray(model.classes.values[class_of(near.y).numpy()])
    offset = 0.0 if model.offset is None else model.offset.at(near.position.numpy())
    return model.schema.target.restore(near.y.numpy() + _trend(model, near) + offset)


def _trend(model: Model, near: Rows) -> Array | float:
    """What the rows' y have lost. The local GP's index does not keep it, but it is a line in time."""
    sample = model.schema.sample
    if model.schema.encoder.trend is None or sample is None:
        return 0.0
    if model.posterior_name != "vecchia":
        return near.baseline.numpy()
    line = np.polynomial.Polynomial.fit(sample.time.numpy(), sample.baseline.numpy(), 1)
    return np.asarray(line(near.time.numpy()))
