"""The local GP's steps as batched torch operations, on any device."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import distances_from_gram, slope, value


class TorchSteps:
    """`LocalSteps` with distances from the Gram matrix of the offsets.

    On an H200 that was 250 times as fast as differences. Offsets from the query are small, so it
    loses next to nothing in float64.
    """

    def __init__(self, kernel: str, offsets: Tensor) -> None:
        self._kernel = kernel
        self._dtype = offsets.dtype
        # The last point is the query, at the origin.
        self._points = torch.nn.functional.pad(offsets.detach().double(), (0, 0, 0, 1))
        self._r = distances_from_gram(self._points)

    def solve(self, noise: Tensor, y: Tensor) -> Tensor:
        among, cross = value(self._kernel, self._r[:, :-1]).split([y.shape[1], 1], 2)
        factor, failure = torch.linalg.cholesky_ex(among + noise.diag_embed())
        sides = torch.cat([cross, y], 2)
        whitened = torch.linalg.solve_triangular(factor, sides, upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        failed = failure.view(-1, 1, 1) > 0
        return torch.cat([whitened, solved], 2).masked_fill_(failed, torch.nan)

    def pull(self, terms: Tensor) -> Tensor:
        """Σⱼ fᵢⱼ (xᵢ - xⱼ), where f is the gradient in each pair's entry, times its slope."""
        n_sides = terms.shape[2] // 2
        at_k, left, right = terms.split([1, n_sides, n_sides], 2)
        at_a = torch.bmm(left, right.mT)
        forces = torch.cat([at_a + at_a.mT, at_k], 2).mul_(slope(self._kernel, self._r[:, :-1]))
        own = forces.sum(2, keepdim=True) * self._points[:, :-1]
        return own.baddbmm_(forces, self._points, alpha=-1).to(self._dtype)
