"""The processes, the memory and the scratch folder that one call may use."""

import importlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from scalerfm._io import StorageOptions, Url, UrlFolder, is_url, located
from scalerfm._runtime.memory import LIBRARY_BYTES, budget
from scalerfm._runtime.progress import Progress
from scalerfm_solvers._machine import map_instances, warn
from scalerfm_solvers._neighbours import Neighbours, ShardedRecords
from scalerfm_solvers._shards import IN_MEMORY, Folder, Runner, Store

if TYPE_CHECKING:
    from scalerfm_dask._runner import DaskRunner

_LEAST_SPARE_BYTES = 1e8  # arbitrary: below this, tasks would be too small to be worth running
# Dask fills 60% of a worker's limit before it spills, and this much of the budget is another 30%.
_SHARE_BESIDE_HELD_ROWS = 3 / 8

T = TypeVar("T")


@dataclass(eq=False)
class Workspace:
    """Scratch files go when the block ends, however it ends, but for the files that are `kept`."""

    client: Any = None
    scratch_dir: str | os.PathLike[str] | None = None
    memory_limit: str | int | None = None
    encoding: str | None = None  # of the CSV files that the call reads
    storage_options: StorageOptions = field(default=None, repr=False)
    worker_timeout: float = math.inf  # seconds
    progress: Progress = field(default=Progress(verbose=0))
    kept: Sequence[Path] = ()  # indexes on disk, which live as long as their model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if "scratch" in vars(self):
            self.scratch.clear(but=() if failure else self.kept)
        if failure and isinstance(store := vars(self).get("store"), UrlFolder):
            store.remove()  # and otherwise each subfolder goes with its last blob

    @cached_property
    def scratch(self) -> Folder:
        """On this machine."""
        return Folder(self.own_folder)

    @cached_property
    def store(self) -> Store:
        """For blocks that do not stay in memory."""
        place = self.scratch_dir and self.locate(self.scratch_dir)
        return UrlFolder(place) if isinstance(place, Url) else self.scratch

    @property
    def stores_here(self) -> bool:
        """Whether such blocks take room on a disk of this machine's."""
        return self.cluster.shares_files if self.client else not is_url(self.scratch_dir)

    @property
    def indexes_here(self) -> bool:
        """Whether a model's index ends up on such a disk, if it is too large for memory."""
        return self.client is None or not is_url(self.scratch_dir)

    def bring_home(self, model: T) -> T:
        """The model with its index on this machine's disk, if only the workers have it so far."""
        if self.client is None:
            return model
        try:
            return map_instances(model, Neighbours, self._index_at_home)
        except ConnectionError:
            raise
        except OSError as error:  # the disk has filled since it was checked, and the work is done
            warn(
                "Only the workers have this model's index, so save the model before the cluster "
                f"closes. {error.strerror or error}"
            )
            return model

    def _index_at_home(self, index: Neighbours) -> Neighbours:
        older = None if index.older is None else self._index_at_home(index.older)
        if not index.on_workers:
            return index if older is index.older else replace(index, older=older)
        records = cast(ShardedRecords, index.records)
        with self.progress.stage("Copying the index", len(records.shards)) as advance:
            return replace(index, records=self.cluster.bring_home(records, advance), older=older)

    def locate(self, location: str | os.PathLike[str]) -> Path | Url:
        return located(location, self.storage_options)

    def workers_can_read(self, file: str) -> bool:
        """False only for a file that this machine has, and one of the workers lacks."""
        if self.client is None or not (Path(file).is_absolute() and Path(file).exists()):
            return True
        if "scratch" in vars(self) and Path(file).is_relative_to(self.scratch.path):
            return self.cluster.shares_files
        return self.cluster.workers.can_use(file, os.R_OK)

    def writer(self, folder: Path | Url) -> Runner:
        """The workers, if there are any and they can write in this folder. If not, this process."""
        if self.client is None or isinstance(folder, Url):
            return self.runner
        return self.runner if self.cluster.workers.can_use(str(folder), os.W_OK) else IN_MEMORY

    @cached_property
    def budget(self) -> float:
        """Bytes that every process has."""
        if self.client is None:
            return budget(self.memory_limit)
        of_workers = [capacity.task_bytes for capacity in self.cluster.workers.capacities()]
        return min(budget(self.memory_limit), *of_workers)

    @property
    def runner(self) -> Runner:
        return IN_MEMORY if self.client is None else self.cluster

    def sized(self, on_disk: bool, working_bytes: float) -> Runner:
        """The runner, once it is known what the stages need, and whether the rows fit beside that."""
        if self.client is None:
            return Runner(self.store if on_disk else None, _spare(self.budget, working_bytes))
        share = 1.0 if self.cluster.shares_files else _SHARE_BESIDE_HELD_ROWS
        spare = _spare(share * self.budget, working_bytes)
        spare_within = partial(_spare_on_worker, self.memory_limit, working_bytes, share)
        return replace(self.cluster, spare_bytes=spare, spare_within=spare_within)

    @cached_property
    def cluster(self) -> "DaskRunner":
        from scalerfm_dask._runner import DaskRunner
        from scalerfm_dask._workers import Workers

        release = importlib.import_module("scalerfm").__version__  # as each worker finds its own
        workers = Workers(self.client, release, self.worker_timeout, self.progress.waiting)
        workers.check_dask()  # a missing or a wrong worker is found here too, before any work
        # Where workers are not local, one that joins later may lack a temporary folder that the
        # first ones happen to have.
        shared = workers.are_local() or self.scratch_dir is not None
        if shared and not isinstance(self.store, UrlFolder):
            shared = workers.can_use(str(self.scratch.path), os.W_OK)
        return DaskRunner(
            self.store if shared else None, workers=workers, own_folder=self.own_folder
        )

    @property
    def own_folder(self) -> Path | None:
        """`scratch_dir`, unless it is a URL."""
        place = self.scratch_dir and self.locate(self.scratch_dir)
        return place if isinstance(place, Path) else None


def _spare(budget_bytes: float, working_bytes: float) -> float:
    return max(budget_bytes - LIBRARY_BYTES - working_bytes / 2, _LEAST_SPARE_BYTES)


def _spare_on_worker(
    limit: str | int | None, working_bytes: float, share: float, task_bytes: float
) -> float:
    return _spare(share * min(budget(limit), task_bytes), working_bytes)
