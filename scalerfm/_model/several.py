"""A model of several outputs: a `Model` for each, of which some share one local GP."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch

from scalerfm._calibration import Calibration, Scored
from scalerfm._encoding import Encoder, SeveralTargets, Sketch, Trend
from scalerfm._metric import Solve
from scalerfm._model.model import Model, PointModel, Standardised
from scalerfm._model.prediction import Flags, Prediction
from scalerfm._model.schema import Schema
from scalerfm._posteriors import (
    Moments,
    Posterior,
    SharedGP,
    VecchiaPosterior,
    map_queries,
)
from scalerfm._runtime import Context
from scalerfm._tables import Batch, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, Transient
from scalerfm_solvers._shards import Rows, Shards


@dataclass(frozen=True)
class SeveralPredictions(Flags):
    """As a `Prediction`, with an axis of outputs after that of the rows."""

    outputs: tuple[Prediction, ...]
    joint: Calibration | None
    joint_place: Array

    @classmethod
    def of(cls, outputs: Sequence[Prediction], joint: Calibration | None, place: Array) -> Self:
        far_out = np.any([each.far_out for each in outputs], 0)
        lacking: dict[str, Array] = {}
        for each in outputs:
            lacking |= {
                name: rows | lacking.get(name, False) for name, rows in each.lacking.items()
            }
        return cls(far_out, lacking, tuple(outputs), joint, place)

    @property
    def mean(self) -> Array:
        return np.stack([each.mean for each in self.outputs], 1)

    @property
    def std(self) -> Array:
        return np.stack([each.std for each in self.outputs], 1)

    @property
    def function_std(self) -> Array:
        return np.stack([each.function_std for each in self.outputs], 1)

    def quantiles(self, levels: Array) -> Array:
        return np.stack([each.quantiles(levels) for each in self.outputs], 1)

    def cdf(self, y: Array) -> Array:
        return np.stack([each.cdf(own) for each, own in zip(self.outputs, y.T, strict=True)], 1)

    def joint_intervals(self, tails: Array) -> Array:
        """(n, t, 2), and never narrower than each output's own.

        Without enough joint scores, each output gets a t-th of the misses (Bonferroni).
        """
        if not _supports(self.joint, tails):
            return self.quantiles(bonferroni(tails, len(self.outputs)))
        together = [
            replace(each, calibration=self.joint, place=self.joint_place) for each in self.outputs
        ]
        both = np.stack(
            [np.stack([each.quantiles(tails) for each in together], 1), self.quantiles(tails)]
        )
        return np.stack([both[..., 0].min(0), both[..., 1].max(0)], 2)


def _supports(joint: Calibration | None, tails: Array) -> bool:
    return joint is not None and bool(joint.pooled.supports(tails).all())


def bonferroni(tails: Array, n_outputs: int) -> Array:
    return np.array([tails[0] / n_outputs, 1 - tails[0] / n_outputs])


@dataclass(frozen=True)
class SeveralOutputs(Transient):
    schema: Schema  # of the features. Each output's own has its target and its trend
    names: tuple[str, ...]
    parts: tuple[Model, ...]  # those that share are detached: see `outputs`
    shared: SharedGP | None
    sharing: tuple[int, ...]  # the places of the outputs that it holds
    joint: Calibration | None = None
    sketch: Sketch | None = None

    @cached_property
    def outputs(self) -> tuple[Model, ...]:
        models = list(self.parts)
        for within, place in enumerate(self.sharing):
            assert self.shared is not None
            tuned = cast(VecchiaPosterior, models[place].posterior)
            models[place] = replace(models[place], posterior=self.shared.output(within, tuned))
        return tuple(models)

    def changed(self, changes: Sequence[dict[str, object]]) -> Self:
        """With some fields of each output replaced."""
        pairs = zip(self.parts, changes, strict=True)
        return replace(self, parts=tuple(replace(part, **own) for part, own in pairs))  # type: ignore[arg-type]

    def has_joint_scores(self, tails: Array) -> bool:
        return _supports(self.joint, tails)

    def calibrated(self, calibrations: Sequence[Calibration | None]) -> Self:
        """From the scores of `score`."""
        *own, joint = calibrations
        for name in (name for name, each in zip(self.names, own, strict=True) if each is None):
            raise ValueError(
                f"No calibration row has the output {name!r}. Give more rows that have it, or leave it out."
            )
        fresh = {"adaptation": None, "running_coverage": None}
        return replace(self.changed([{"calibration": each} | fresh for each in own]), joint=joint)

    def conditioned(
        self,
        condition: Callable[[Posterior, Shards[Rows], Context], Posterior],
        shards: Shards[Rows],
        context: Context,
    ) -> Self:
        """With ``condition`` applied to the shared GP and to each other posterior, on its own outputs."""
        shared = self.shared
        if shared is not None and (
            own := shards.map(partial(Rows.with_outputs, places=self.sharing))
        ).reduce(len):
            gp = condition(shared.gp, own, context.with_kernel(self.kernel))
            shared = replace(shared, gp=cast(VecchiaPosterior, gp))
        changes: list[dict[str, object]] = [{} for _ in self.parts]
        for place, part in enumerate(self.parts):
            own = shards.map(partial(Rows.having, place=place))
            if place not in self.sharing and own.reduce(len):
                changes[place] = {
                    "posterior": condition(part.posterior, own, context.with_kernel(part.kernel))
                }
        return replace(self.changed(changes), shared=shared)

    @property
    def target(self) -> SeveralTargets:
        return SeveralTargets(self.names, tuple(part.schema.target for part in self.parts))

    @property
    def encoder(self) -> Encoder:
        """For rows that have all the outputs."""
        trend = Trend.stacked([part.schema.encoder.trend for part in self.parts])
        return replace(self.schema.encoder, trend=trend)

    @property
    def kernel(self) -> str:
        """The shared one, or else the commonest."""
        kernels = [self.parts[place].kernel for place in self.sharing or range(len(self.parts))]
        return Counter(kernels).most_common(1)[0][0]

    @property
    def posterior_name(self) -> str:
        return self.parts[0].posterior_name

    @property
    def columns(self) -> list[str]:
        return self.parts[0].columns

    @property
    def solves(self) -> tuple[Solve, ...]:
        return tuple(dict.fromkeys(solve for model in self.outputs for solve in model.solves))

    @property
    def index_files(self) -> list[Path]:
        return [file for model in self.outputs for file in model.index_files]

    @cached_property
    def for_means(self) -> "SeveralOutputs":
        pairs = zip(self.parts, self.outputs, strict=True)
        quick = (
            replace(model.for_means, posterior=part.posterior)
            if part is not model
            else model.for_means
            for part, model in pairs
        )
        return replace(self, parts=tuple(quick))

    def predict(self, batch: Batch, products: Products) -> SeveralPredictions:
        predictions = [
            model.predict(batch.output(place), products, forecast)
            for place, (model, forecast) in enumerate(self._forecasts(batch, products))
        ]
        return SeveralPredictions.of(predictions, self.joint, Model.groups_in(self.joint, batch))

    def score(self, batch: Batch, products: Products) -> list[Scored]:
        """Each output's scores on the rows that have it, and last the joint ones."""
        scored = [
            model.score(batch.having(place), products, forecast.at(~np.isnan(batch.y[:, place])))
            for place, (model, forecast) in enumerate(self._forecasts(batch, products))
        ]
        return with_joint_scores(batch, scored)

    def _forecasts(self, batch: Batch, products: Products) -> list[tuple[Model, Standardised]]:
        rows = self.schema.encoder.encode(batch.output(0))
        shared = dict(zip(self.sharing, self._shared_moments(rows, products), strict=False))
        forecasts = []
        for place, model in enumerate(self.outputs):
            trend = model.schema.encoder.trend
            own = rows if trend is None else trend.removed(rows)
            own_products = replace(products, kernel=model.kernel)
            forecast = model.forecast_of(batch, own_products, own, shared.get(place))
            forecasts.append((model, forecast))
        return forecasts

    def _shared_moments(self, rows: Rows, products: Products) -> tuple[Moments, ...]:
        if self.shared is None or not len(rows):
            return ()
        posteriors = [
            cast(VecchiaPosterior, self.outputs[place].posterior) for place in self.sharing
        ]
        predict = partial(self.shared.predict, posteriors, replace(products, kernel=self.kernel))
        return map_queries(self.shared, products, rows, torch.no_grad()(predict)).moments


def with_joint_scores(batch: Batch, scored: list[Scored]) -> list[Scored]:
    """A row is covered if its largest absolute score is. Only rows with every output count.

    Each is entered with both signs. The two tails of the usual conformal step then meet at the
    conformal rank of the largest scores, or one past it.
    """
    known = ~np.isnan(batch.y)
    complete = np.asarray(known.all(1))
    largest = np.max(
        [np.abs(own.score[complete[rows]]) for own, rows in zip(scored, known.T, strict=True)], 0
    )
    groups = None
    if batch.by is not None:
        distinct, index = labels(batch.by.filter(complete), "by")
        groups = distinct, np.tile(index, 2)
    ones = np.ones(2 * len(largest))
    weight = np.tile(batch.weight[complete], 2)
    return [*scored, Scored(np.r_[-largest, largest], ones, ones, groups, weight=weight)]


@dataclass(frozen=True)
class SeveralPoints:
    """A `PointModel` for each output."""

    schema: Schema
    names: tuple[str, ...]
    outputs: tuple[PointModel, ...]

    @property
    def kernel(self) -> str:
        return Counter(model.kernel for model in self.outputs).most_common(1)[0][0]

    @property
    def columns(self) -> list[str]:
        return self.schema.encoder.inputs

    @property
    def solves(self) -> tuple[Solve, ...]:
        return tuple(dict.fromkeys(solve for model in self.outputs for solve in model.solves))

    def predict(self, batch: Batch, products: Products) -> Array:
        rows = self.schema.encoder.encode(batch)
        means = [
            model.means(rows, replace(products, kernel=model.kernel)) for model in self.outputs
        ]
        return np.stack(means, 1)
