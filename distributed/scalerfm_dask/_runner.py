"""Passes over shards as pure Dask tasks, so that a lost worker costs only recomputation."""

import functools
import itertools
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import dask.config
import dask.utils
import torch

from distributed import Client, Future, KilledWorker
from scalerfm_dask._broadcast import Broadcast
from scalerfm_solvers._machine import (
    HOST,
    Notice,
    held_warnings,
    moved,
    naming_card_errors,
    own_threads,
    plain_torch,
    warn,
)
from scalerfm_solvers._shards import FAN_IN, Folder, Part, Runner

T = TypeVar("T")

# What a task returns: its blocks or results, and its warnings.
_Result = tuple[list[Any], list[Notice]]


@dataclass(frozen=True, kw_only=True)
class DaskRunner(Runner):
    client: Client

    @classmethod
    def connect(cls, client: Client, scratch: Folder) -> Self:
        runner = cls(scratch, client=client)
        runner._await_workers()
        if blind := [name for name, seen in client.run(os.access, str(scratch.path), os.W_OK).items() if not seen]:
            raise OSError(
                f"The worker {blind[0]} cannot write to {scratch.path.parent}. Set `scratch_dir` to a folder that "
                "the driver and all the workers share, under the same path and the same user."
            )
        return runner

    def __reduce__(self) -> tuple[Any, ...]:
        """Shards that reach a worker are read by that worker."""
        return Runner, (self.scratch, self.spare_bytes)

    @property
    def remote(self) -> bool:
        return True

    @property
    def cores(self) -> int:
        threads = self.client.run(_worker_threads)
        return sum(tasks * threads.get(name, 1) for name, tasks in self.client.nthreads().items())

    def stream(self, parts: Sequence[Part], advance: Callable[[int], object]) -> Iterator[Any]:
        """Only a few tasks run ahead of the consumer, which bounds the results that wait for it."""
        with self._pass(parts) as submit:
            waiting = (submit(_load, place) for place in range(len(parts)))
            running = deque(itertools.islice(waiting, 2 * sum(self.client.nthreads().values()) + 1))
            while running:
                blocks = self._result(running.popleft())
                running.extend(itertools.islice(waiting, 1))
                advance(len(blocks))
                yield from blocks

    def fold(self, parts: Sequence[Part], combine: Callable[[T, T], T], advance: Callable[[int], object]) -> T:
        """The tree of `fold_tree`, so that one result reaches the driver however many blocks there are."""
        with self._pass(parts, combine) as submit:

            def folded(nodes: Iterator[tuple[Future, int]], count: int) -> Iterator[tuple[Future, int]]:
                for _ in range(0, count, FAN_IN):
                    group = list(itertools.islice(nodes, FAN_IN))
                    yield submit(_fold, [place for _, place in group], *(task for task, _ in group)), 0

            def leaves() -> Iterator[tuple[Future, int]]:
                for place, part in enumerate(parts):
                    (task := submit(_load, place)).add_done_callback(lambda _, n=part.n_blocks: advance(n))
                    yield from zip(itertools.repeat(task), range(part.n_blocks))

            nodes, count = leaves(), sum(part.n_blocks for part in parts)
            while count > 1:
                nodes, count = folded(nodes, count), -(-count // FAN_IN)
            ((root, _),) = nodes
            results: list[T] = self._result(root)
            return results[0]

    @contextmanager
    def _pass(self, parts: Sequence[Part], combine: object = None) -> Iterator[Callable[..., Future]]:
        """Yield a way to submit tasks. Removing their broadcast makes any that are left end at once."""
        assert self.scratch is not None
        broadcast, numbers, name = Broadcast.of((parts, combine), self.scratch), itertools.count(), uuid.uuid4().hex

        def submit(task: Callable[..., _Result], *arguments: Any) -> Future:
            number = next(numbers)
            key = f"scalerfm{task.__name__}-{name}", number
            # Earlier tasks go first, so that results are combined as they come and do not pile up.
            return self.client.submit(task, broadcast, *arguments, key=key, priority=-number)

        try:
            yield submit
        finally:
            broadcast.stored.path.unlink(missing_ok=True)

    def _result(self, future: Future) -> list[Any]:
        while True:
            try:
                blocks, notices = future.result(timeout=1)
                break
            except TimeoutError:
                if future.status == "error":
                    raise
                self._await_workers()
            except KilledWorker as error:
                raise ChildProcessError(
                    "A task ended every worker that tried it, most likely for want of memory. "
                    "Give the workers more memory or fewer threads, or lower `memory_limit`."
                ) from error
        if not blocks:
            raise OSError(
                f"A worker could not find its task in {self.scratch and self.scratch.path}. Share `scratch_dir`."
            )
        for notice in dict.fromkeys(notices):
            warn(*notice)
        return list(blocks)

    def _await_workers(self) -> None:
        """Dask would wait for ever. A nanny or an autoscaler gets as long as any connection does to bring one."""
        patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        deadline = time.monotonic() + patience
        while self.client.status == "running" and time.monotonic() < deadline:
            with suppress(OSError):
                if self.client.nthreads():
                    return
            time.sleep(0.2)
        if self.client.status != "running":
            raise ConnectionError(
                "The Dask client is closed, or has lost its scheduler. Give a running client, or None."
            )
        raise ConnectionError(
            f"The Dask cluster has had no workers for {patience:g} s. Start some and run again: "
            "with `checkpoint_dir`, a fit resumes from its last finished stage."
        )


@functools.cache
def _worker_threads() -> int:
    """Read once, before any task has changed it."""
    return torch.get_num_threads()


def _load(broadcast: Broadcast, place: int) -> _Result:
    if not broadcast.stored.path.exists():  # the pass was abandoned
        return [], []
    with own_threads(_worker_threads()), plain_torch(), naming_card_errors(), held_warnings() as notices:
        parts, _ = broadcast.open()
        return [moved(block, HOST) for block in parts[place].load()], notices


def _fold(broadcast: Broadcast, places: list[int], *results: _Result) -> _Result:
    if not broadcast.stored.path.exists():  # the pass was abandoned
        return [], []
    _, combine = broadcast.open()
    values = (blocks[place] for (blocks, _), place in zip(results, places, strict=True))
    return [functools.reduce(combine, values)], list(dict.fromkeys(each for _, notices in results for each in notices))
