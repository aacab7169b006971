"""Dask DataFrames: into Parquet for a fit, and through a model lazily for a prediction."""

import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distributed import default_client, get_worker
from scalerfm_dask._broadcast import Broadcast
from scalerfm_dask._held import Anchor, Holding, as_task, held
from scalerfm_dask._runner import DaskRunner
from scalerfm_dask._workers import Workers
from scalerfm_solvers._machine import own_threads, plain_torch
from scalerfm_solvers._shards import BLOCK_ROWS, Blob, Folder, Runner, as_bytes, naming_disk_errors

# Each model's broadcast lasts as long as the model, since persist() drops the graph while its tasks
# still need it. The keys are the model's id and the client's.
_broadcasts: dict[tuple[int, str | None], Broadcast] = {}


def write_frame(frame: Any, folder: Folder, client: Any) -> list[str]:
    """Compute each partition once, into a file: a fit makes many passes, in a fixed order."""
    tasks = [
        dask.delayed(_write, pure=False)(partition, folder) for partition in frame.to_delayed()
    ]
    return list(dask.compute(*tasks, scheduler=client))


def hold_frame(frame: Any, workers: Workers) -> list[Blob]:
    """As `write_frame`, where no folder is shared: the workers hold the files' bytes."""
    tasks = [dask.delayed(_hold, pure=False)(partition) for partition in frame.to_delayed()]
    anchors = [Anchor(future, workers, lineage=frame) for future in workers.client.compute(tasks)]
    return [blob for blob, _ in held(anchors, lambda _: None)]


def with_values(frame: Any, values: Any, name: str) -> Any:
    """The frame, with a Dask Series or Array that has the same partitions as one more column."""
    is_frame = values.ndim == 2 and hasattr(values, "iloc")
    return frame.assign(**{name: values.iloc[:, 0] if is_frame else values})


def map_model(
    frame: Any,
    model: object,
    function: Callable[[Any, Any], Any],
    shape: Sequence[int],
    client: Any,
    runner_of: Callable[[Any], Runner],
) -> Any:
    """A Dask array of ``function(model, partition)``, with one chunk for each partition.

    The model is sent to the client's workers, or else to those of Dask's default client, if any.
    """
    client = _running(client) or _running(_default_client())
    key = id(model), getattr(client, "id", None)
    if key not in _broadcasts or _broadcasts[key].is_lost:
        runner = runner_of(client)
        if isinstance(runner, DaskRunner):
            _broadcasts[key] = runner.broadcast(model, math.inf)
        else:
            _broadcasts[key] = Broadcast.of(model, runner, math.inf)
        weakref.finalize(model, _broadcasts.pop, key, None)
    empty = np.empty((0, *shape))
    return frame.map_partitions(_Apply(model, _broadcasts[key], function, empty), meta=empty)


def _running(client: Any) -> Any:
    return client if getattr(client, "status", None) == "running" else None


def _default_client() -> Any:
    with suppress(ValueError):
        return default_client()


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

        def work() -> Any:
            model = self._broadcast.open() if self._model is None else self._model
            with own_threads(), plain_torch():
                return self._function(model, partition)

        return as_task(work) if _on_a_worker() else work()


def _on_a_worker() -> bool:
    with suppress(ValueError):
        return get_worker() is not None
    return False


def _write(partition: Any, folder: Folder) -> str:
    path = folder.path / f"{uuid.uuid4().hex}.parquet"
    with naming_disk_errors(folder.path):
        _as_parquet(partition, path)
    return str(path)


def _hold(partition: Any) -> Holding:
    _as_parquet(partition, stream := pa.BufferOutputStream())
    return Holding.checked(as_bytes(stream.getvalue()))


def _as_parquet(partition: Any, destination: Any) -> None:
    partition = partition.rename(columns=str)
    named_index = all(name is not None and name not in partition for name in partition.index.names)
    table = pa.Table.from_pandas(_with_bins_as_text(partition), preserve_index=named_index)
    pq.write_table(table, destination, row_group_size=BLOCK_ROWS, compression="none")


def _with_bins_as_text(partition: Any) -> Any:
    """Parquet cannot hold a category of intervals, as `pd.cut` makes, or of periods."""
    for name, dtype in partition.dtypes.items():
        if dtype.name == "category" and dtype.categories.inferred_type in ("interval", "period"):
            partition = partition.assign(**{name: partition[name].cat.rename_categories(str)})
    return partition
