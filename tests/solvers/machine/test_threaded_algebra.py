"""Dense algebra and copies that are shared between threads, against torch's own."""

import pytest
import torch

import oracles
from oracles import normal, relative_error
from scalerfm_solvers._machine import (
    cholesky_inverse,
    joined,
    own_threads,
    solve_lower,
    triangle_gram,
    try_cholesky,
)


@pytest.mark.parametrize("n", [1, 256, 601, 1_101])
def test_dense_algebra_in_strips_matches_torchs_on_any_threads(n):
    z = normal(n, 3, seed=0)
    matrix = oracles.kernel("laplace", z, z) + 0.01 * torch.eye(n)
    factor = torch.linalg.cholesky(matrix)

    def results(threads):
        with own_threads(threads), torch.inference_mode():  # as in a prediction
            return (
                try_cholesky(matrix),
                cholesky_inverse(factor),
                triangle_gram(factor),
                solve_lower(factor, matrix),
            )

    expected = factor, matrix.inverse(), factor.T @ factor, factor.T
    for one, three, dense in zip(results(1), results(3), expected, strict=True):
        assert torch.equal(one, three)
        assert relative_error(one, dense) < 1e-11
    for spoilt in -1, torch.nan:
        matrix[-1, -1] = spoilt
        assert try_cholesky(matrix) is None


def test_a_large_concatenation_on_threads_is_torchs():
    parts = [normal(n, 20, seed=n) for n in (40_000, 0, 3, 17_000)]
    with own_threads(3):
        assert torch.equal(joined(parts), torch.cat(parts))
