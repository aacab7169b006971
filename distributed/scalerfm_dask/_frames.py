"""Dask DataFrames: into scratch Parquet for a fit, and through a model lazily for a prediction."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scalerfm_dask._broadcast import Broadcast
from scalerfm_solvers._machine import own_threads, plain_torch
from scalerfm_solvers._shards import BLOCK_ROWS, Folder, naming_disk_errors

# Each model's file lasts as long as the model, since persist() drops the graph while its tasks
# still need the file.
_broadcasts: dict[int, Broadcast] = {}


def write_frame(frame: Any, folder: Folder, client: Any) -> list[str]:
    """Compute each partition once, into a file: a fit makes many passes, in a fixed order."""
    tasks = [
        dask.delayed(_write, pure=False)(partition, folder) for partition in frame.to_delayed()
    ]
    return list(dask.compute(*tasks, scheduler=client))


def with_values(frame: Any, values: Any, name: str) -> Any:
    """The frame, with a Dask Series or Array that has the same partitions as one more column."""
    is_frame = values.ndim == 2 and hasattr(values, "iloc")
    return frame.assign(**{name: values.iloc[:, 0] if is_frame else values})


def map_model(
    frame: Any,
    model: object,
    function: Callable[[Any, Any], Any],
    shape: Sequence[int],
    folder: Callable[[], Folder],
) -> Any:
    """A Dask array of ``function(model, partition)``, with one chunk for each partition."""
    if id(model) not in _broadcasts:
        _broadcasts[id(model)] = Broadcast.of(model, folder())
        weakref.finalize(model, _broadcasts.pop, id(model))
    empty = np.empty((0, *shape))
    return frame.map_partitions(_Apply(model, _broadcasts[id(model)], function, empty), meta=empty)


class _Apply:
    def __init__(
        self,
        model: object,
        broadcast: Broadcast,
        function: Callable[[Any, Any], Any],
        empty: Any,
    ) -> None:
        self._model = model  # which keeps an index on disk alive
        self._broadcast = broadcast
        self._function = function
        self._empty = empty
        self._token = uuid.uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, partition: Any) -> Any:
        if len(partition) == 0:
            return self._empty
        with own_threads(), plain_torch():
            return self._function(self._broadcast.open(), partition)


def _write(partition: Any, folder: Folder) -> str:
    path = folder.path / f"{uuid.uuid4().hex}.parquet"
    partition = partition.rename(columns=str)
    named_index = all(name is not None and name not in partition for name in partition.index.names)
    table = pa.Table.from_pandas(_with_bins_as_text(partition), preserve_index=named_index)
    with naming_disk_errors(folder.path):
        pq.write_table(table, path, row_group_size=BLOCK_ROWS, compression="none")
    return str(path)


def _with_bins_as_text(partition: Any) -> Any:
    """Parquet cannot hold a category of intervals, as `pd.cut` makes, or of periods."""
    for name, dtype in partition.dtypes.items():
        if dtype.name == "category" and dtype.categories.inferred_type in ("interval", "period"):
            partition = partition.assign(**{name: partition[name].cat.rename_categories(str)})
    return partition
