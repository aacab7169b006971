"""Learning how the error varies from row to row: its size, and then its quantiles."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import LEAST_TUNING_ROWS, Training, microaggregated
from scalerfm._noise import Forecast, GapNoise, LeaveOneOut, Masses, NoiseModel, Smearing
from scalerfm._posteriors import (
    QUERY_ROWS,
    Moments,
    Posterior,
    over_shared_queries,
)
from scalerfm._quantiles import Shape, Sharp, SharpGP, Stretch, Symmetric, TreeQuantiles, spread_of
from scalerfm._runtime import Context
from scalerfm._setup import Setup, SpreadOptions
from scalerfm._trees import TreeOptions, threads_to_lend
from scalerfm_solvers._machine import HOST, Array, Meanwhile, moved
from scalerfm_solvers._shards import Rows, sample

# Arbitrary, and fewer where a row's variance costs more.
_LEFT_OUT_ROWS = {"vecchia": 65_536, "nystrom": 30_000, "exact": 30_000}
_SHARE = {"fast": 0.125, "balanced": 1, "best": 3}  # of those rows
_LEAST_ROWS_FOR_TAILS = 200  # of tuning rows, five of which then lie beyond each bound


class Spread(NamedTuple):
    """These become fields of the `RegressionHead`."""

    novelty_threshold: float
    noise: NoiseModel | None
    quantiles: Shape
    spread_sees_coordinates: bool
    smearing: Smearing | None
    masses: Masses | None
    stretches: tuple[Stretch, ...]
    gap_noise: GapNoise | None


def left_out_rows(training: Training, setup: Setup, context: Context) -> Rows:
    """The tuning rows, and then some training rows."""
    options = setup.options.spread
    n_rows = round(_SHARE[options.effort] * _LEFT_OUT_ROWS[setup.posterior.name])
    sampled = sample(
        training.shards, n_rows if options.learns else QUERY_ROWS, context.seed("rehearsal")
    )
    return Rows.concatenate([training.tuning, sampled])


def fit_spread(
    training: Training,
    posterior: Posterior,
    setup: Setup,
    context: Context,
    left_out: tuple[Rows, Moments] | None = None,
) -> Spread:
    """From the posterior's leave-one-out errors, which outputs that share a GP have found already."""
    options = setup.options.spread
    target = setup.one_target
    # For the future, the neighbours' own errors say more than the row's coordinates do.
    with_coordinates = training.horizon is None or setup.posterior.name != "vecchia"
    gap_noise = _fit_gap_noise(training, posterior, options, context)
    with context.progress.stage("Learning the spread", 2) as advance:
        if left_out is None:
            rows = left_out_rows(training, setup, context)
            left_out = (
                rows,
                over_shared_queries(
                    posterior, rows, training.horizon, posterior.leave_one_out, context
                ),
            )
        held_out = LeaveOneOut.of(*left_out, training, with_coordinates)
        advance(1)
        masses = None
        if options.quantiles == "sharp" and target.masses != (None, None):
            fit_masses = partial(_fit_masses, target.standardised_masses, held_out)
            masses, held_out = context.on_a_worker(fit_masses)
        noise = None
        quantiles: Shape = _symmetric(options)
        if options.learns and LEAST_TUNING_ROWS <= held_out.n_tuning < len(held_out):
            learn = partial(_learn, held_out, posterior, options, setup.posterior.trees)
            noise, quantiles = context.on_a_worker(learn)

    def with_noise() -> Forecast:
        return held_out.forecast if noise is None else noise(held_out.forecast)

    smearing = None
    if target.transform is not None and len(held_out):
        smearing = Smearing.fit(with_noise(), target, training.least_rows)
    stretches: tuple[Stretch, ...] = ()
    if setup.plan.folds and options.quantiles != "residual" and len(held_out):
        stretches = context.on_a_worker(partial(_own_stretches, with_noise(), quantiles, posterior))
        least = training.least_rows
        stretches = tuple(Stretch.of(microaggregated(each.own, least)) for each in stretches)
    return Spread(
        held_out.novelty_threshold,
        noise,
        quantiles,
        with_coordinates,
        smearing,
        masses,
        stretches,
        gap_noise,
    )


def _fit_gap_noise(
    training: Training, posterior: Posterior, options: SpreadOptions, context: Context
) -> GapNoise | None:
    """From the tuning rows, and on a short table some others, each left out of every thinner posterior."""
    learns = options.varying_noise and training.noise_unit is None and training.can_tune
    if not learns or not (thinner := posterior.thinner()):
        return None
    with context.progress.stage("Learning the gaps", 1):
        others = sample(training.shards, options.gap_rows, context.seed("rehearsal"))
        rows = Rows.concatenate([training.tuning[: options.gap_rows], others])[: options.gap_rows]

        def forecasts(own: Posterior) -> Tensor:
            found = over_shared_queries(own, rows, training.horizon, own.leave_one_out, context)
            columns = rows.y, rows.weight, found.mean, found.variance, found.noise, found.novelty
            return torch.stack(columns, 1)

        # A row's forecasts go together, so that none is on both sides of the split that stops
        # training. The table is small, and comes back from a card in one copy.
        table = torch.stack(list(map(forecasts, thinner)), 1).flatten(0, 1).to(HOST)
        y, weight, mean, variance, noise, novelty = table.T.contiguous()
        nothing = table[:, :0]
        moments = Moments(mean, variance, noise, novelty, nothing)
        return GapNoise.fit(
            Rows.of(nothing, y, weight),
            moments,
            posterior.prior_mean_variance,
            options.gap_margin,
            context,
        )


def _own_stretches(
    forecast: Forecast, quantiles: Shape, posterior: Posterior, context: Context
) -> tuple[Stretch, ...]:
    forecast = moved(forecast, context.products.device)
    sd, curves = moved((forecast.sd, quantiles(forecast, posterior, context.products)), HOST)
    return Stretch.of(sd.numpy()), Stretch.of(spread_of(curves))


def _fit_masses(
    values: Array, held_out: LeaveOneOut, context: Context
) -> tuple[Masses, LeaveOneOut]:
    held_out = moved(held_out, context.products.device)
    fitted = Masses.fit(values[np.isfinite(values)], held_out, context.generator("masses"))
    return moved(fitted, HOST)


def _learn(
    held_out: LeaveOneOut,
    posterior: Posterior,
    options: SpreadOptions,
    trees: TreeOptions | None,
    context: Context,
) -> tuple[NoiseModel | None, Shape]:
    held_out = moved(held_out, context.products.device)
    has_tails = options.quantiles == "sharp" and held_out.n_tuning >= _LEAST_ROWS_FOR_TAILS
    if trees is None or not posterior.has_trees or not has_tails:
        return _learn_kernel_models(held_out, posterior, options, context)

    boost = partial(TreeQuantiles.boost, held_out, trees, context.seed("quantile trees"))
    with Meanwhile() as meanwhile:
        lent = context.can_overlap_stages and threads_to_lend(TreeQuantiles.n_forests)
        forests = meanwhile.submit(boost, lent).result if lent else boost
        noise, sharp = _learn_kernel_models(held_out, posterior, options, context)
        assert isinstance(sharp, Sharp)
        tuning = held_out.forecast[: held_out.n_tuning]
        tuning = tuning if noise is None else noise(tuning)
        curves = sharp(tuning, posterior, context.products)
        return noise, TreeQuantiles.fit(sharp, forests(), tuning, curves)


def _learn_kernel_models(
    held_out: LeaveOneOut, posterior: Posterior, options: SpreadOptions, context: Context
) -> tuple[NoiseModel | None, Shape]:
    generator = context.generator("spread")
    noise = None
    if options.varying_noise:
        noise = NoiseModel.fit(held_out, generator)
        held_out = replace(held_out, forecast=noise(held_out.forecast))
    if options.quantiles == "sharp":
        return noise, Sharp.fit(held_out, None if noise is None else noise.basis, generator)
    if options.quantiles == "sharp-gp":
        return noise, SharpGP.fit(held_out, posterior, context.products, generator)
    return noise, _symmetric(options)


def _symmetric(options: SpreadOptions) -> Symmetric:
    return Symmetric(scaled=options.quantiles != "residual")
