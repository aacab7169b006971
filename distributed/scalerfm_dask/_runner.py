"""Passes over shards as pure Dask tasks, so that a lost worker costs only recomputation."""

import functools
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from distributed import Future
from scalerfm_dask._broadcast import Broadcast, SentBefore
from scalerfm_dask._held import Anchor, Held, Holding, as_task, held
from scalerfm_dask._internals import Key
from scalerfm_dask._uploads import take_over, upload
from scalerfm_dask._workers import Workers, own_capacity
from scalerfm_solvers._machine import (
    HOST,
    Array,
    Notice,
    held_warnings,
    moved,
    naming_card_errors,
    own_threads,
    plain_torch,
    warn,
)
from scalerfm_solvers._neighbours import SMALL_BYTES, Neighbours, ShardedRecords, StoredRecords
from scalerfm_solvers._shards import (
    FAN_IN,
    Blob,
    Chunks,
    Folder,
    InFile,
    Part,
    Runner,
    Store,
    end_to_end,
    pickled,
)

T = TypeVar("T")

# What a task returns: its blocks or results, and its warnings.
_Result = tuple[list[Any], list[Notice]]
# A node of a fold: its task, and the place of its value in what that returns.
_Node = tuple[Future, int]

_TASKS_AHEAD = 2  # for each of the workers' threads: one that runs, and one ready to follow it


@dataclass(frozen=True, kw_only=True)
class DaskRunner(Runner):
    """One task for each part, whose functions and data reach the workers as a `Broadcast`.

    Blobs go to the scratch folder, if there is one that all share. If not, the workers hold them.
    """

    workers: Workers
    own_folder: Path | None = None  # for the driver's files, in place of the temporary one
    # A task's spare bytes, from the memory that its worker gives it.
    spare_within: Callable[[float], float] | None = None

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
        with self._pass(parts) as tasks:
            waiting = (tasks.load(_load, place) for place in range(len(parts)))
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
        with self._pass(parts, combine) as tasks:

            def leaves() -> Iterator[_Node]:
                for place, part in enumerate(parts):
                    task = tasks.load(_load, place)
                    task.add_done_callback(lambda _, n_blocks=part.n_blocks: advance(n_blocks))
                    yield from ((task, block) for block in range(part.n_blocks))

            def parents(nodes: Iterator[_Node]) -> Iterator[_Node]:
                while children := list(itertools.islice(nodes, FAN_IN)):
                    inputs, places = zip(*children, strict=True)
                    yield tasks.submit(_fold, list(places), *inputs), 0

            level = leaves()
            width = sum(part.n_blocks for part in parts)
            while width > 1:
                level = parents(level)
                width = math.ceil(width / FAN_IN)
            ((root, _),) = level
            results: list[T] = self._result(root)
            return results[0]

    def keep(
        self, parts: Sequence[Part], advance: Callable[[int], object]
    ) -> list[tuple[Blob, Any]]:
        if self.scratch is not None:
            return super().keep(parts, advance)
        with self._pass(parts) as tasks:
            # Dask can recompute a task's inputs, but not what it reads from the driver or by asking.
            inputs = {need.key: need for part in parts for need in _held_needs(part)}
            asked = [blob for blob in tasks.broadcast.named if blob.key not in inputs]
            earlier = [need.anchor.lineage for need in inputs.values() if need.anchor]
            lineage = tasks.broadcast.blob, asked, earlier
            futures = [tasks.load(_hold, place) for place in range(len(parts))]
            return held((Anchor(future, self.workers, lineage) for future in futures), advance)

    def accept(self, contents: Iterable[Chunks]) -> list[Blob]:
        """This process keeps a copy on its own disk, from which a lost one is sent again."""
        if self.scratch is not None:
            return super().accept(contents)
        return self._uploaded(contents)

    def _uploaded(self, contents: Iterable[Chunks]) -> list[Blob]:
        folder = Folder(self.own_folder)
        anchors = [upload(folder.write(chunks), self.workers) for chunks in contents]
        return [blob for blob, _ in held(anchors, lambda _: None)]

    def bring_home(
        self, records: ShardedRecords, advance: Callable[[int], object]
    ) -> ShardedRecords:
        """Copy records that the workers hold to this machine's disk. The workers keep a replica."""
        folder = Folder(self.own_folder)
        files = []
        for blob in records.blobs:
            files.append(folder.copy(blob))
            advance(1)
        replica = None
        with suppress(OSError):  # the records are safe by now, whatever becomes of the cluster
            pairs = zip(cast(list[Held], records.blobs), files, strict=True)
            anchors = [take_over(original, file, self.workers) for original, file in pairs]
            replica = records.in_blobs([blob for blob, _ in held(anchors, lambda _: None)])
        return records.in_blobs(files, replica)

    def reaches(self, blob: Blob) -> bool:
        if isinstance(blob, Held):
            ours = blob.anchor is not None and blob.anchor.workers.client is self.workers.client
            return ours and not blob.is_lost
        return blob.distant or (isinstance(blob, InFile) and self.shares_files)

    @property
    def shares_files(self) -> bool:
        return isinstance(self.scratch, Folder)

    def broadcast(self, content: object, n_tasks: float) -> Broadcast:
        return Broadcast.of(content, self, n_tasks, self._index_parts)

    def _index_parts(self, index: Neighbours) -> tuple[Any, ...]:
        """The leaves grow with the rows. So where the workers hold the rows, they keep the leaves too."""
        records = self._searchable(index)
        if not (isinstance(records, ShardedRecords) and records.blobs[0].on_workers):
            return index.cells, index.leaves, index.starts, records, index.older
        cluster = self.workers.client.id
        if cluster not in index.sent_leaves or not self.reaches(index.sent_leaves[cluster]):
            (index.sent_leaves[cluster],) = self._uploaded([pickled([index.leaves, index.starts])])
        blob = index.sent_leaves[cluster]
        return index.cells, SentBefore(blob, 0), SentBefore(blob, 1), records, index.older

    def _searchable(self, index: Neighbours) -> Array | StoredRecords:
        """The records as they are, if every worker can search them so. If not, shards on the workers."""
        records = index.records
        if isinstance(records, ShardedRecords):
            records = records.nearest_to(self)
            if all(self.reaches(blob) and not blob.distant for blob in records.blobs):
                return records
        elif self.shares_files:
            return records
        elif records.nbytes <= SMALL_BYTES:
            return records[:]

        cluster = self.workers.client.id
        if cluster not in index.copies or not all(map(self.reaches, index.copies[cluster].blobs)):
            shards = ShardedRecords.of(records).shards
            anchors = [upload(shard.blob, self.workers, shard.offset) for shard in shards]
            blobs = [blob for blob, _ in held(anchors, lambda _: None)]
            counts = [shard.n_rows for shard in shards]
            index.copies[cluster] = ShardedRecords.joining(blobs, counts, records.shape[1])
        return index.copies[cluster]

    @contextmanager
    def _pass(self, parts: Sequence[Part], combine: object = None) -> Iterator["_Tasks"]:
        """If the pass is abandoned, its tasks are let go at once, whoever still refers to them."""
        tasks = _Tasks(self.workers, parts, self.broadcast((parts, combine), len(parts)))
        try:
            yield tasks
        except BaseException:
            for future in list(tasks.futures):
                future.release()
            raise

    def _result(self, future: Future) -> list[Any]:
        """Wait for a task's blocks, and raise its warnings here."""
        blocks, notices = self.workers.result(future)
        for notice in dict.fromkeys(notices):
            warn(*notice)
        return list(blocks)


class _Tasks:
    """Of one pass."""

    def __init__(self, workers: Workers, parts: Sequence[Part], broadcast: Broadcast) -> None:
        self.broadcast = broadcast
        self.futures: weakref.WeakSet[Future] = weakref.WeakSet()
        self._workers = workers
        self._parts = parts
        self._numbers = itertools.count()

    def load(self, task: Callable[..., object], place: int) -> Future:
        """A task on one part. It runs where the blobs that the part needs are."""
        needs = _held_needs(self._parts[place])
        inputs = {need.key: need.anchor.future for need in needs if need.anchor}
        return self.submit(task, (place, list(inputs)), *inputs.values())

    def submit(self, task: Callable[..., object], argument: object, *inputs: Future) -> Future:
        number = next(self._numbers)
        key = f"scalerfm{task.__name__}-{self.broadcast.name}", number
        call = functools.partial(task, self.broadcast, argument)
        # Earlier tasks go first, so that results are combined before they pile up.
        future = self._workers.submit(call, *inputs, key=key, priority=-number)
        self.futures.add(future)
        return future


def _held_needs(part: Part) -> list[Held]:
    return [need for need in part.needs if isinstance(need, Held)]


def _own_runner(scratch: Store | None, spare_within: Callable[[float], float]) -> Runner:
    return Runner(scratch, spare_within(own_capacity().task_bytes))


def _load(
    broadcast: Broadcast,
    part: tuple[int, list[Key]],
    *inputs: Holding,
    finish: Callable[[Any], Any] = lambda block: moved(block, HOST),
) -> _Result:
    """The task that computes the blocks of one part, given by its place and its inputs' keys."""
    place, keys = part

    def work() -> _Result:
        with own_threads(), plain_torch(), naming_card_errors(), held_warnings() as notices:
            parts, _ = broadcast.open()
            return list(map(finish, parts[place].load())), notices

    return as_task(work, dict(zip(keys, inputs, strict=True)))


def _hold(broadcast: Broadcast, part: tuple[int, list[Key]], *inputs: Holding) -> Holding:
    """The task that makes a blob of each of a part's blocks."""

    def joined(block: tuple[Chunks, Any]) -> tuple[Array, Any]:
        return end_to_end(block[0]), block[1]

    blocks, notices = _load(broadcast, part, *inputs, finish=joined)
    return Holding([content for content, _ in blocks], [note for _, note in blocks], notices)


def _fold(broadcast: Broadcast, places: list[int], *results: _Result) -> _Result:
    """The task that combines one value, at its place, from each of the results."""
    _, combine = as_task(broadcast.open)
    values = (blocks[place] for (blocks, _), place in zip(results, places, strict=True))
    distinct_notices = dict.fromkeys(notice for _, notices in results for notice in notices)
    return [functools.reduce(combine, values)], list(distinct_notices)
