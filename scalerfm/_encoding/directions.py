"""The directions in a long list of numbers along which the target changes.

Principal directions alone would lose a signal that has little variance. So a network with one
hidden layer is fitted to a sample of the whole lists, and the leading eigenvectors of its AGOP are
kept. Its first layer is a metric of low rank, so a row costs size · 64, where a kernel's would cost
size · centres. The network itself is thrown away.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.options import DirectionOptions
from scalerfm._encoding.vector import Vector
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._learning import Adam
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Shards, uniform

_SCALE_ROWS = 4_096  # on which a standard deviation errs by 1%


def with_target_directions(
    encoder: Encoder,
    training: Shards[Batch],
    n_rows: int,
    options: DirectionOptions,
    context: Context,
) -> Encoder:
    """The batches' y must be the target's responses. One pass, if any list is long."""
    long = [
        each
        for each in encoder.columns
        if isinstance(each, Vector) and each.rank > 2 * options.leading
    ]
    if not long:
        return encoder
    sizes = [len(column.centre) for column in long]
    share = min(options.most_rows, options.most_values // sum(sizes)) / n_rows
    seed = context.seed("directions")
    others = Encoder(tuple(each for each in encoder.columns if not any(each is v for v in long)))

    def sampled(batch: Batch) -> tuple[Array, Array, Array]:
        batch = batch.where(uniform(batch.position, seed) < share)
        inputs = [*(_centred(column, batch) for column in long), others.coordinates(batch)[0]]
        return np.hstack(inputs), batch.y, uniform(batch.group, seed + 1) < options.watched_share

    x, y, watched = map(np.concatenate, zip(*training.map(sampled), strict=True))
    if len(x) < options.least_rows or watched.all() or not watched.any():
        return encoder
    starts = np.cumsum(sizes)
    lists = np.split(x, starts, 1)[:-1]
    widths = [own[:_SCALE_ROWS].std() or 1 for own in lists]
    for own, width in zip(lists, widths, strict=True):
        own /= width
    gradients = np.split(
        _gradient_factor(x, y, watched, options, context.generator("directions")), starts
    )
    led = {}
    for column, own, width, factor in zip(long, lists, widths, gradients, strict=False):
        eigenvectors, roots, _ = np.linalg.svd(factor, full_matrices=False)
        leading = eigenvectors[:, : options.leading]
        sd = width * (own[:_SCALE_ROWS] @ leading).std(0)
        # The first gets an ordinary column's spread, and the others as the roots of their eigenvalues.
        stretches = roots[: options.leading] / (roots[0] * sd + 1e-30)
        led[column.name] = column.led_by(leading, stretches.clip(1, options.most_stretch))
    return replace(encoder, columns=tuple(led.get(each.name, each) for each in encoder.columns))


def _centred(column: Vector, batch: Batch) -> Array:
    values, known = column.read(batch)
    centred = np.zeros((len(batch), len(column.centre)), np.float32)
    centred[known] = (values - column.centre.astype(np.float32)) / column.spread
    return centred


def _gradient_factor(
    inputs: Array, responses: Array, watched: Array, options: DirectionOptions, rng: torch.Generator
) -> Array:
    """(inputs, units) F, where F F' is the trained network's AGOP."""
    x = torch.from_numpy(inputs)
    y = torch.from_numpy(responses / (np.nanstd(responses, 0) + 1e-12)).float()
    first, bias, second, _ = _trained(x, y, torch.from_numpy(watched), options, rng)
    # With slopes s at the units, the AGOP is W (mean(s s') ∘ V V') W'.
    slopes = torch.sigmoid(x[:_SCALE_ROWS] @ first + bias)
    values, vectors = torch.linalg.eigh((slopes.T @ slopes * (second @ second.T)).double())
    return np.asarray(first.double() @ vectors * values.clamp_min(0).sqrt())


def _trained(
    x: Tensor, y: Tensor, watched: Tensor, options: DirectionOptions, rng: torch.Generator
) -> list[Tensor]:
    """W, b, V and c of softplus(x W + b) V + c, by least squares on the outputs that are known."""
    norm = float(x[:_SCALE_ROWS].square().sum(1).mean().sqrt())
    starts = [
        (
            torch.randn(x.shape[1], options.units, generator=rng) * (0.3 / norm),
            options.rate / norm**0.5,
        ),
        (torch.randn(options.units, generator=rng), options.rate),
        (torch.randn(options.units, y.shape[1], generator=rng) / options.units, options.rate),
        (y.nanmean(0).nan_to_num(), options.rate),
    ]
    optimiser = Adam(starts, options.steps)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        first, bias, second, level = optimiser.parameters
        fitted = torch.nn.functional.softplus(inputs @ first + bias) @ second + level
        return (fitted - targets).masked_fill(targets.isnan(), 0).square().mean()

    training = (~watched).nonzero()[:, 0]
    judges = x[watched], y[watched]
    checked = []
    for step, draws in enumerate(
        torch.randint(len(training), (options.steps, options.batch), generator=rng), 1
    ):
        rows = training[draws]
        with torch.enable_grad():
            first, _, second, _ = optimiser.parameters
            penalty = (first.square().sum() + second.square().sum()) * (
                options.decay / len(training)
            )
            optimiser.step(loss(x[rows], y[rows]) + penalty)
        if step % (options.steps // options.checks) == 0:
            kept = [each.detach().clone() for each in optimiser.parameters]
            checked.append((float(loss(*judges).detach()), kept))
    return min(checked, key=lambda each: each[0])[1]
