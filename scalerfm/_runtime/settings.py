"""An estimator's parameters, checked once and frozen for the length of a fit."""

import datetime
import math
import numbers
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch

from scalerfm._runtime.memory import parse_size
from scalerfm._runtime.progress import Progress
from scalerfm_solvers._kernels import BACKENDS, HOST_RATES, KERNELS, Products, Rates, device_rates
from scalerfm_solvers._linear import PRECONDITIONERS
from scalerfm_solvers._machine import device_names
from scalerfm_solvers._shards import IN_MEMORY, Runner

CHOICES: dict[str, tuple[str | None, ...]] = {
    "kernel": KERNELS,
    "feature_matrix": ("full", "diagonal", "identity"),
    "solver": ("auto", "direct", "nystrom", "cg", "eigenpro", "falkon"),
    "preconditioner": ("auto", *PRECONDITIONERS),
    "posterior": ("auto", "exact", "nystrom", "vecchia"),
    "variance": ("auto", "solve", "bound"),
    "noise": ("varying", "constant"),
    "calibration": ("sharp", "sharp-gp", "scaled", "residual", None),
    "target_transform": (None, "log", "log1p"),
    "backend": BACKENDS,
}
_FLAGS = ("tame_outliers", "select_round", "centre_gradients", "refine")
_COUNTS = {"n_rounds": 0, "n_centres": 1, "n_neighbours": 1, "max_steps": 1}
ROW_CAPS = ("max_round_rows", "max_global_rows", "max_refine_rows", "max_tuning_rows", "max_calibration_rows")

# These say where and how a fit runs, so they may change when it resumes.
EXECUTION = ("backend", "device", "memory_limit", "client", "scratch_dir", "checkpoint_dir", "n_jobs", "verbose")
_MOST = {"n_centres": 50_000, "n_neighbours": 1_024}

T = TypeVar("T")


class Resume(Protocol):
    """Gives a stage's result: the one that an earlier run saved, or else a new one."""

    def __call__(self, stage: str, compute: Callable[[], T]) -> T: ...


def afresh(stage: str, compute: Callable[[], T]) -> T:
    return compute()


@dataclass(frozen=True)
class Settings:
    """The parameters of `RFMGPRegressor`. The defaults here fill in those that `RFMRegressor` lacks."""

    features: Any
    categorical_features: Any
    tame_outliers: bool
    kernel: str
    feature_matrix: Any
    solver: str
    preconditioner: str
    n_rounds: int
    select_round: bool
    lengthscale: float | str
    ridge: float | str
    metric_ridge: float
    centre_gradients: bool
    n_centres: int
    tolerance: float
    max_steps: int
    max_round_rows: int | None
    max_tuning_rows: int | None
    backend: str
    device: Any
    memory_limit: str | int | None
    scratch_dir: Any
    checkpoint_dir: Any
    n_jobs: int | None
    random_state: int
    verbose: int | None
    posterior: str = "auto"
    variance: str = "auto"
    refine: bool = False
    noise: str = "constant"
    calibration: str | None = None
    calibration_fraction: float | str = "auto"
    order_by: Any = None
    horizon: Any = None
    target_transform: str | None = None
    target_bounds: Any = None
    n_neighbours: int = 1
    max_global_rows: int | None = None
    max_refine_rows: int | None = None
    max_calibration_rows: int | None = None
    runner: Runner = IN_MEMORY
    resume: Resume = afresh
    rates: Rates = HOST_RATES  # of the device that does the work, which may be a worker's

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if name == "feature_matrix" and not isinstance(value, str | None):
                check_matrix(value)
            else:
                self._expect(name, isinstance(value, str | None) and value in choices, f"one of {choices}")
        for name in _FLAGS:
            self._expect(name, isinstance(getattr(self, name), bool | np.bool_), "True or False")
        for name, least in _COUNTS.items():
            self._expect(name, _is_count(getattr(self, name), least), f"a whole number, {least} or more")
        for name, most in _MOST.items():
            self._expect(name, getattr(self, name) <= most, f"at most {most:,}")
        for name in ("scratch_dir", "checkpoint_dir"):
            self._expect(name, isinstance(getattr(self, name), str | os.PathLike | None), "None or a folder's path")
        self._expect(
            "variance", self.variance == "auto" or self.posterior == "exact", "'auto', unless posterior='exact'"
        )
        for name in ROW_CAPS:
            value = getattr(self, name)
            self._expect(name, value is None or _is_count(value, 1), "a positive whole number, or None for no cap")
        for name in ("lengthscale", "ridge"):
            self._expect(name, _is_auto_or_between(getattr(self, name), math.inf), "'auto' or a positive number")
        valid = self.calibration_fraction == 0 or _is_auto_or_between(self.calibration_fraction, 1)
        self._expect("calibration_fraction", valid, "'auto', or at least 0 and below 1")
        self._expect("tolerance", _is_between(self.tolerance, 1), "a number between 0 and 1")
        self._expect("metric_ridge", self.metric_ridge == 0 or _is_between(self.metric_ridge, math.inf), "0 or more")
        self._expect("target_bounds", _are_bounds(self.target_bounds), "None or (low, high), where either may be None")
        self._expect("horizon", self.horizon is None or bool(self.time_columns), "None, unless order_by names the time")
        self._expect(
            "horizon", self.horizon is None or _is_between(self.span, math.inf), "a positive number or timedelta"
        )
        parse_size(self.memory_limit)

    def _expect(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"{name}={getattr(self, name)!r} is not valid. It must be {expected}.")

    @property
    def products(self) -> Products:
        return Products(self.kernel, self.backend, device_names(self.device))

    @property
    def progress(self) -> Progress:
        return Progress(self.verbose)

    @property
    def form(self) -> str:
        """What may be learned of the metric: "full", "diagonal", or nothing but its size ("fixed")."""
        learned = isinstance(self.feature_matrix, str) and self.feature_matrix != "identity"
        return str(self.feature_matrix) if learned else "fixed"

    @property
    def time_columns(self) -> tuple[str, ...]:
        if self.order_by is None:
            return ()
        return (self.order_by,) if isinstance(self.order_by, str) else tuple(self.order_by)

    @property
    def blind_spread(self) -> bool:
        """For the future, the neighbours' own errors say more of the spread than the row's coordinates do."""
        return bool(self.time_columns) and self.posterior == "vecchia"

    @property
    def span(self) -> Any:
        """The horizon in the time's own units, which for timestamps are seconds."""
        if isinstance(self.horizon, datetime.timedelta):
            return self.horizon.total_seconds()
        return self.horizon / np.timedelta64(1, "s") if isinstance(self.horizon, np.timedelta64) else self.horizon

    def running_on(self, runner: Runner) -> Self:
        """Fails now if a device or the back end cannot be used there."""
        return replace(self, runner=runner, rates=runner.call(partial(device_rates, self.products)))

    def on_a_worker(self, work: Callable[[Self], T]) -> T:
        """Run a stage that needs only a sample on one worker, whose hardware the driver may lack."""
        if not self.runner.remote:
            return work(self)
        quiet = replace(self, verbose=0, resume=afresh)
        return self.runner.call(lambda: work(quiet))

    def seed(self, purpose: str) -> int:
        """Independent seeds, so that no two random choices are correlated through the hash."""
        return self.random_state << 32 | zlib.crc32(purpose.encode())

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.random_state ^ zlib.crc32(purpose.encode()))


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def _is_between(value: Any, high: float) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < high


def _is_auto_or_between(value: Any, high: float) -> bool:
    return value == "auto" if isinstance(value, str) else _is_between(value, high)


def _are_bounds(bounds: Any) -> bool:
    if bounds is None:
        return True
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        return False
    low, high = -math.inf if bounds[0] is None else bounds[0], math.inf if bounds[1] is None else bounds[1]
    return isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and float(low) < float(high)


def check_matrix(given: Any) -> None:
    matrix = np.asarray(given, np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not np.isfinite(matrix).all() or not matrix.any():
        raise ValueError(f"feature_matrix must be square, finite and not zero. Got an array of shape {matrix.shape}.")
    slack = 1e-6 * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > slack or np.linalg.eigvalsh(matrix)[0] < -slack:
        raise ValueError("feature_matrix must be symmetric and positive semi-definite, as a fitted feature_matrix_ is.")
