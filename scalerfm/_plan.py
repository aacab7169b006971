"""What "auto" means for a table of a given size, and whether the fit will fit in memory."""

from dataclasses import dataclass
from typing import Self

from scalerfm._data.splits import Split
from scalerfm._job import Job
from scalerfm._memory import require_memory
from scalerfm._posteriors.base import QUERY_ROWS
from scalerfm._ridge import solves_directly
from scalerfm._settings import Settings

_SMALL_ROWS = 2_000  # up to here the posterior is exact, and calibration is by cross-fitting
_FOLDS = 5
_CALIBRATION_SHARE = 0.1


@dataclass(frozen=True)
class Plan:
    posterior: str
    split: Split
    calibrates: bool
    folds: list[Split]  # for cross-fitting, and otherwise empty

    @classmethod
    def of(cls, job: Job) -> Self:
        settings, small = job.settings, job.census.rows <= _SMALL_ROWS
        posterior = ("exact" if small else "vecchia") if settings.posterior == "auto" else settings.posterior
        check_matrices(settings, job.census.rows, posterior)
        tune = (
            (settings.form != "fixed" and (settings.select_round or settings.refine))
            or posterior == "vecchia"
            or settings.noise == "varying"
            or settings.calibration in ("sharp", "sharp-gp")
        )
        fraction = 0 if settings.calibration is None else settings.calibration_fraction
        if fraction == "auto" and small and not job.notes.order_by:
            return cls(posterior, job.hold_out(0, tune), True, job.folds(_FOLDS, tune))
        share = _CALIBRATION_SHARE if fraction == "auto" else float(fraction)
        return cls(posterior, job.hold_out(share, tune), share > 0, [])


def check_matrices(settings: Settings, n_rows: int, posterior: str | None) -> None:
    """Refuse a dense matrix that is too large. ``posterior=None`` is stage 1 alone, which ends on every row."""
    limit, solved = (
        settings.memory_limit,
        n_rows if posterior is None else min(n_rows, settings.max_round_rows or n_rows),
    )
    if posterior == "exact":
        remedy = "Use posterior='vecchia' or 'nystrom', or fewer rows."
        require_memory(3 * 8 * n_rows**2, limit, f"posterior='exact' on {n_rows:,} rows", remedy)
    if solves_directly(settings, solved):
        require_memory(2 * 8 * solved**2, limit, f"solver='direct' on {solved:,} rows", "Use solver='nystrom'.")
    if posterior in ("nystrom", "vecchia") or not solves_directly(settings, solved):
        centres = min(settings.n_centres, n_rows)
        require_memory(6 * 8 * centres**2, limit, f"n_centres={settings.n_centres:,}", "Use fewer centres.")
    if posterior == "vecchia":
        k = min(settings.n_neighbours, n_rows)
        require_memory(
            64 * k**2 + 600 * k * min(QUERY_ROWS, n_rows), limit, f"n_neighbours={k:,}", "Use fewer neighbours."
        )


def check_rows(settings: Settings, n_rows: int, width: int, posterior: str | None) -> None:
    """Refuse a table whose encoded rows, and the copies that an index makes of them, are too large."""
    needed = n_rows * (4 * width + 56) * (4 if posterior == "vecchia" else 2)
    what = f"Holding {n_rows:,} rows of {width:,} coordinates"
    require_memory(needed, settings.memory_limit, what, "Use fewer rows or `features`, or more memory.")
