"""The memory and the disk that a fit needs, and refusing one that cannot have them."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from scalerfm._metric import ON_CENTRES
from scalerfm._posteriors import BLOCK_ENTRIES, QUERY_ROWS, exact_solver
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm._setup import Workload
from scalerfm_solvers._linear import lazy_rank
from scalerfm_solvers._machine import warn
from scalerfm_solvers._shards import BLOCK_ROWS, Runner

_LEAST_SHARE = 0.7  # of the estimate of scratch space, which is an upper one: arbitrary


@dataclass(frozen=True)
class Footprint:
    working_bytes: float  # of the host's memory that cannot go to disk, besides the libraries
    on_disk: bool  # whether the encoded rows and their index are kept in scratch files
    memory_bytes: float  # of each process
    disk_bytes: float  # wherever the scratch files go
    own_disk_bytes: float  # on this machine

    @classmethod
    def of(cls, workload: Workload, workspace: Workspace) -> Self:
        """Refuses a setting that exceeds the budget, or the card."""
        working = _working_bytes(workload, workspace)
        held = _held_bytes(workload)
        least = LIBRARY_BYTES + working
        crowded = least + held > workspace.budget and workload.n_rows > BLOCK_ROWS
        if not (workspace.runner.remote or crowded):
            return cls(working, False, least + held, 0, 0)
        # The index is then built from as many rows at a time as the budget allows.
        memory = min(least + held, max(least, workspace.budget))
        if workspace.stores_here:
            own_disk = _LEAST_SHARE * held
        else:
            own_disk = _index_bytes(workload) if workspace.indexes_here else 0
        return cls(working, True, memory, held, own_disk)

    def lack_of_room(self, workspace: Workspace) -> str | None:
        """A message, if this machine's disk cannot take what the fit will put there."""
        if not self.own_disk_bytes:
            return None
        folder = workspace.scratch.path.parent
        free = shutil.disk_usage(folder).free
        if free >= self.own_disk_bytes:
            return None
        room = f"{folder} has {free / 1e9:,.2f} GB free"
        if workspace.stores_here:
            need = f"The fit needs about {self.disk_bytes / 1e9:,.2f} GB of scratch space"
            return f"{need}, but {room}. Free space, or set `scratch_dir`."
        return (
            f"The model's index needs about {self.own_disk_bytes / 1e9:,.2f} GB of disk space on "
            f"this machine, but {room}. Free space, or set `scratch_dir` to another folder or, on "
            "a cluster, to a URL."
        )

    def reserve(self, workspace: Workspace) -> Runner:
        """The runner that keeps the rows where there is room for them."""
        if workspace.memory_limit is not None and self.memory_bytes > workspace.budget:
            warn(
                "The fit will keep what it can on disk, but with the libraries' own "
                f"{LIBRARY_BYTES / 1e9:.2f} GB it needs about {self.memory_bytes / 1e9:.2f} GB, "
                f"above memory_limit={workspace.memory_limit!r}."
            )
        if problem := self.lack_of_room(workspace):
            raise OSError(problem)
        return workspace.sized(self.on_disk, self.working_bytes)


def row_bytes(width: int) -> int:
    """Of an encoded row: float32 coordinates, and the other fields of `Rows`."""
    return 4 * width + 64


def _held_bytes(workload: Workload) -> int:
    """The encoded rows, and what the posterior makes of them."""
    further = 16 * (workload.outputs - 1)  # for y and the baseline
    encoded = row_bytes(workload.width) + further
    name = None if workload.posterior is None else workload.posterior.name
    if name == "exact":
        return workload.n_rows * encoded
    if name == "vecchia":  # building an index holds each record three times
        return workload.n_rows * encoded + 3 * _index_bytes(workload)
    return workload.n_rows * 2 * encoded


def _index_bytes(workload: Workload) -> int:
    """Of the neighbour index, which only the Vecchia posterior has."""
    if workload.posterior is None or workload.posterior.name != "vecchia":
        return 0
    return workload.n_rows * (4 * workload.directions + 56 + 16 * (workload.outputs - 1))


class _Need(NamedTuple):
    size: float
    what: str
    remedy: str
    on_device: bool = True


def _working_bytes(workload: Workload, workspace: Workspace) -> float:
    """The stages run in turn, so only the largest counts, beside the blocks that are being read."""
    width = workload.width
    blocks = _Need(
        24
        * min(workload.n_rows, 2 * BLOCK_ROWS)
        * (width + 30 + workload.listed / 2 + workload.classes + 4 * (workload.outputs - 1)),
        f"A block of rows with {width:,} coordinates",
        "Use fewer `features`, or more memory.",
        on_device=False,
    )
    on_host = [*_needs(workload), blocks]
    if workload.rates.card_bytes is not None:
        _require(
            [need for need in on_host if need.on_device], workload.rates.card_bytes, "on the card"
        )
        on_host = [need for need in on_host if not need.on_device]
    limit = workspace.memory_limit
    _require(on_host, workspace.budget, f"under memory_limit={limit!r}" if limit else "")
    # The trees' sample, the folds' copies, and the booster's bins and gradients. Never a reason to refuse.
    trees = workload.tree_rows * (3 * row_bytes(width) + width)
    return blocks.size + max(trees, *(need.size for need in on_host))


def _needs(workload: Workload) -> Iterator[_Need]:
    n = workload.n_rows
    posterior = workload.posterior
    if posterior is not None and posterior.name == "exact":
        what = f"posterior='exact' on {n:,} rows"
        if exact_solver(posterior, n, workload.rates) == "direct":
            yield _Need(3 * 8 * n**2, what, "Use solver='cg'.")
        else:
            size = _iterative_bytes(n, workload) + 64 * min(BLOCK_ENTRIES, 256 * n)
            yield _Need(size, what, "Use posterior='vecchia' or 'nystrom', or fewer rows.")

    solver = workload.solver
    if solver != "nystrom":
        solved = workload.solved_rows
        sizes = {"direct": 2 * 8 * solved**2, "falkon": 32 * solved * workload.width}
        size = sizes.get(solver, _iterative_bytes(solved, workload))
        what = f"solver={solver!r} on {solved:,} rows"
        yield _Need(size, what, "Use solver='nystrom'.", on_device=solver != "falkon")

    if solver in ON_CENTRES or (posterior is not None and posterior.name != "exact"):
        what = f"n_centres={workload.metric.solver.n_centres:,}"
        yield _Need(8 * 8 * workload.n_centres**2, what, "Use fewer centres.")

    if posterior is not None and posterior.name == "vecchia":
        k = min(posterior.n_neighbours, n)
        size = 64 * k**2 + 600 * k * min(QUERY_ROWS, n)
        yield _Need(size, f"n_neighbours={k:,}", "Use fewer neighbours.")


def _iterative_bytes(n: int, workload: Workload) -> int:
    """For whichever preconditioner takes the most."""
    preconditioner = max(8 * 500 * n, 56 * lazy_rank(n, workload.rates) ** 2)
    return preconditioner + 16 * workload.width * n


def _require(needs: list[_Need], available: float, where: str) -> None:
    room = f"{available / 1e9:,.2f} GB is available {where}".rstrip()
    for need in needs:
        if need.size > available:
            raise MemoryError(
                f"{need.what} needs about {need.size / 1e9:,.2f} GB, but {room}. {need.remedy}"
            )
