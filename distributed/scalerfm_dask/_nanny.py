"""Starting a worker with its own environment, and leaving this process's as it was."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from distributed import Nanny

_POLL_SECONDS = 0.01  # arbitrary
_PARENT = "__DASK_PARENT_PID"  # which Dask sets too, so that its children retitle themselves

# Not asyncio's lock: each cluster has its own loop and thread, and they all share the environment.
_environment = threading.Lock()


class EnvironmentNanny(Nanny):  # type: ignore[misc]
    """A nanny whose worker is born with the variables in ``env``, after a restart too.

    Dask sets those only once the worker has imported the user's script, which may have started CUDA
    or a thread pool by then. The variables that it sets sooner, it puts in this process's
    environment for the child to inherit, and leaves there. So nannies take turns, and each takes
    its variables back as soon as its child exists.
    """

    def __init__(self, *arguments: Any, env: dict[str, str], **options: Any) -> None:
        super().__init__(*arguments, env=env, **options)
        self.pre_spawn_env.update(env)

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
