"""The processes, the memory and the scratch folder that one call may use."""

import importlib
import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from scalerfm._runtime.memory import LIBRARY_BYTES, budget
from scalerfm._runtime.progress import Progress
from scalerfm._runtime.urls import StorageOptions
from scalerfm_solvers._shards import IN_MEMORY, Folder, Runner

if TYPE_CHECKING:
    from scalerfm_dask._runner import DaskRunner

_LEAST_SPARE_BYTES = 1e8  # arbitrary: below this, tasks would be too small to be worth running


@dataclass(eq=False)
class Workspace:
    """Scratch files go when the block ends, however it ends, but for the file that is `kept`."""

    client: Any = None
    scratch_dir: str | os.PathLike[str] | None = None
    memory_limit: str | int | None = None
    encoding: str | None = None  # of the CSV files that the call reads
    storage_options: StorageOptions = field(default=None, repr=False)
    worker_timeout: float = math.inf  # seconds
    progress: Progress = field(default=Progress(verbose=0))
    kept: Path | None = None  # an index on disk, which lives as long as its model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if "scratch" in vars(self):
            self.scratch.clear(but=None if failure else self.kept)

    @cached_property
    def scratch(self) -> Folder:
        return Folder(self.scratch_dir)

    @cached_property
    def budget(self) -> float:
        """Bytes that every process has."""
        if self.client is None:
            return budget(self.memory_limit)
        of_workers = [capacity.task_bytes for capacity in self._cluster.workers.capacities()]
        return min(budget(self.memory_limit), *of_workers)

    @property
    def runner(self) -> Runner:
        return IN_MEMORY if self.client is None else self._cluster

    def sized(self, on_disk: bool, working_bytes: float) -> Runner:
        """The runner, once it is known what the stages need, and whether the rows fit beside that."""
        runner = self.runner
        if self.client is not None:
            spare_within = partial(_spare_on_worker, self.memory_limit, working_bytes)
            runner = replace(self._cluster, spare_within=spare_within)
        spare = _spare(self.budget, working_bytes)
        return replace(runner, scratch=self.scratch if on_disk else None, spare_bytes=spare)

    @cached_property
    def _cluster(self) -> "DaskRunner":
        from scalerfm_dask._runner import DaskRunner
        from scalerfm_dask._workers import Workers

        release = importlib.import_module("scalerfm").__version__  # as each worker finds its own
        workers = Workers(self.client, release, self.worker_timeout, self.progress.waiting)
        workers.capacities()  # a missing or a wrong worker is found before any work
        return DaskRunner.connect(workers, self.scratch)


def _spare(budget_bytes: float, working_bytes: float) -> float:
    return max(budget_bytes - LIBRARY_BYTES - working_bytes / 2, _LEAST_SPARE_BYTES)


def _spare_on_worker(limit: str | int | None, working_bytes: float, task_bytes: float) -> float:
    return _spare(min(budget(limit), task_bytes), working_bytes)
