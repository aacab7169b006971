"""What a fit will take in memory, disk and time, known before it starts."""

import math
import shutil
import tempfile
from dataclasses import dataclass
from typing import Self

from scalerfm._job import Job
from scalerfm._memory import LIBRARY_BYTES
from scalerfm._plan import Plan
from scalerfm._posteriors.exact import exact_solver
from scalerfm._posteriors.iterative import BLOCK_ENTRIES
from scalerfm._posteriors.queries import QUERY_ROWS
from scalerfm._ridge import ON_CENTRES, ridge_solver
from scalerfm._settings import Settings
from scalerfm_solvers._preconditioners import lazy_rank
from scalerfm_solvers._shards import BLOCK_ROWS
from scalerfm_solvers._warnings import warn

_DIRECTIONS = 32  # that a refined metric keeps
_STEPS = 25  # of a typical iterative solve
# One core's rates, which docs/scaling.md checks against measured fits.
_FLOPS, _VALUES_READ, _QUERIES = 6e10, 1.5e7, 9e3
_TRAINING_SECONDS = 8.0  # the minibatch steps of refinement and of the spread


@dataclass(frozen=True)
class Estimate:
    """What `plan` returns."""

    rows: int
    coordinates: int
    solver: str
    posterior: str | None
    passes: int  # over every row
    on_disk: bool  # whether the encoded rows and their index are kept in scratch files
    memory_bytes: float  # of each process
    disk_bytes: float
    seconds: float  # on CPU cores

    @classmethod
    def of(cls, job: Job, plan: Plan, width: int) -> Self:
        settings, n = job.settings, job.census.rows
        row, record = 4 * width + 64, 4 * min(width, _DIRECTIONS) + 56
        held = n * (row + {"vecchia": 3 * record, "exact": 0}.get(plan.posterior or "", row))
        working = LIBRARY_BYTES + working_bytes(job, plan, width)
        on_disk = job.workspace.runner.remote or (working + held > job.workspace.budget and n > BLOCK_ROWS)
        # On disk, the index is built from as many rows at a time as the budget allows.
        memory = min(working + held, max(working, job.workspace.budget)) if on_disk else working + held
        solver = ridge_solver(settings, _solved_rows(settings, n, plan))
        seconds = _core_seconds(settings, n, width, plan) * (1 + len(plan.folds)) / job.workspace.runner.cores**0.8
        return cls(n, width, solver, plan.posterior, _passes(settings, plan), on_disk, memory, held * on_disk, seconds)

    def __str__(self) -> str:
        minutes = self.seconds / 60
        lines = {
            "rows": f"{self.rows:,}",
            "coordinates": f"{self.coordinates:,}",
            "solver": self.solver,
            "posterior": self.posterior or "none",
            "passes": f"about {self.passes}",
            "memory": f"about {self.memory_bytes / 1e9:,.1f} GB a process",
            "disk": f"about {self.disk_bytes / 1e9:,.1f} GB" if self.on_disk else "none",
            "time": f"about {minutes:,.0f} min" if minutes > 2 else f"about {self.seconds:.0f} s",
        }
        return "\n".join(f"{name:<13}{value}" for name, value in lines.items())


def working_bytes(job: Job, plan: Plan, width: int) -> float:
    """The memory that cannot go to disk. Refuses a setting for which that exceeds the budget."""
    settings, n = job.settings, job.census.rows
    solved, m, k = _solved_rows(settings, n, plan), min(settings.n_centres, n), min(settings.n_neighbours, n)
    solver, needs = ridge_solver(settings, solved), []
    if plan.posterior == "exact":
        direct = exact_solver(settings, n) == "direct"
        size = 3 * 8 * n**2 if direct else _iterative_bytes(n, width) + 64 * min(BLOCK_ENTRIES, 256 * n)
        remedy = "Use solver='cg'." if direct else "Use posterior='vecchia' or 'nystrom', or fewer rows."
        needs.append((size, f"posterior='exact' on {n:,} rows", remedy))
    if solver != "nystrom":
        size = {"direct": 2 * 8 * solved**2, "falkon": 32 * solved * width}.get(solver, _iterative_bytes(solved, width))
        needs.append((size, f"solver={solver!r} on {solved:,} rows", "Use solver='nystrom'."))
    if plan.posterior in ("nystrom", "vecchia") or solver in ON_CENTRES:
        needs.append((8 * 8 * m**2, f"n_centres={settings.n_centres:,}", "Use fewer centres."))
    if plan.posterior == "vecchia":
        needs.append((64 * k**2 + 600 * k * min(QUERY_ROWS, n), f"n_neighbours={k:,}", "Use fewer neighbours."))
    blocks = 24 * min(n, 2 * BLOCK_ROWS) * (width + 30)
    needs.append((blocks, f"A block of rows with {width:,} coordinates", "Use fewer `features`, or more memory."))

    budget, limit = job.workspace.budget, settings.memory_limit
    for size, what, remedy in needs:
        if size > budget:
            room = f"{budget / 1e9:,.2f} GB is available" + (f" under memory_limit={limit!r}" if limit else "")
            raise MemoryError(f"{what} needs about {size / 1e9:,.2f} GB, but {room}. {remedy}")
    return blocks + max(size for size, _, _ in needs)


def check_room(job: Job, estimate: Estimate) -> None:
    if job.settings.memory_limit is not None and estimate.memory_bytes > job.workspace.budget:
        warn(
            f"The fit will keep what it can on disk, but with the libraries' own {LIBRARY_BYTES / 1e9:.2f} GB it needs "
            f"about {estimate.memory_bytes / 1e9:.2f} GB, above memory_limit={job.settings.memory_limit!r}."
        )
    folder = job.workspace.scratch.path.parent if estimate.on_disk else tempfile.gettempdir()
    if estimate.on_disk and (free := shutil.disk_usage(folder).free) < 0.7 * estimate.disk_bytes:
        raise OSError(
            f"The fit needs about {estimate.disk_bytes / 1e9:,.1f} GB of scratch space, but {folder} has "
            f"{free / 1e9:,.1f} GB free. Free space, or set `scratch_dir`."
        )


def _solved_rows(settings: Settings, n: int, plan: Plan) -> int:
    """Stage 1 alone ends on every row."""
    return n if plan.posterior is None else min(n, settings.max_round_rows or n)


def _iterative_bytes(n: int, width: int) -> int:
    """For whichever preconditioner takes the most."""
    return max(8 * 500 * n, 56 * lazy_rank(n) ** 2) + 16 * width * n


def _passes(settings: Settings, plan: Plan) -> int:
    """A sample takes two, and a solve one a step."""
    rounds = 2 if settings.max_round_rows else (settings.n_rounds + 1) * (_STEPS + 6)
    return 5 + rounds + {"vecchia": 16, "nystrom": 15, "exact": 5, None: _STEPS + 8}[plan.posterior]


def _core_seconds(settings: Settings, n: int, width: int, plan: Plan) -> float:
    r, m, solved = min(width, _DIRECTIONS), min(settings.n_centres, n), min(n, settings.max_round_rows or n)
    pair = 3 * r + 30  # operations for one kernel value
    centres = m / 2 if ridge_solver(settings, solved) in ON_CENTRES else solved
    flops = (settings.n_rounds + 1) * _STEPS * solved * centres * pair + 10 * min(n, 1_500) ** 3
    seconds = 4 * n * (width + 10) / _VALUES_READ
    if plan.posterior == "vecchia":
        indexed = n + 4 * min(n, settings.max_refine_rows or n)
        flops += 2 * n * m * pair + 2 * min(n, 5 * m) * m**2 + 6 * indexed * r * math.sqrt(n) / 10
        seconds += 3 * indexed * (r + 14) / _VALUES_READ + min(2 * n, 300_000) / _QUERIES
    elif plan.posterior == "nystrom":
        flops += 2 * n * m**2 + 10 * n * m * pair + 4 * min(n, 100_000) * m**2
    elif plan.posterior == "exact":
        flops += 3 * n**3 if exact_solver(settings, n) == "direct" else _STEPS * n**2 * pair
    else:
        flops += _STEPS * n * m * pair
    return seconds + flops / _FLOPS + (plan.posterior is not None) * _TRAINING_SECONDS * min(1, n / 10_000)
