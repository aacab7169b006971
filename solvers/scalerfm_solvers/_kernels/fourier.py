"""Functions drawn from a GP's prior, by random Fourier features (Rahimi and Recht, 2007).

    f(z) = Σᵢ √(2 mᵢ) θᵢ cos(ωᵢ'z + bᵢ),    θ ~ N(0, I),    b ~ U(0, 2π)

has the covariance k if the frequencies ω follow the kernel's spectrum. That is normal for the RBF,
and Student's t with 2ν degrees of freedom for the Matérn kernel of order ν.

What a GP has not learned lies in the spectrum's tail, which a plain sample hardly reaches. So |ω| is
stratified by its tail probability, on a geometric scale, and mᵢ is the mass of stratum i. A point
costs r + s operations for each feature, with r coordinates and s functions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import betaincinv, gammainccinv
from torch import Tensor

from scalerfm_solvers._kernels.sums import Component
from scalerfm_solvers._machine import Array, over_blocks

_ORDERS = {"laplace": 0.5, "matern32": 1.5, "matern52": 2.5, "rbf": math.inf}  # ν
_HOST_ROWS = 128  # at a time, whose features then stay in the processor's cache


@dataclass(frozen=True)
class RandomFunctions:
    """s functions that share their frequencies, at unit prior variance and in float64."""

    frequencies: Tensor  # (r, features) in turns
    phases: Tensor  # (features,) in turns
    amplitudes: Tensor  # (features, s)

    @classmethod
    def of(
        cls,
        components: Sequence[Component],
        count: int,
        n_features: int,
        resolution: float,
        rng: np.random.Generator,
    ) -> Self:
        """Function j is the same for any ``count`` that includes it.

        Args:
            components: The prior's kernels.
            count: Of functions.
            n_features: For each kernel.
            resolution: The prior variance of the last stratum, which has all the highest frequencies.
            rng: Which is advanced.
        """
        width = max(len(each.scales) for each in components)
        frequencies = []
        masses = []
        for each in components:
            share = float(each.share)
            own, mass = _spectrum(each.kernel, len(each.scales), n_features, resolution, rng)
            own *= each.scales.numpy(force=True)[:, None]
            frequencies.append(np.pad(own, [(0, width - len(own)), (0, 0)]))
            masses.append(share * mass)
        sizes = np.sqrt(2 * np.concatenate(masses))
        phases = rng.random(len(sizes))
        amplitudes = sizes * rng.standard_normal((count, len(sizes)))
        return cls(
            *map(torch.from_numpy, (np.hstack(frequencies) / math.tau, phases, amplitudes.T))
        )

    @property
    def nbytes(self) -> int:
        return self.frequencies.nbytes + self.amplitudes.nbytes

    def __call__(self, z: Tensor) -> Tensor:
        """(n, s) at (n, r) points. Further coordinates are not read."""
        z = z[:, : len(self.frequencies)].double()

        def values(rows: slice) -> Tensor:
            turns = torch.addmm(self.phases, z[rows], self.frequencies)
            return turns.frac_().mul_(math.tau).cos_() @ self.amplitudes  # a large angle is slow

        row_bytes = 16 * len(self.phases)
        return torch.cat(list(over_blocks(values, len(z), z.device, row_bytes, _HOST_ROWS)))


def _spectrum(
    kernel: str, width: int, n: int, resolution: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """(width, n) frequencies at unit lengthscale, and (n,) their masses, which sum to 1."""
    edges = np.append(np.geomspace(1, resolution, n), 0)
    masses = -np.diff(edges)
    tails = edges[:-1] - masses * rng.random(n)
    directions = rng.standard_normal((width, n))
    directions /= np.linalg.norm(directions, axis=0)
    return directions * _radii(_ORDERS[kernel], width, tails), masses


def _radii(order: float, width: int, tails: Array) -> Array:
    """The lengths that a frequency exceeds with these probabilities.

    For the RBF, |ω|² is χ². For a Matérn kernel, 2ν / (2ν + |ω|²) is Beta(ν, width / 2).
    """
    if order == math.inf:
        return np.asarray(np.sqrt(2 * gammainccinv(width / 2, tails)))
    return np.asarray(np.sqrt(2 * order * (1 / betaincinv(order, width / 2, tails) - 1)))
