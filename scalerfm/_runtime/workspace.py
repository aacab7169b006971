"""The processes, the memory and the scratch folder that one call may use."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from scalerfm._runtime.memory import LIBRARY_BYTES, budget
from scalerfm_solvers._shards import IN_MEMORY, Folder, Runner

_LEAST_SPARE_BYTES = 1e8  # arbitrary: below this, tasks would be too small to be worth running


@dataclass(eq=False)
class Workspace:
    """Scratch files go when the block ends, however it ends, but for the file that is `kept`."""

    client: Any = None
    scratch_dir: str | os.PathLike[str] | None = None
    memory_limit: str | int | None = None
    encoding: str | None = None  # of the CSV files that the call reads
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
        """Bytes for each process."""
        if self.client is None:
            return budget(self.memory_limit)
        from scalerfm_dask._cluster import worker_budget

        return min(budget(self.memory_limit), worker_budget(self.client))

    @cached_property
    def runner(self) -> Runner:
        if self.client is None:
            return IN_MEMORY
        from scalerfm_dask._runner import DaskRunner

        return DaskRunner.connect(self.client, self.scratch)

    def sized(self, on_disk: bool, working_bytes: float) -> Runner:
        """The runner, once it is known what the stages need, and whether the rows fit beside that."""
        spare = max(self.budget - LIBRARY_BYTES - working_bytes / 2, _LEAST_SPARE_BYTES)
        return replace(self.runner, scratch=self.scratch if on_disk else None, spare_bytes=spare)
