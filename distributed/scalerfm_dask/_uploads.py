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
from scalerfm_dask._held import Anchor, Held, Holding, as_task
from scalerfm_dask._internals import is_running
from scalerfm_dask._peers import Moved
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
    name, fetch = _offer(blob, workers.client, offset)
    return Anchor(workers.submit(fetch, key=name), workers, lineage=blob)


def take_over(original: Held, copy: Blob, workers: Workers) -> Anchor:
    """As an `upload` of the copy, but the driver sends nothing while a worker has the original.

    The original can then be let go, with all that was kept to compute it again. The task is not
    pinned to that worker, even loosely: if every worker left, Dask would never run it again.
    """
    name, fetch = _offer(copy, workers.client, 0)
    task = partial(as_task, partial(_original_or, fetch, original))
    return Anchor(workers.submit(task, key=name), workers, lineage=copy)


def _offer(blob: Blob, client: Client, offset: int) -> tuple[str, Callable[[], Holding]]:
    """A key for a task, and the function by which that task gets the bytes."""
    name = f"scalerfm_upload-{uuid.uuid4().hex}"
    if blob.distant:
        return name, partial(_download, blob, offset)
    if blob.size <= _INLINE_BYTES:
        return name, partial(Holding, [blob.read(offset)])
    _offered[name] = blob
    return name, partial(_receive, _topic(client), name, offset, blob.size - offset)


def _original_or(fetch: Callable[[], Holding], original: Held) -> Holding:
    try:
        return Holding([original.read()])
    except Moved:
        return fetch()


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
            if not is_running(worker, name):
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
