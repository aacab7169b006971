"""Getting bytes that only the driver has to a worker, in a way that can be repeated.

Scattered data dies with its worker, and data inside a task stays in the scheduler's memory. So the
task only asks the driver, which sends the bytes in chunks, as often as the task runs.
"""

import threading
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from distributed import Client, get_worker
from scalerfm_dask._held import Anchor, Holding
from scalerfm_dask._workers import Workers
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Blob

# All arbitrary.
_INLINE_BYTES = 1 << 16  # that may as well be part of the task
_CHUNK_BYTES = 1 << 23
_POLL_SECONDS = 1.0  # between a waiting task's checks that it is still wanted
_SENDERS = ThreadPoolExecutor(4, "scalerfm-upload")

# On the driver.
_offered: "weakref.WeakValueDictionary[str, Blob]" = weakref.WeakValueDictionary()
_listening: "weakref.WeakSet[Client]" = weakref.WeakSet()
_subscribing = threading.Lock()


@dataclass
class _Delivery:
    content: Array
    failure: str | None = None
    done: threading.Event = field(default_factory=threading.Event)


_awaited: dict[str, _Delivery] = {}  # on a worker, by ticket


def upload(blob: Blob, workers: Workers, offset: int = 0) -> Anchor:
    """A task that holds the blob's bytes, from the offset on."""
    name = f"scalerfm_upload-{uuid.uuid4().hex}"
    task: Callable[[], Holding]
    if blob.distant:
        task = partial(_download, blob, offset)
    elif blob.size <= _INLINE_BYTES:
        task = partial(Holding, [blob.read(offset)])
    else:
        _offered[name] = blob
        task = partial(_receive, _topic(workers.client), name, offset, blob.size - offset)
    return Anchor(workers.submit(task, key=name), workers, lineage=blob)


def _download(blob: Blob, offset: int) -> Holding:
    return Holding([blob.read()[offset:]])  # whole, so that it is checked


def _topic(client: Client) -> str:
    topic = f"scalerfm-{client.id}"
    with _subscribing:
        if client not in _listening:
            send = partial(_send, weakref.ref(client))
            client.subscribe_topic(topic, lambda event: _SENDERS.submit(send, event))
            _listening.add(client)
    return topic


def _receive(topic: str, name: str, offset: int, size: int) -> Holding:
    worker = get_worker()
    ticket = uuid.uuid4().hex
    delivery = _awaited[ticket] = _Delivery(np.empty(size, np.uint8))
    try:
        worker.log_event(topic, [name, offset, worker.address, ticket])
        while not delivery.done.wait(_POLL_SECONDS):
            if getattr(worker.state.tasks.get(name), "state", None) not in ("executing", "resumed"):
                raise ConnectionError("The driver has gone, or no longer wants this task.")
    finally:
        del _awaited[ticket]
    if delivery.failure is not None:
        raise OSError(f"The driver could not send its data to a worker: {delivery.failure}")
    return Holding([delivery.content])


def _send(client_reference: Any, event: tuple[float, list[Any]]) -> None:
    _, (name, offset, address, ticket) = event
    deliver = partial(client_reference().run, _deliver, ticket, workers=[address])
    try:
        blob = _offered[name]
        for start in range(offset, blob.size, _CHUNK_BYTES):
            deliver(start - offset, blob.read(start, min(start + _CHUNK_BYTES, blob.size)))
    except Exception as error:  # which the task raises
        with suppress(OSError):  # the worker has gone, and the task will ask from another
            deliver(0, None, repr(error))


def _deliver(ticket: str, start: int, chunk: Array | None, failure: str | None = None) -> None:
    if (delivery := _awaited.get(ticket)) is None:
        return
    if chunk is not None:
        delivery.content[start : start + len(chunk)] = chunk
    delivery.failure = failure
    if chunk is None or start + len(chunk) == len(delivery.content):
        delivery.done.set()
