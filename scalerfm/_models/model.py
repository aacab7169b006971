"""The fitted model of any estimator: a head for each output, of which some may share one local GP."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch

from scalerfm._conformal import Calibration, Scored, on_a_grid
from scalerfm._encoding import LEAST_ROWS, AnyTarget, Encoder, SeveralTargets, Sketch, Trend
from scalerfm._heads import Evidence, GPHead, Head, groups_in
from scalerfm._metric import Solve
from scalerfm._models.several import SeveralPredictions, joint_scores
from scalerfm._posteriors import PosteriorOptions, SharedGP, map_queries
from scalerfm._runtime import Context
from scalerfm._setup import Schema
from scalerfm._tables import Batch, Roles, Source
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Transient, moved
from scalerfm_solvers._shards import Rows, Shards

H = TypeVar("H", bound=Head, covariant=True)
G = TypeVar("G", bound=GPHead)


@dataclass(frozen=True)
class Model(Transient, Generic[H]):
    """A model of one output has no names, and its targets and predictions have no axis of outputs."""

    parts: tuple[H, ...]  # the heads, of which those that share a GP lack its parts: see `heads`
    names: tuple[str, ...] = ()
    shared: SharedGP | None = None
    sharing: tuple[int, ...] = ()  # the places of the outputs that it holds
    joint: Calibration | None = None  # of all the outputs at once
    sketch: Sketch | None = None  # of the rows that the model was fitted to
    report: Any = None  # on the fit's held-out rows, of a type from `_reports`

    @cached_property
    def heads(self) -> tuple[H, ...]:
        """Each can be used alone. The shared GP is stored, moved and sent to workers only once."""
        heads: list[Any] = list(self.parts)
        for within, place in enumerate(self.sharing):
            assert self.shared is not None
            posterior = self.shared.output(within, heads[place].posterior)
            heads[place] = replace(heads[place], posterior=posterior)
        return tuple(heads)

    def with_heads(self, heads: Sequence[H]) -> Self:
        """With these in place of `heads`. Any that shares a GP must still look at the same one."""
        parts: list[Any] = list(heads)
        for place in self.sharing:
            parts[place] = replace(
                parts[place], posterior=SharedGP.detached(parts[place].posterior)
            )
        return replace(self, parts=tuple(parts))

    def output(self, place: int) -> "Model[H]":
        """Without the sketch, whose keys are of all the outputs."""
        report = None if self.report is None else self.report.by_output.get(self.names[place])
        return Model((self.heads[place],), report=report)

    @cached_property
    def schema(self) -> Schema:
        """What the outputs share. Of several, each head's own has its target and its trend."""
        schemas = [head.schema for head in self.parts]
        return Schema.shared_by(schemas) if self.names else schemas[0]

    @property
    def encoder(self) -> Encoder:
        """For rows that have the targets of all the outputs."""
        if not self.names:
            return self.schema.encoder
        trend = Trend.stacked([head.encoder.trend for head in self.parts])
        return replace(self.schema.encoder, trend=trend)

    @property
    def target(self: "Model[GPHead]") -> AnyTarget:
        if not self.names:
            return self.parts[0].target
        return SeveralTargets(self.names, tuple(head.schema.target for head in self.parts))

    @cached_property
    def kernel(self) -> str:
        """The shared GP's, or else the commonest."""
        kernels = [self.parts[place].kernel for place in self.sharing or range(len(self.parts))]
        return Counter(kernels).most_common(1)[0][0]

    @property
    def posterior_name(self) -> str | None:
        return self.parts[0].posterior_name

    @property
    def holds_rows(self) -> bool:
        return any(head.holds_rows for head in self.parts)

    @property
    def columns(self) -> list[str]:
        """Those that a prediction reads."""
        return self.parts[0].columns

    @property
    def solves(self) -> tuple[Solve, ...]:
        return tuple(dict.fromkeys(solve for head in self.heads for solve in head.solves))

    @property
    def index_files(self) -> list[Path]:
        return [file for head in self.heads for file in head.index_files]

    @cached_property
    def for_means(self) -> Self:
        return self.with_heads([head.for_means for head in self.heads])

    def with_stated(self, roles: Roles, source: Source) -> Roles:
        """With the fit's columns for each row's noise and exposure, unless those are given."""
        if roles.exposure is not None and not self.parts[0].takes_exposure:
            raise ValueError(
                "exposure was given, but the model was fitted without likelihood='poisson' or 'tweedie'."
            )
        return self.schema.with_exposure(self.schema.with_noise(roles, source), source)

    def predict(
        self, batch: Batch, products: Products, known: Sequence[Evidence | None] = ()
    ) -> Any:
        """The one head's prediction, or else `SeveralPredictions`. Each head's evidence may be ``known``."""
        if not self.names:
            return self.parts[0].predict(batch, products, *known)
        own = [replace(products, kernel=head.kernel) for head in self.parts]
        each = (
            zip(self.heads, own, known, strict=True) if known else self._evidence(batch, products)
        )
        predictions: list[Any] = [
            head.predict(batch.output(place), own_products, evidence)
            for place, (head, own_products, evidence) in enumerate(each)
        ]
        return SeveralPredictions.of(predictions, self.joint, groups_in(self.joint, batch))

    def score(self: "Model[GPHead]", batch: Batch, products: Products) -> list[Scored]:
        """Each output's scores on the rows that have it. Of several outputs, the joint ones come last."""
        if not self.names:
            return [self.parts[0].score(batch, products)]
        scored = []
        for place, (head, own_products, evidence) in enumerate(self._evidence(batch, products)):
            known = torch.from_numpy(~np.isnan(batch.y[:, place]))
            scored.append(head.score(batch.having(place), own_products, evidence.at(known)))
        return self.with_joint_scores(batch, scored)

    def with_joint_scores(self, batch: Batch, scored: list[Scored]) -> list[Scored]:
        return [*scored, joint_scores(batch, scored)] if self.names else scored

    def calibrated(self: "Model[G]", calibrations: Sequence[Calibration | None]) -> "Model[G]":
        """With a calibration for each kind of score that `score` gives."""
        for name, calibration in zip(self.names, calibrations, strict=False):
            if calibration is None:
                raise ValueError(
                    f"No calibration row has the output {name!r}. Give more rows that have it, or leave it out."
                )
        pairs = zip(self.parts, calibrations, strict=False)
        parts = tuple(head.calibrated(calibration) for head, calibration in pairs)
        joint = calibrations[-1] if self.names else None
        if joint is not None and not self.holds_rows:  # in which each row has two scores
            has_enough = joint.pooled.count >= 2 * LEAST_ROWS
            joint = on_a_grid(joint, 2 * LEAST_ROWS, two_sided=True) if has_enough else None
        return replace(self, parts=parts, joint=joint)

    def without_rows(self: "Model[G]") -> "Model[G]":
        """For a fit whose heads hold no rows, once it is done."""
        report = self.report and self.report.of_at_least(LEAST_ROWS)
        return replace(self, parts=tuple(head.without_rows() for head in self.parts), report=report)

    def extend(
        self: "Model[G]", shards: Shards[Rows], options: PosteriorOptions, context: Context
    ) -> "Model[G]":
        """Conditioned on more rows as well, with the same hyperparameters."""
        model = self._with_own_gps(
            lambda head, rows, own: head.extended(rows, options, own), shards, context
        )
        return model._with_shared_gp(
            lambda gp, rows, own: moved(gp.extend(rows, options, own), HOST), shards, context
        )

    def refit(
        self: "Model[G]", shards: Shards[Rows], options: PosteriorOptions, context: Context
    ) -> "Model[G]":
        """Conditioned on other rows, with the same hyperparameters."""
        model = self._with_own_gps(
            lambda head, rows, own: head.refitted(rows, options, own), shards, context
        )
        model = model._with_shared_gp(
            lambda gp, rows, own: gp.refit(rows, options, own), shards, context
        )
        heads: list[Any] = list(model.heads)
        for place in self.sharing:  # whose trees are each output's own
            own = self._having(shards, place)
            posterior = heads[place].posterior.with_trees_of(own, options, context)
            heads[place] = replace(heads[place], posterior=posterior)
        return model.with_heads(heads)

    def _with_own_gps(
        self: "Model[G]",
        condition: Callable[[G, Shards[Rows], Context], G],
        shards: Shards[Rows],
        context: Context,
    ) -> "Model[G]":
        """With ``condition`` applied to each head that shares no GP, on the rows that have its output."""
        parts = list(self.parts)
        for place, head in enumerate(self.parts):
            if place not in self.sharing and (own := self._having(shards, place)).reduce(len):
                parts[place] = condition(head, own, context.with_kernel(head.kernel))
        return replace(self, parts=tuple(parts))

    def _with_shared_gp(
        self,
        condition: Callable[[Any, Shards[Rows], Context], Any],
        shards: Shards[Rows],
        context: Context,
    ) -> Self:
        """Likewise for the shared GP, on the rows that have any of its outputs."""
        own = shards.map(partial(Rows.with_outputs, places=self.sharing))
        if self.shared is None or not own.reduce(len):
            return self
        gp = condition(self.shared.gp, own, context.with_kernel(self.kernel))
        return replace(self, shared=replace(self.shared, gp=gp))

    def _having(self, shards: Shards[Rows], place: int) -> Shards[Rows]:
        return shards.map(partial(Rows.having, place=place)) if self.names else shards

    def _evidence(self, batch: Batch, products: Products) -> Iterator[tuple[H, Products, Evidence]]:
        """For each of several heads. The batch is encoded once, and the shared GP searched once."""
        rows = self.schema.encoder.encode(batch.output(0))
        answers: dict[int, Any] = {}
        if self.shared is not None and len(rows):
            heads: Any = self.heads
            posteriors = [heads[place].posterior for place in self.sharing]
            predict = partial(
                self.shared.predict, posteriors, replace(products, kernel=self.kernel)
            )
            together = map_queries(self.shared, products, rows, torch.no_grad()(predict))
            answers = dict(zip(self.sharing, together.moments, strict=True))
        for place, head in enumerate(self.heads):
            trend = head.encoder.trend
            evidence = Evidence(rows if trend is None else trend.removed(rows), answers.get(place))
            yield head, replace(products, kernel=head.kernel), evidence
