"""The training rows behind each prediction, as a table."""

import numpy as np
import pyarrow as pa

from scalerfm._encoding import class_of
from scalerfm._posteriors import nearest_rows, over_queries
from scalerfm._predict.classes import ClassModel
from scalerfm._predict.model import Model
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
    rows = moved(model.schema.encoder.encode(batch), products.device)

    def table(part: slice) -> pa.Table:
        near, weights, distances = nearest_rows(model.posterior, products, rows[part], k)
        near = moved(near, HOST)
        columns = [
            batch.position[part].repeat(near.y.shape[1]),
            near.position.numpy(),
            weights.cpu().numpy(),
            distances.cpu().numpy(),
            _targets(model, near),
        ]
        found = near.weight.numpy().ravel() > 0
        return pa.table([column.ravel()[found] for column in columns], schema=schema)

    return pa.concat_tables(over_queries(model.posterior, products, len(rows), table))


def _targets(model: Model | ClassModel, near: Rows) -> Array:
    if isinstance(model, ClassModel):
        return np.asarray(model.classes.values[class_of(near.y).numpy()])
    return model.schema.target.restore(near.y.numpy() + _trend(model, near))


def _trend(model: Model, near: Rows) -> Array | float:
    """What the rows' y have lost. The local GP's index does not keep it, but it is a line in time."""
    sample = model.schema.sample
    if model.schema.encoder.trend is None or sample is None:
        return 0.0
    if model.posterior_name != "vecchia":
        return near.baseline.numpy()
    line = np.polynomial.Polynomial.fit(sample.time.numpy(), sample.baseline.numpy(), 1)
    return np.asarray(line(near.time.numpy()))
