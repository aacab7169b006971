"""The options of a whole fit, of which each stage gets only its own."""

import os
from dataclasses import dataclass
from typing import Any

from scalerfm._encoding import EncodingOptions, SplitOptions
from scalerfm._metric import MetricOptions
from scalerfm._posteriors import PosteriorOptions
from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class SpreadOptions:
    varying_noise: bool
    quantiles: str  # "sharp", "sharp-gp", "scaled" or "residual"
    effort: str = "balanced"
    gap_rows: int = 1_536  # that are predicted from each thin sample: enough for four inputs
    # A variance in a gap narrows only to this many times what those rows need.
    gap_margin: float = 1.5

    @property
    def learns(self) -> bool:
        return self.varying_noise or self.quantiles in ("sharp", "sharp-gp")


@dataclass(frozen=True)
class SharingOptions:
    """When one of several outputs shares the others' metric and neighbours."""

    least_known: float = (
        0.5  # of the rows, or too few of a query's neighbours would have the output
    )
    least_complete: float = 0.25  # of the rows, since only those with every output teach the metric
    own_error: float = 0.9  # over the error in the shared metric. A smaller gain is not worth a fit


@dataclass(frozen=True)
class CheckpointOptions:
    folder: str | os.PathLike[str]
    parameters: dict[str, Any]  # those that must not change before the fit resumes


@dataclass(frozen=True)
class FitOptions:
    encoding: EncodingOptions
    split: SplitOptions
    metric: MetricOptions
    posterior: PosteriorOptions | None  # None stops at stage 1, for a point model
    spread: SpreadOptions
    calibration_share: float | None  # None chooses by the table's size
    checkpoint: CheckpointOptions | None
    sharing: SharingOptions = SharingOptions()
    log_class_weights: Array | None = None  # of a classifier, once its classes are known
    # These are predicted a second time. More would slow the fit, and so many give an RMSE to 1 or 2%.
    max_report_rows: int = 5_000
