"""What "auto" means for a table of a given size."""

from dataclasses import dataclass
from typing import Self

from scalerfm._encoding import Split, TrainingTable

_SMALL_ROWS = 2_000  # up to here the posterior is exact, and calibration is by cross-fitting
_FOLDS = 5
_CALIBRATION_SHARE = 0.1


@dataclass(frozen=True)
class Plan:
    posterior: str | None  # None is stage 1 alone
    split: Split
    calibrates: bool
    folds: list[Split]  # for cross-fitting, and otherwise empty

    @classmethod
    def of(cls, job: TrainingTable) -> Self:
        settings, small = job.settings, job.census.rows <= _SMALL_ROWS
        posterior = ("exact" if small else "vecchia") if settings.posterior == "auto" else settings.posterior
        tune = (
            (settings.form != "fixed" and (settings.select_round or settings.refine))
            or posterior == "vecchia"
            or settings.noise == "varying"
            or settings.calibration in ("sharp", "sharp-gp")
        )
        fraction = 0 if settings.calibration is None else settings.calibration_fraction
        if fraction == "auto" and small and not job.roles.order_by:
            return cls(posterior, job.hold_out(0, tune), True, job.folds(_FOLDS, tune))
        share = _CALIBRATION_SHARE if fraction == "auto" else float(fraction)
        return cls(posterior, job.hold_out(share, tune), share > 0, [])

    @classmethod
    def of_point_model(cls, job: TrainingTable) -> Self:
        return cls(None, job.hold_out(0, tune=job.settings.select_round and job.settings.form != "fixed"), False, [])
