"""The compiled warps and offsets, against their forms in torch operations."""

import pytest
import torch

from oracles import normal, relative_error
from scalerfm_solvers._learning import embedded_offsets, piecewise_linear
from scalerfm_solvers._learning.piecewise import dense_piecewise_linear
from scalerfm_solvers._machine import own_threads

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_compiled_piecewise_lines_match_the_dense_ones(dtype):
    x = normal(700, 5, seed=0, dtype=dtype)
    columns = torch.tensor([0, 2, 3])
    knots = normal(3, 6, seed=1, dtype=dtype).sort(1).values
    lines = normal(3, 7, 2, seed=3, dtype=dtype)
    x[:6, 0] = knots[0]
    fast = piecewise_linear(x, columns, knots, lines)
    dense = dense_piecewise_linear(x, columns, knots, lines)
    assert relative_error(fast, dense) < TOLERANCE[dtype]


@pytest.mark.parametrize(("warped", "n_tables"), [([0, 2, 3], 2), ([], 0)])
def test_compiled_offsets_match_the_formula_with_their_gradient_on_any_threads(warped, n_tables):
    x = normal(700, 5, seed=0).float()
    columns = torch.tensor(warped, dtype=torch.int64)
    knots = normal(len(warped), 6, seed=1).float().sort(1).values
    levels = (9 * x[:, :2]).int() % 4
    members = (1e4 * normal(101, 8, seed=2)).long() % 700
    shapes = [(len(warped), 7, 2), (5, 3), *[(4, 3)] * n_tables]
    free = [normal(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    lines, factor, *tables = free
    z = dense_piecewise_linear(x.double(), columns, knots.double(), lines) @ factor
    z = z + sum(table[level] for table, level in zip(tables, levels.T, strict=False))
    dense = z[members[:, 1:]] - z[members[:, :1]]
    upstream = normal(101, 7, 3, seed=9)

    def with_gradient(offsets):
        gradients = torch.autograd.grad(offsets, free, upstream.to(offsets))
        return offsets.detach(), torch.cat([each.flatten() for each in gradients])

    def compiled(threads):
        lines, factor, *tables = (each.float() for each in free)
        warps = (columns, knots, lines)
        with own_threads(threads):
            return with_gradient(embedded_offsets(x, levels, members, warps, factor, tables))

    for one, three, expected in zip(compiled(1), compiled(3), with_gradient(dense), strict=True):
        assert torch.equal(one, three)
        assert relative_error(one, expected) < TOLERANCE[torch.float32]
