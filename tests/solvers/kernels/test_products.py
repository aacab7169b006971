"""One contract for every back end, kernel and dtype."""

import pytest
import torch

import oracles
from oracles import normal, relative_error
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import embedded_offsets, piecewise_linear
from scalerfm_solvers._learning.piecewise import dense_piecewise_linear
from scalerfm_solvers._machine import cholesky_inverse, joined, own_threads, solve_lower, triangle_gram, try_cholesky
from scalerfm_solvers._neighbours import solve_local

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}

every_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])
every_kernel = pytest.mark.parametrize("kernel", oracles.PROFILES)


@every_backend
@every_kernel
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "m", "d"), [(3, 2, 2), (301, 67, 8), (7, 4_200, 3), (30, 33, 300), (50, 20, 1)])
def test_products_match_the_dense_matrix(backend, kernel, dtype, n, m, d):
    check_products(backend, kernel, dtype, n, m, d)


@every_kernel
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "m", "d"), [(301, 67, 8), (50, 20, 1)])
def test_keops_products_match_the_dense_matrix(kernel, dtype, n, m, d):
    """Each further width would compile afresh."""
    check_products("keops", kernel, dtype, n, m, d)


def check_products(backend, kernel, dtype, n, m, d):
    x, z = (5 + normal(rows, d, seed=rows, dtype=dtype) / d**0.5 for rows in (n, m))
    z[0] = x[1] = x[0]  # repeated rows
    v, y, weight = normal(m, 3, seed=1, dtype=dtype), normal(n, seed=2), normal(n, seed=3).exp()
    free = x.double().clone().requires_grad_()
    dense, products, first = oracles.kernel(kernel, free, z), Products(kernel, backend), v[:, 0].double()
    (gradient,) = torch.autograd.grad((dense @ first).sum(), free)
    dense = dense.detach()

    pairs = [
        (kernel_matmul(x, z, v, kernel=kernel, backend=backend), dense @ v.double()),
        (products.matrix(x, z), dense),
        (products.normal(x, z, first, y, weight), dense.T @ (weight * (dense @ first - y))),
        (products.gram(x, z[:99], weight), dense[:, :99].T * weight @ dense[:, :99]),
        (products.gradient(x, z, first), gradient),
    ]
    pairs.append((products.matmul(x, z, wide := normal(m, 37, seed=4, dtype=dtype)), dense @ wide.double()))
    assert pairs[0][0].dtype == dtype
    for actual, expected in pairs:
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("backend", ["cpu", "torch", "keops"])
@every_kernel
def test_distant_rows_give_zero(backend, kernel):
    x = torch.tensor([[1e3], [1e9], [1e30]])
    assert kernel_matmul(x, torch.zeros(1, 1), torch.ones(1), kernel, backend).tolist() == [0, 0, 0]


@pytest.mark.parametrize("d", [8, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("size", [0.05, 1, 20])
def test_wide_inputs_keep_the_digits_of_close_pairs(d, dtype, tolerance, size):
    z, gaps = size * normal(99, d, seed=0) / d**0.5, torch.logspace(-8, 0, 99)[:, None]
    x, z = (z + size * gaps * normal(99, d, seed=1) / d**0.5).to(dtype), z.to(dtype)
    products, expected = Products("laplace"), oracles.kernel("laplace", x, z)
    assert (products.matrix(x, z) - expected).abs().max() < tolerance
    assert products.matrix(z, z).diagonal().eq(1).all()
    assert torch.equal(products.matrix(x[1:], z), products.matrix(x, z)[1:])
    assert products.matrix(far := torch.full_like(z[:1], 1e30), torch.cat([z, far]))[0].tolist() == [0] * 99 + [1]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_compiled_piecewise_lines_match_the_dense_ones(dtype):
    x, knots = normal(700, 5, seed=0, dtype=dtype), normal(3, 6, seed=1, dtype=dtype).sort(1).values
    x[:6, 0], columns, lines = knots[0], torch.tensor([0, 2, 3]), normal(3, 7, 2, seed=3, dtype=dtype)
    fast, dense = (each(x, columns, knots, lines) for each in (piecewise_linear, dense_piecewise_linear))
    assert relative_error(fast, dense) < TOLERANCE[dtype]


@pytest.mark.parametrize(("warped", "n_tables"), [([0, 2, 3], 2), ([], 0)])
def test_compiled_offsets_match_the_formula_with_their_gradient_on_any_threads(warped, n_tables):
    x, columns = normal(700, 5, seed=0).float(), torch.tensor(warped, dtype=torch.int64)
    knots = normal(len(warped), 6, seed=1).float().sort(1).values
    levels, members = (9 * x[:, :2]).int() % 4, (1e4 * normal(101, 8, seed=2)).long() % 700
    shapes = [(len(warped), 7, 2), (5, 3), *[(4, 3)] * n_tables]
    lines, factor, *tables = free = [normal(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    z = dense_piecewise_linear(x.double(), columns, knots.double(), lines) @ factor
    z = z + sum(table[level] for table, level in zip(tables, levels.T, strict=False))
    dense, upstream = z[members[:, 1:]] - z[members[:, :1]], normal(101, 7, 3, seed=9)

    def with_gradient(offsets):
        gradients = torch.autograd.grad(offsets, free, upstream.to(offsets))
        return offsets.detach(), torch.cat([each.flatten() for each in gradients])

    def compiled(threads):
        lines, factor, *tables = (each.float() for each in free)
        with own_threads(threads):
            return with_gradient(embedded_offsets(x, levels, members, (columns, knots, lines), factor, tables))

    for one, three, expected in zip(compiled(1), compiled(3), with_gradient(dense), strict=True):
        assert torch.equal(one, three)
        assert relative_error(one, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("n", [1, 256, 601])
def test_dense_algebra_in_strips_matches_torchs_on_any_threads(n):
    z = normal(n, 3, seed=0)
    matrix = oracles.kernel("laplace", z, z) + 0.01 * torch.eye(n)
    factor = torch.linalg.cholesky(matrix)

    def results(threads):
        with own_threads(threads), torch.inference_mode():  # as in a prediction
            return try_cholesky(matrix), cholesky_inverse(factor), triangle_gram(factor), solve_lower(factor, matrix)

    expected = factor, matrix.inverse(), factor.T @ factor, factor.T
    for one, three, dense in zip(results(1), results(3), expected, strict=True):
        assert torch.equal(one, three)
        assert relative_error(one, dense) < TOLERANCE[torch.float64]
    matrix[-1, -1] = -1
    assert try_cholesky(matrix) is None


@pytest.mark.parametrize("backend", ["cpu", "torch", "keops"])
def test_empty_and_strided_inputs(backend):
    x, v = normal(6, 40, seed=0).T[::2], normal(20, 2, seed=1)
    assert relative_error(kernel_matmul(x, x, v, backend=backend), oracles.kernel("laplace", x, x) @ v) < 1e-11
    assert kernel_matmul(x[:0], x, v, backend=backend).shape == (0, 2)
    assert kernel_matmul(x, x[:0], v[:0], backend=backend).eq(0).all()


def test_a_large_concatenation_on_threads_is_torchs():
    parts = [normal(n, 20, seed=n) for n in (40_000, 0, 3, 17_000)]
    with own_threads(3):
        assert torch.equal(joined(parts), torch.cat(parts))


def test_the_number_of_threads_changes_no_bit():
    x, y = normal(9_000, 5, seed=0, dtype=torch.float32), normal(9_000, seed=1)
    results = []
    for threads in (1, 3):
        with own_threads(threads):
            results.append(Products("laplace").normal(x, x[:900], y[:900], y, y.abs()))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": torch.ones(4, 3)}, ValueError, r"Got \(5, 2\), \(4, 3\), \(4, 1\)"),
        ({"v": torch.ones(5, 1)}, ValueError, "must have shapes"),
        ({"v": torch.ones(4, 1).double()}, ValueError, "v is torch.float64"),
        ({"x": torch.ones(5, 2).long()}, TypeError, "x has dtype torch.int64"),
        ({"x": [[1.0, 2.0]]}, TypeError, "x is a list"),
        ({"z": torch.full((4, 2), torch.nan)}, ValueError, "z holds NaN"),
        ({"kernel": "cosine"}, ValueError, "kernel='cosine'.*laplace"),
        ({"backend": "abacus"}, ValueError, "backend='abacus'.*torch"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        kernel_matmul(**{"x": torch.ones(5, 2), "z": torch.ones(4, 2), "v": torch.ones(4, 1)} | change)


@every_backend
@every_kernel
@pytest.mark.parametrize("k", [1, 6, 33])
def test_local_gps_and_their_gradients_match_autograd(backend, kernel, k):
    offsets, y = normal(11, k, 4, seed=0), normal(11, k, seed=1)
    offsets[0, 0], offsets[1, -1] = 0, offsets[1, 0]  # a query and a neighbour that repeat a row
    inputs = offsets.requires_grad_(), (0.1 * normal(11, k, seed=2).exp()).requires_grad_()
    noise, expected = inputs[1], []
    for q in range(11):
        mean, variance = oracles.gp(kernel, offsets[q], y[q], noise[q], torch.zeros(1, 4))
        energy = y[q] @ torch.linalg.solve(oracles.kernel(kernel, offsets[q], offsets[q]) + noise[q].diag(), y[q])
        expected.append(torch.stack([mean[0], variance[0], energy]))
    expected, local = torch.stack(expected), solve_local(Products(kernel, backend), offsets, noise, y)
    actual, mix = torch.stack(local[:3], 1), normal(11, 3, seed=3)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close((local.weights * y).sum(1), expected[:, 0])
    torch.testing.assert_close(torch.autograd.grad(actual, inputs, mix), torch.autograd.grad(expected, inputs, mix))


@every_backend
def test_a_local_gp_that_cannot_be_factorised_gives_nan_and_spares_the_others(backend):
    offsets, noise = normal(2, 5, 3, seed=0), torch.tensor([[0.1], [-2.0]]).double().expand(2, 5)
    assert solve_local(Products("laplace", backend), offsets, noise, normal(2, 5, seed=1)).mean.isnan().tolist() == [
        False,
        True,
    ]
