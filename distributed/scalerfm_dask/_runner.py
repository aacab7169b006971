"""Passes over shards as pure Dask tasks, so that a lost worker costs only recomputation."""

import functools
import itertools
import math
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from distributed import Future
from scalerfm_dask._broadcast import Broadcast
from scalerfm_dask._workers import Workers, own_capacity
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
# A node of a fold: its task, and the place of its value in what that returns.
_Node = tuple[Future, int]

_TASKS_AHEAD = 2  # for each of the workers' threads: one that runs, and one ready to follow it


@dataclass(frozen=True, kw_only=True)
class DaskRunner(Runner):
    """One task for each part, whose functions and data reach the workers as a `Broadcast`."""

    workers: Workers
    # A task's spare bytes, from the memory that its worker gives it.
    spare_within: Callable[[float], float] | None = None

    @classmethod
    def connect(cls, workers: Workers, scratch: Folder) -> Self:
        """A runner, if the workers can all write to the scratch folder."""
        runner = cls(scratch, workers=workers)
        can_write = workers.client.run(os.access, str(scratch.path), os.W_OK)
        for worker, allowed in can_write.items():
            if not allowed:
                raise OSError(
                    f"The worker {worker} cannot write to {scratch.path.parent}. Set `scratch_dir` "
                    "to a folder that the driver and all the workers share, under the same path "
                    "and the same user."
                )
        return runner

    def __reduce__(self) -> tuple[Any, ...]:
        """Shards that reach a worker are read by that worker, within its own budget."""
        if self.spare_within is None:
            return Runner, (self.scratch, self.spare_bytes)
        return _own_runner, (self.scratch, self.spare_within)

    @property
    def remote(self) -> bool:
        return True

    @property
    def cores(self) -> int:
        return sum(capacity.cores for capacity in self.workers.capacities())

    @property
    def slots(self) -> int:
        return max(self.workers.slots, 1)

    def stream(self, parts: Sequence[Part], advance: Callable[[int], object]) -> Iterator[Any]:
        """Only a few tasks run ahead of the consumer, which bounds the results that wait."""
        with self._pass(parts) as submit:
            waiting = (submit(_load, place) for place in range(len(parts)))
            running: deque[Future] = deque()

            def top_up() -> None:
                """By the workers that there are now, so that those who join get work."""
                ahead = _TASKS_AHEAD * self.slots + 1
                running.extend(itertools.islice(waiting, max(ahead - len(running), 0)))

            top_up()
            while running:
                blocks = self._result(running.popleft())
                top_up()
                advance(len(blocks))
                yield from blocks

    def fold(
        self, parts: Sequence[Part], combine: Callable[[T, T], T], advance: Callable[[int], object]
    ) -> T:
        """The tree of `fold_tree`, as tasks, so that only its root reaches the driver.

        The levels are chained generators, so a node is submitted right after its children, and so
        runs ahead of later leaves.
        """
        with self._pass(parts, combine) as submit:

            def leaves() -> Iterator[_Node]:
                for place, part in enumerate(parts):
                    task = submit(_load, place)
                    task.add_done_callback(lambda _, n_blocks=part.n_blocks: advance(n_blocks))
                    yield from ((task, block) for block in range(part.n_blocks))

            def parents(nodes: Iterator[_Node]) -> Iterator[_Node]:
                while children := list(itertools.islice(nodes, FAN_IN)):
                    tasks, places = zip(*children, strict=True)
                    yield submit(_fold, list(places), *tasks), 0

            level = leaves()
            width = sum(part.n_blocks for part in parts)
            while width > 1:
                level = parents(level)
                width = math.ceil(width / FAN_IN)
            ((root, _),) = level
            results: list[T] = self._result(root)
            return results[0]

    @contextmanager
    def _pass(
        self, parts: Sequence[Part], combine: object = None
    ) -> Iterator[Callable[..., Future]]:
        """Yield a way to submit tasks. Any that are left end at once, as their broadcast goes."""
        assert self.scratch is not None
        broadcast = Broadcast.of((parts, combine), self.scratch)
        name = uuid.uuid4().hex
        numbers = itertools.count()

        def submit(task: Callable[..., _Result], argument: object, *inputs: Future) -> Future:
            number = next(numbers)
            key = f"scalerfm{task.__name__}-{name}", number
            # Earlier tasks go first, so that results are combined before they pile up.
            call = functools.partial(task, broadcast, argument)
            return self.workers.submit(call, *inputs, key=key, priority=-number)

        try:
            yield submit
        finally:
            broadcast.stored.remove()

    def _result(self, future: Future) -> list[Any]:
        """Wait for a task's blocks, and raise its warnings here."""
        blocks, notices = self.workers.result(future)
        if not blocks:
            assert self.scratch is not None
            cause = f"A worker could not find its task in {self.scratch.path}."
            raise OSError(f"{cause} Share `scratch_dir`.")
        for notice in dict.fromkeys(notices):
            warn(*notice)
        return list(blocks)


def _own_runner(scratch: Folder | None, spare_within: Callable[[float], float]) -> Runner:
    return Runner(scratch, spare_within(own_capacity().task_bytes))


def _load(broadcast: Broadcast, place: int) -> _Result:
    """The task that computes one part's blocks."""
    if not broadcast.stored.path.exists():  # the pass was abandoned
        return [], []
    with own_threads(), plain_torch(), naming_card_errors(), held_warnings() as notices:
        parts, _ = broadcast.open()
        return [moved(block, HOST) for block in parts[place].load()], notices


def _fold(broadcast: Broadcast, places: list[int], *results: _Result) -> _Result:
    """The task that combines one value, at its place, from each of the results."""
    if not broadcast.stored.path.exists():  # the pass was abandoned
        return [], []
    _, combine = broadcast.open()
    values = (blocks[place] for (blocks, _), place in zip(results, places, strict=True))
    distinct_notices = dict.fromkeys(notice for _, notices in results for notice in notices)
    return [functools.reduce(combine, values)], list(distinct_notices)
