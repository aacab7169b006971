"""The local GP's steps as batched torch operations, on any device."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import KernelSum, distances_from_gram, slope, value


class TorchSteps:
    """`LocalSteps` with distances from the Gram matrix of the offsets.

    On an H200 that was 250 times as fast as differences. Offsets from the query are small, so it
    loses next to nothing in float64.
    """

    def __init__(self, kernel: KernelSum, offsets: Tensor) -> None:
        self._kernel = kernel
        self._dtype = offsets.dtype
        # The last point is the query, at the origin.
        points = torch.nn.functional.pad(offsets.detach().double(), (0, 0, 0, 1))
        self._points = points.split(list(kernel.widths), 2) if kernel.is_sum else (points,)
        self._r = [distances_from_gram(own)[:, :-1] for own in self._points]

    def solve(self, noise: Tensor, y: Tensor) -> Tensor:
        among, cross = self._kernel.value(self._r).split([y.shape[1], 1], 2)
        factor, failure = torch.linalg.cholesky_ex(among + noise.diag_embed())
        sides = torch.cat([cross, y], 2)
        whitened = torch.linalg.solve_triangular(factor, sides, upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        failed = failure.view(-1, 1, 1) > 0
        return torch.cat([whitened, solved], 2).masked_fill_(failed, torch.nan)

    def pull(self, terms: Tensor) -> tuple[Tensor, Tensor | None]:
        """Σⱼ fᵢⱼ (xᵢ - xⱼ), where f is the gradient in each pair's entry, times its slope."""
        n_sides = terms.shape[2] // 2
        at_k, left, right = terms.split([1, n_sides, n_sides], 2)
        at_a = torch.bmm(left, right.mT)
        at_entries = torch.cat([at_a + at_a.mT, at_k], 2)
        kernel = self._kernel
        if not kernel.is_sum:
            return self._pulled(0, at_entries), None
        shares = kernel.shares.detach()
        at_offsets = [self._pulled(term, at_entries * share) for term, share in enumerate(shares)]
        # Each pair counts once, and the diagonal is 1 whatever the shares.
        at_pairs = at_entries.triu_(1)
        pairs = zip(kernel.names, self._r, strict=True)
        at_shares = [(at_pairs * value(name, r)).sum() for name, r in pairs]
        return torch.cat(at_offsets, 2), torch.stack(at_shares)

    def _pulled(self, term: int, at_entries: Tensor) -> Tensor:
        """The gradient in one kernel's columns. ``at_entries`` is overwritten."""
        points = self._points[term]
        forces = at_entries.mul_(slope(self._kernel.names[term], self._r[term]))
        own = forces.sum(2, keepdim=True) * points[:, :-1]
        return own.baddbmm_(forces, points, alpha=-1).to(self._dtype)
