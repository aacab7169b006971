"""What every head does: it is fitted to one output, and turns rows into that output's prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from scalerfm._encoding import Encoder, Training
from scalerfm._heads.held_out import HeldOut
from scalerfm._metric import Metric, MetricOptions, Solve, learn_metric
from scalerfm._posteriors import PosteriorOptions, SharedGP
from scalerfm._runtime import Context
from scalerfm._setup import Schema, Setup
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, Transient
from scalerfm_solvers._shards import Rows


class Output(NamedTuple):
    """One output's encoded rows and learned metric, to which a head is fitted."""

    setup: Setup
    encoder: Encoder
    training: Training
    metric: Metric

    def schema(self, context: Context) -> Schema:
        setup, encoder, training, metric = self
        seed = context.seed("sample")
        return Schema.of(setup.table, encoder, setup.one_target, metric, training, seed)


class Evidence(NamedTuple):
    """A batch's encoded rows, and the GP's answers for them if the caller has found those already."""

    rows: Rows
    answers: Any = None  # as the head's own posterior would give them

    def at(self, rows: Tensor) -> "Evidence":
        return Evidence(self.rows[rows], None if self.answers is None else self.answers[rows])


@dataclass(frozen=True)
class Predicted:
    """What any head says of n rows. A head's own prediction adds what its kind of target needs."""

    mean: Array  # (n,) in the target's units, or (n, classes) probabilities
    far_out: Array  # whether a row is further from the training rows than the calibration rows were
    lacking: dict[str, Array]  # for each column, the rows that lack a value which matters

    @property
    def incomplete(self) -> Array:
        return np.asarray(np.any([np.zeros_like(self.far_out), *self.lacking.values()], axis=0))

    @property
    def extrapolating(self) -> Array:
        """Which rows are less sure than the calibration says."""
        return np.asarray(self.far_out | self.incomplete)


@dataclass(frozen=True, kw_only=True)
class Head(Transient, ABC):
    """The fitted model of one output.

    A new kind of target writes the abstract methods, and those of `GPHead` if it is calibrated.
    The driver in `_fit/pipeline.py` calls the fitting methods in the order in which they stand here.
    """

    takes_exposure: ClassVar[bool] = False  # whether the mean is a rate times each row's exposure

    schema: Schema
    kernel: str

    @staticmethod
    def learn_metric(training: Training, options: MetricOptions, context: Context) -> Metric:
        return learn_metric(training, options, context)

    @classmethod
    @abstractmethod
    def fit(cls, output: Output, context: Context) -> Self:
        """Every stage between the metric and the conformal step. None of them sees a calibration row."""

    @classmethod
    def fit_together(
        cls, outputs: Sequence[Output], training: Training, context: Context
    ) -> tuple[SharedGP | None, list[Self]]:
        """One local GP for outputs that share a metric, and their heads without its parts.

        ``training`` has those outputs alone. By default there is no such GP, and each is fitted apart.
        """
        return None, []

    def settle(self, options: PosteriorOptions) -> PosteriorOptions:
        """With those of this head's choices that a short table's folds take over."""
        return options

    def jackknifed(self, fold: HeldOut[Self], setup: Setup) -> Self:
        """A fold's head, as it should be to score the fold's own rows."""
        return self

    def fold_corrections(self, folds: list[HeldOut[Self]]) -> list[dict[str, Any]]:
        """The fields to replace in this head and then in each fold's, so that their scores share a scale."""
        return [{}] * (1 + len(folds))

    def with_doubts(self, trials: list[HeldOut[Self]], setup: Setup, context: Context) -> Self:
        """Knowing how much less sure it is of a row that lacks a value."""
        return self

    @abstractmethod
    def predict(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> Predicted:
        """The batch must hold `columns`."""

    @abstractmethod
    def means(self, rows: Rows, products: Products) -> Array:
        """The mean of `predict`, for encoded rows that lack no value, over an exposure of 1."""

    @property
    @abstractmethod
    def solves(self) -> tuple[Solve, ...]: ...

    @property
    def for_means(self) -> Self:
        """With the same means, and whatever else it predicts left rough and cheap."""
        return self

    @property
    def encoder(self) -> Encoder:
        return self.schema.encoder

    @property
    def columns(self) -> list[str]:
        """Those that a prediction reads."""
        return self.encoder.inputs

    @property
    def labels(self) -> list[str] | None:
        """Of the mean's second axis, if it has one."""
        return None

    @property
    def posterior_name(self) -> str | None:
        return None

    @property
    def holds_rows(self) -> bool:
        """Whether it stores any training row. Centres that were drawn from the table count."""
        return True

    @property
    def index_files(self) -> list[Path]:
        """Those that must last as long as the head."""
        return []

    @property
    def is_rough(self) -> bool:
        """Whether the mean has kinks or jumps. The Laplace kernel has a kink at every row."""
        return self.kernel == "laplace"

    def placed(self, batch: Batch) -> dict[str, Array]:
        """For each column, the rows whose level came after the fit and has been learned since."""
        return {}
