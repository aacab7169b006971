"""The training rows behind each prediction, as a table."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from scalerfm._encoding import source_rows
from scalerfm._heads import GPHead, NewLevels
from scalerfm._posteriors import QUERY_ROWS, nearest_rows, over_queries
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved

_SCHEMA = pa.schema(
    {
        "query": pa.int64(),
        "row": pa.int64(),
        "weight": pa.float64(),
        "distance": pa.float64(),
    }
)


def comparables_table(head: GPHead, batch: Batch, k: int, products: Products) -> pa.Table:
    """Up to k rows for each of the batch, nearest first."""
    schema = _SCHEMA.append(pa.field("target", head.target.arrow_type))
    if not len(batch):
        return schema.empty_table()
    tables: list[pa.Table] = []
    for levels in head.new_levels:
        placed, keys = levels.find(batch)
        tables += _within_levels(head, levels, batch.where(placed), keys, k, schema)
        batch = batch.where(~placed)
    if len(batch):
        tables += _in_the_posterior(head, batch, k, products, schema)
    table = pa.concat_tables(tables)
    return table.sort_by("query") if head.new_levels else table


def _within_levels(
    head: GPHead,
    levels: NewLevels,
    batch: Batch,
    keys: Array,
    k: int,
    schema: pa.Schema,
) -> Iterator[pa.Table]:
    """A row of a level that came after the fit rests on the other rows of that level."""
    if levels.gp is None:
        return
    z = levels.coordinates(head.encoder.encode(batch))
    for start in range(0, len(batch), QUERY_ROWS):
        part = slice(start, start + QUERY_ROWS)
        places, weights, distances = (
            each[:, :k] for each in levels.gp.nearest(keys[part], z[part])
        )
        found = np.isfinite(distances)
        near = levels.gp.rows.at(places[found])
        targets = head.level_targets(near)
        query = batch.position[part].repeat(found.sum(1))
        yield pa.table(
            [query, near.position, weights[found], distances[found], targets], schema=schema
        )


def _in_the_posterior(
    head: GPHead, batch: Batch, k: int, products: Products, schema: pa.Schema
) -> list[pa.Table]:
    rows = moved(head.schema.encoder.encode(batch), products.device)

    def table(part: slice) -> pa.Table:
        near, weights, distances = nearest_rows(head.posterior, products, rows[part], k)
        near = moved(near, HOST)
        columns = [
            batch.position[part].repeat(near.y.shape[1]),
            source_rows(near.position.numpy()),
            weights.cpu().numpy(),
            distances.cpu().numpy(),
            head.held_targets(near),
        ]
        found = near.weight.numpy().ravel() > 0
        return pa.table([column.ravel()[found] for column in columns], schema=schema)

    return list(over_queries(head.posterior, products, len(rows), table))
