"""What the heads on a GP share: a calibration, and learning from later rows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from scalerfm._conformal import (
    Adaptation,
    Calibration,
    Recent,
    RunningCoverage,
    Scored,
    Scores,
    on_a_grid,
)
from scalerfm._encoding import LEAST_ROWS, ClassTarget, CountTarget, Encoding, Target
from scalerfm._heads.base import Evidence, Head
from scalerfm._heads.held_out import HeldOut
from scalerfm._heads.level_gp import LevelRows
from scalerfm._heads.new_levels import NewLevels
from scalerfm._metric import Solve
from scalerfm._posteriors import (
    CentroidClasses,
    ClassPosterior,
    Posterior,
    PosteriorOptions,
    check_nearest,
    map_queries,
)
from scalerfm._runtime import Context
from scalerfm._tables import Batch, Vocabulary
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows, Shards

_MARGIN = 1.02  # on the threshold, or rows that are all equally novel could all be flagged


class Verdict(NamedTuple):
    """How a calibrated head fares on n rows with outcomes."""

    scored: Scored
    place: Array  # each row's calibration group
    covered: Array  # whether its 95% interval or set holds the outcome


class Expectation(NamedTuple):
    """What a head expects of n rows of a new level, as the last fields of `LevelRows`."""

    y: Array  # (n, m) standardised targets, or indicators
    expected: Array  # (n, m)
    spread: Array
    novelty: Array  # in units of its threshold


@dataclass(frozen=True, kw_only=True)
class GPHead(Head):
    two_sided: ClassVar[bool]  # whether a score can be too low, as in an interval and not in a set
    is_balanced: ClassVar[bool] = False  # whether the fit gives its rows the total that they have

    posterior: Posterior | ClassPosterior | CentroidClasses
    calibration: Calibration | None = None
    # From the first `observe` on.
    adaptation: Adaptation | None = None
    running_coverage: RunningCoverage | None = None
    # From added rows.
    recent: Recent | None = None
    unwidened: tuple[Scores, ...] = ()  # pooled and by group, if `update` has widened them
    new_levels: tuple[NewLevels, ...] = ()

    @property
    @abstractmethod
    def target(self) -> Target | ClassTarget | CountTarget: ...

    @abstractmethod
    def score(self, batch: Batch, products: Products, evidence: Evidence | None = None) -> Scored:
        """What the conformal step ranks. The batch must hold `columns` and the targets."""

    @abstractmethod
    def verdict(self, batch: Batch, products: Products) -> Verdict: ...

    @abstractmethod
    def recent_of(self, batch: Batch, call: int, products: Products) -> tuple[Recent, Array]:
        """What an update keeps of how the head fared on these rows, and which of them lie far out."""

    @abstractmethod
    def expectation(self, batch: Batch, products: Products) -> Expectation: ...

    @abstractmethod
    def learn_levels(self, levels: NewLevels, added: LevelRows) -> NewLevels:
        """The new levels of one column, with these rows among theirs."""

    @abstractmethod
    def held_targets(self, near: Rows) -> Array:
        """The targets of rows that the posterior holds, as the user gave them."""

    @abstractmethod
    def level_targets(self, near: LevelRows) -> Array:
        """Likewise for rows of new levels."""

    def check_neighbours(self, k: int) -> None:
        """Refuse, unless the posterior can show so many."""
        check_nearest(self.posterior, k)

    def extended(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """Conditioned on more encoded rows as well, with the same hyperparameters."""
        return replace(self, posterior=moved(self.posterior.extend(shards, options, context), HOST))

    def refitted(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """Conditioned on other encoded rows, with the same hyperparameters."""
        return replace(self, posterior=self.posterior.refit(shards, options, context))

    def followed(
        self, recent: Recent, is_stream: bool, batches: Shards[Batch], products: Products
    ) -> tuple[Self, float]:
        """With a mean that has followed any jump that the last call's rows show, and the jump's size.

        ``recent`` ends with a sample of those rows, and ``batches`` has them all.
        """
        return self, 0.0

    def admitting(self, batches: Shards[Batch], targets: Shards[Batch], seed: int) -> Self:
        """Knowing the placeholders among these rows, and taking their real extremes as real."""
        return self

    @property
    def offset_value(self) -> float:
        """What jumps in the target since the fit add to every standardised mean."""
        return 0.0

    @property
    def shared_variance(self) -> float:
        """The error of those jumps, which all rows share, over a row's variance."""
        return 0.0

    @property
    def has_trees(self) -> bool:
        return self.posterior.has_trees

    def calibrated(self, calibration: Calibration | None) -> Self:
        """With a fresh calibration or none, and without all that rested on the last one."""
        if calibration is not None and not self.holds_rows:
            calibration = on_a_grid(calibration, LEAST_ROWS, self.two_sided)
        return replace(
            self,
            calibration=calibration and calibration.with_sharing_of(self.calibration),
            adaptation=None,
            running_coverage=None,
            recent=None,
            unwidened=(),
        )

    def rolling_evidence(self, held_out: HeldOut[Self]) -> Callable[[Batch], Evidence | None]:
        """Gives each row's evidence from all that was known a horizon before it, if the posterior can."""
        table, context = held_out.table, held_out.context
        products = context.products
        horizon = table.splitter.horizon
        encode = Encoding.of(table, held_out.split, self.encoder, self.target, context)
        everything = table.batches.map(self.target.plausible).map(encode)
        if horizon is None or (rolling := self.posterior.rolling(everything, context)) is None:
            return lambda _: None

        @torch.no_grad()
        def from_the_past(rows: Rows) -> Any:
            return rolling.leave_one_out(products, rows, horizon.cutoffs(rows))

        def evidence(batch: Batch) -> Evidence:
            rows = encode(batch)
            answers = map_queries(rolling, products, rows, from_the_past) if len(rows) else None
            return Evidence(rows, answers)

        return evidence

    @property
    def solves(self) -> tuple[Solve, ...]:
        return self.schema.solves + self.posterior.solves

    @property
    def columns(self) -> list[str]:
        if self.calibration is None or self.calibration.by is None:
            return self.encoder.inputs
        return [*self.encoder.inputs, self.calibration.by]

    @property
    def posterior_name(self) -> str:
        return self.posterior.name

    @property
    def holds_rows(self) -> bool:
        return self.posterior.holds_rows

    def without_rows(self) -> Self:
        """Without what only the fit needed of single rows. Its predictions stay the same."""
        schema = replace(self.schema, encoder=self.encoder.for_new_rows())
        return replace(self, schema=schema, posterior=self.posterior.without_rows())

    @property
    def index_files(self) -> list[Path]:
        return [] if (file := self.posterior.index_file) is None else [file]

    @property
    def is_rough(self) -> bool:
        """Trees and the local GP have small jumps."""
        return super().is_rough or self.posterior_name == "vecchia" or self.has_trees

    def placed(self, batch: Batch) -> dict[str, Array]:
        return {each.column.name: each.find(batch)[0] for each in self.new_levels}

    @cached_property
    def notices(self) -> set[str]:
        """What this process has been told of the head already."""
        return set()

    def _is_far_out(self, novelty: Array, threshold: float) -> Array:
        among_held_out = 1.0 if self.calibration is None else self.calibration.novelty_threshold
        # Halfway to the prior's novelty, a row is far out whatever the calibration rows did.
        halfway = (1 + 1 / threshold) / 2
        return np.asarray(novelty / threshold > min(_MARGIN * among_held_out, halfway) + 1e-6)


def groups_in(calibration: Calibration | None, batch: Batch) -> Array:
    """Each row's place among the calibration's groups, or -1."""
    if calibration is None or (by := calibration.by) is None:
        return np.full(len(batch), -1)
    known = Vocabulary(calibration.labels)
    return calibration.place(known.labels(batch.columns[by], f"column {by!r}"))
