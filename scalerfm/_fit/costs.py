"""What a fit will take in memory, disk and time, known before it starts."""

import math
import shutil
import tempfile
from dataclasses import dataclass
from typing import NamedTuple, Self

from scalerfm._encoding import TrainingTable
from scalerfm._fit.plan import Plan
from scalerfm._metric import ON_CENTRES, ridge_solver
from scalerfm._posteriors import BLOCK_ENTRIES, QUERY_ROWS, exact_solver
from scalerfm._runtime import LIBRARY_BYTES, Settings
from scalerfm_solvers._kernels import Rates
from scalerfm_solvers._linear import lazy_rank
from scalerfm_solvers._machine import warn
from scalerfm_solvers._neighbours import TritonSearcher
from scalerfm_solvers._shards import BLOCK_ROWS

_DIRECTIONS = 32  # that a refined metric keeps
_STEPS = 25  # of a typical iterative solve
# One core's rates, which docs/scaling.md checks against measured fits.
_FLOPS, _VALUES_READ, _QUERIES = 6e10, 1.5e7, 9e3
_TRAINING_SECONDS = 8.0  # the minibatch steps of refinement and of the spread
_CARD_TRAINING_SECONDS = 1.0  # 100,000 launches, at a nominal 10 µs each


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
    seconds: float  # on the cores, or the cards, that the fit would use

    @classmethod
    def of(cls, job: TrainingTable, plan: Plan, width: int) -> Self:
        settings, n = job.settings, job.census.rows
        row, record = 4 * width + 64, 4 * min(width, _DIRECTIONS) + 56
        held = n * (row + {"vecchia": 3 * record, "exact": 0}.get(plan.posterior or "", row))
        working = LIBRARY_BYTES + working_bytes(job, plan, width)
        on_disk = job.workspace.runner.remote or (working + held > job.workspace.budget and n > BLOCK_ROWS)
        # On disk, the index is built from as many rows at a time as the budget allows.
        memory = min(working + held, max(working, job.workspace.budget)) if on_disk else working + held
        solver = ridge_solver(settings, _solved_rows(settings, n, plan))
        seconds = _Work.of(settings, n, width, plan).seconds(settings.rates, job.workspace.runner.cores)
        seconds *= 1 + len(plan.folds)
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


def working_bytes(job: TrainingTable, plan: Plan, width: int) -> float:
    """The host's memory that cannot go to disk. Refuses a setting that exceeds the budget, or the card."""
    settings, n, rates = job.settings, job.census.rows, job.settings.rates
    solved, m, k = _solved_rows(settings, n, plan), min(settings.n_centres, n), min(settings.n_neighbours, n)
    solver, on_device, on_host = ridge_solver(settings, solved), list[_Need](), list[_Need]()
    if plan.posterior == "exact":
        direct = exact_solver(settings, n) == "direct"
        size = 3 * 8 * n**2 if direct else _iterative_bytes(n, width, rates) + 64 * min(BLOCK_ENTRIES, 256 * n)
        remedy = "Use solver='cg'." if direct else "Use posterior='vecchia' or 'nystrom', or fewer rows."
        on_device.append(_Need(size, f"posterior='exact' on {n:,} rows", remedy))
    if solver != "nystrom":
        sizes = {"direct": 2 * 8 * solved**2, "falkon": 32 * solved * width}
        size = sizes.get(solver, _iterative_bytes(solved, width, rates))
        need = _Need(size, f"solver={solver!r} on {solved:,} rows", "Use solver='nystrom'.")
        (on_host if solver == "falkon" else on_device).append(need)
    if plan.posterior in ("nystrom", "vecchia") or solver in ON_CENTRES:
        on_device.append(_Need(8 * 8 * m**2, f"n_centres={settings.n_centres:,}", "Use fewer centres."))
    if plan.posterior == "vecchia":
        size = 64 * k**2 + 600 * k * min(QUERY_ROWS, n)
        on_device.append(_Need(size, f"n_neighbours={k:,}", "Use fewer neighbours."))
    blocks = 24 * min(n, 2 * BLOCK_ROWS) * (width + 30)
    on_host.append(
        _Need(blocks, f"A block of rows with {width:,} coordinates", "Use fewer `features`, or more memory.")
    )

    if rates.card_bytes is None:
        on_host = on_device + on_host
    else:
        _require(on_device, rates.card_bytes, "on the card")
    limit = settings.memory_limit
    _require(on_host, job.workspace.budget, f"under memory_limit={limit!r}" if limit else "")
    return blocks + max(need.size for need in on_host)


class _Need(NamedTuple):
    size: float
    what: str
    remedy: str


def _require(needs: list[_Need], available: float, where: str) -> None:
    room = f"{available / 1e9:,.2f} GB is available {where}".rstrip()
    for size, what, remedy in needs:
        if size > available:
            raise MemoryError(f"{what} needs about {size / 1e9:,.2f} GB, but {room}. {remedy}")


def check_room(job: TrainingTable, estimate: Estimate) -> None:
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


def _iterative_bytes(n: int, width: int, rates: Rates) -> int:
    """For whichever preconditioner takes the most."""
    return max(8 * 500 * n, 56 * lazy_rank(n, rates) ** 2) + 16 * width * n


def _passes(settings: Settings, plan: Plan) -> int:
    """A sample takes two, and a solve one a step."""
    rounds = 2 if settings.max_round_rows else (settings.n_rounds + 1) * (_STEPS + 6)
    return 5 + rounds + {"vecchia": 16, "nystrom": 15, "exact": 5, None: _STEPS + 8}[plan.posterior]


@dataclass
class _Work:
    """Of one fit, by what limits it."""

    directions: int
    pairs: float  # kernel values in lazy products
    flops: float  # of dense algebra
    values_read: float  # always by the host's cores
    training: float  # the share of the minibatch steps that a long table takes
    index_seconds: float = 0.0  # of one core, for each row that is indexed
    indexed: float = 0.0  # rows, in the index that is kept
    pooled: float = 0.0  # rows, in refinement's indexes, which a card does not need
    queries: float = 0.0

    @classmethod
    def of(cls, settings: Settings, n: int, width: int, plan: Plan) -> Self:
        r, m, solved = min(width, _DIRECTIONS), min(settings.n_centres, n), min(n, settings.max_round_rows or n)
        centres = m / 2 if ridge_solver(settings, solved) in ON_CENTRES else solved
        work = cls(
            directions=r,
            pairs=(settings.n_rounds + 1) * _STEPS * solved * centres,
            flops=10 * min(n, 1_500) ** 3,
            values_read=4 * n * (width + 10),
            training=(plan.posterior is not None) * min(1, n / 10_000),
        )
        if plan.posterior == "vecchia":
            work.pairs += 2 * n * m
            work.flops += 2 * min(n, 5 * m) * m**2
            work.index_seconds = 0.6 * r * math.sqrt(n) / _FLOPS + 3 * (r + 14) / _VALUES_READ
            work.indexed, work.pooled = n, 4 * min(n, settings.max_refine_rows or n)
            work.queries = min(2 * n, 300_000)
        elif plan.posterior == "nystrom":
            work.pairs += 10 * n * m
            work.flops += 2 * n * m**2 + 4 * min(n, 100_000) * m**2
        elif plan.posterior is None:
            work.pairs += _STEPS * n * m
        elif exact_solver(settings, n) == "direct":
            work.flops += 3 * n**3
        else:
            work.pairs += _STEPS * n**2
        return work

    def seconds(self, rates: Rates, cores: int) -> float:
        by_one_core = self.values_read / _VALUES_READ + self.indexed * self.index_seconds
        if rates.searched_pairs is not None:
            searched = self.queries * min(self.indexed, TritonSearcher.exact_rows) / rates.searched_pairs
            on_card = self.pairs / rates.pairs + self.flops / rates.flops + searched
            return float(by_one_core / cores**0.8 + on_card + self.training * _CARD_TRAINING_SECONDS)
        flops = self.flops + self.pairs * (3 * self.directions + 30)  # operations for one kernel value
        by_one_core += flops / _FLOPS + self.pooled * self.index_seconds + self.queries / _QUERIES
        return float((by_one_core + self.training * _TRAINING_SECONDS) / cores**0.8)
