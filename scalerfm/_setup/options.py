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

    @property
    def learns(self) -> bool:
        return self.varying_noise or self.quantiles in ("sharp", "sharp-gp")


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
    log_class_weights: Array | None = None  # of a classifier, once its classes are known
