"""All that this package uses of Dask beyond its documented interface, and a check that it is there.

Dask gives a task no way to call another worker, or to ask the scheduler anything without opening a
client on each worker. Any release may move what is used here in their place.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeAlias, TypeVar

import cloudpickle

import distributed

Key: TypeAlias = str | tuple[str, int]
Handler: TypeAlias = Callable[[Any, Any], Coroutine[Any, Any, Any]]  # of a worker and a request

_TESTED = "2025.1 and 2026.11"  # the least that is allowed, and the latest
_PARENT = "__DASK_PARENT_PID"  # which Dask sets too, so that its children retitle themselves
_POLL_SECONDS = 0.01  # arbitrary

# Not asyncio's lock: each cluster has its own loop and thread, and they all share the environment.
_environment = threading.Lock()

T = TypeVar("T")


def check_client(client: Any) -> None:
    """Raise an ImportError that names the release, if the driver's Dask lacks what is used here."""
    _check(lambda: on_loop(client, asyncio.sleep(0)).result(), "this process")


def check_worker(worker: Any) -> None:
    """As `check_client`, by trying each call once. It must not run on the worker's own loop."""

    async def try_each() -> None:
        task_slots(worker)
        memory_limit(worker)
        is_running(worker, "")
        await task_states(worker, [])
        await holders_of(worker, [])
        await is_alive(worker, worker.address)
        await teach_peer(worker, worker.address, "scalerfm_echo", _echo)
        await call_peer(worker, worker.address, "scalerfm_echo", b"")

    _check(lambda: on_loop(worker, try_each()).result(), f"the worker {worker.address}")


async def _echo(worker: Any, request: bytes) -> bytes:
    return request


def _check(trial: Callable[[], object], where: str) -> None:
    try:
        trial()
    except OSError:  # which is the network's fault
        raise
    except Exception as error:
        raise ImportError(
            f"scalerfm does not support Dask {distributed.__version__}, which {where} has. It is "
            f"tested with {_TESTED}, so install one of those on every machine. The error was {error!r}"
        ) from error


def on_loop(node: Any, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the event loop of a client or a worker, from another thread."""
    try:
        return asyncio.run_coroutine_threadsafe(coroutine, node.loop.asyncio_loop)
    except Exception:
        coroutine.close()  # or a warning that it never ran would follow the error
        raise


def machine_memory() -> int:
    """The bytes that Dask would share among local workers."""
    return int(distributed.system.MEMORY_LIMIT)


def future_of(key: Key, client: Any) -> Any:
    """A future for a task that the cluster already knows."""
    return distributed.Future(key, client)


def task_slots(worker: Any) -> int:
    return int(worker.state.nthreads)


def memory_limit(worker: Any) -> int | None:
    """In bytes, or None if it has no limit."""
    return worker.memory_manager.memory_limit or None


def is_running(worker: Any, key: Key) -> bool:
    """Whether the worker runs this task, and somebody still wants its result."""
    return getattr(worker.state.tasks.get(key), "state", None) in ("executing", "resumed")


async def task_states(worker: Any, keys: list[Key]) -> dict[Key, str | None]:
    """As the scheduler has them. None is for a task that it has forgotten."""
    return dict(await worker.scheduler.get_task_status(keys=keys))


async def holders_of(worker: Any, keys: list[Key]) -> dict[Key, list[str]]:
    """The addresses of the workers that have each result."""
    return dict(await worker.scheduler.who_has(keys=keys))


async def is_alive(worker: Any, address: str) -> bool:
    """Whether the scheduler still counts the worker at that address."""
    return address in await worker.scheduler.ncores(workers=[address])


async def teach_peer(worker: Any, address: str, name: str, handler: Handler) -> None:
    """Have another worker answer calls of this name.

    Not by `run` alone, which logs every call. Not by a plugin, which stays on every worker.
    """
    arguments = cloudpickle.dumps((name, handler))
    await worker.rpc(address).run(function=cloudpickle.dumps(_add_handler), args=arguments)


async def call_peer(worker: Any, address: str, name: str, request: Any) -> Any:
    """The answer of the handler that `teach_peer` gave that worker."""
    call = getattr(worker.rpc(address), name)
    reply = await call(request=distributed.protocol.to_serialize(request))
    return None if reply is None else reply["answer"]


def _add_handler(name: str, handler: Handler, dask_worker: Any) -> None:
    async def handle(request: Any) -> dict[str, Any]:
        return {"answer": distributed.protocol.to_serialize(await handler(dask_worker, request))}

    dask_worker.handlers[name] = handle


class EnvironmentNanny(distributed.Nanny):  # type: ignore[misc]
    """A nanny whose worker is born with the variables in ``env``, after a restart too.

    Dask sets those only once the worker has imported the user's script, which may have started CUDA
    or a thread pool by then. The variables that it sets sooner, it puts in this process's
    environment for the child to inherit, and leaves there. So nannies take turns, and each takes
    its variables back as soon as its child exists.
    """

    def __init__(self, *arguments: Any, env: dict[str, str], **options: Any) -> None:
        super().__init__(*arguments, env=env, **options)
        # Not by the setting `pre-spawn-environ`, which this process's own variables override.
        _check(lambda: self.pre_spawn_env.update(env), "this process")

    async def instantiate(self) -> Any:
        async with _borrowing([*self.pre_spawn_env, _PARENT]):
            starting = asyncio.ensure_future(super().instantiate())
            while not (starting.done() or self.is_alive()):
                await asyncio.sleep(_POLL_SECONDS)
        return await starting


@asynccontextmanager
async def _borrowing(names: Iterable[str]) -> AsyncIterator[None]:
    """Wait for the sole use of the environment, and restore these variables afterwards."""
    while not _environment.acquire(blocking=False):
        await asyncio.sleep(_POLL_SECONDS)
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        _environment.release()
