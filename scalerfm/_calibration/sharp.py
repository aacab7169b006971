"""Sharp quantiles: each level has parameters of its own, at one posterior solve a query.

The quantile at level δ is mean + scale · z_δ(x). The z_δ start as the quantiles of the held-out z-scores. A
kernel model then shifts the median and stretches each gap between levels, to minimise the pinball loss. So
intervals can be skewed, and differently so from row to row, while the levels stay in order.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm._calibration.basis import KernelBasis
from scalerfm._calibration.curves import Curves, normal_scores
from scalerfm._calibration.forecast import Forecast, Rehearsal
from scalerfm._posteriors.base import Posterior
from scalerfm_solvers._devices import moved
from scalerfm_solvers._products import Products

_LEVELS = (0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995)
_MEDIAN = len(_LEVELS) // 2


@dataclass(frozen=True)
class Sharp:
    basis: KernelBasis  # outputs: the log stretch of each gap, the shift, and a log stretch of all the gaps
    median: float
    gaps: Tensor

    @classmethod
    def fit(
        cls, rehearsal: Rehearsal, start: KernelBasis | None, device: torch.device, generator: torch.Generator
    ) -> Self:
        forecast, levels, grid = rehearsal.forecast, torch.tensor(_LEVELS), normal_scores(_LEVELS)
        inputs, z = forecast.inputs.float(), forecast.z.float()
        quantiles = z.quantile(levels).double()
        # Few rows say little about the tails, so they lean on the normal's. That also keeps ties apart.
        gaps = quantiles.diff().lerp(grid.diff() * (z.std() + 1e-6), max(0.02, 200 / (200 + len(z))))
        median = float(quantiles[_MEDIAN])

        # Dividing by a power of the normal density makes the tails count. A row counts by the root of its scale:
        # between the target's own units, which a few wide rows would rule, and none.
        level_weights = (grid.square() / 2).exp().float() ** 0.75 * 2.5 / len(_LEVELS)
        row_weights = forecast.scale.float() ** 0.5
        row_weights = row_weights / (row_weights * z.abs().clamp_min(1e-6)).mean()
        sizes = torch.logspace(-0.1, 0.3, 9)[:, None, None]
        z, levels, level_weights, row_weights, steps, sizes = moved(
            (z, levels, level_weights, row_weights, gaps.float(), sizes), device
        )

        def pinball(knots: Tensor, rows: Tensor) -> Tensor:
            error = z[rows, None] - knots
            slopes = (levels - (error.detach() < 0).float()) * (level_weights * row_weights[rows, None])
            return (slopes * error).sum(-1)

        def loss(rows: Tensor, out: Tensor) -> Tensor:
            return pinball(_knots(out, median, steps), rows).mean()

        def judge(rows: Tensor, out: Tensor) -> Tensor:
            """At the best overall size, which calibration will set anyway."""
            return pinball(_knots(out, median, steps) * sizes, rows).mean(1).min()

        outputs = len(_LEVELS) + 1
        basis = KernelBasis.start(inputs, outputs, generator) if start is None else start.with_outputs(outputs)
        return cls(basis.fit(inputs.to(device), rehearsal.n_tuning, loss, judge, generator), median, gaps)

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        trust, grid = forecast.trust[:, None], normal_scores(_LEVELS)
        z = torch.lerp(grid, _knots(self.basis(forecast.inputs), self.median, self.gaps), trust)
        return Curves(grid, forecast.moments.mean[:, None] + forecast.scale[:, None] * z)


def _knots(out: Tensor, median: float, gaps: Tensor) -> Tensor:
    stretches, shift, common = out[:, :-2], out[:, -2:-1], out[:, -1:]
    steps = torch.nn.functional.pad((gaps * (stretches + common).clamp(-4, 4).exp()).cumsum(1), (1, 0))
    return median + shift * gaps[_MEDIAN - 1 : _MEDIAN + 1].mean() + steps - steps[:, _MEDIAN, None]
