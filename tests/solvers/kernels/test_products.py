"""One contract for every back end, kernel and dtype."""

import sys
from pathlib import Path

import pytest
import torch

import oracles
from oracles import normal, relative_error
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._kernels import KERNELS, Products
from scalerfm_solvers._machine import own_threads

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}
SHAPES = [(3, 2, 2), (301, 67, 8), (7, 4_200, 3), (30, 33, 300), (50, 20, 1)]
WITHOUT_KEOPS = set()  # the kernels that do not fit its formula

every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def skip_if_lacking(backend, kernel):
    if backend == "keops" and kernel in WITHOUT_KEOPS:
        pytest.skip("KeOps has no formula for this kernel")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@every_kernel
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "m", "d"), SHAPES)
def test_products_match_the_dense_matrix(backend, kernel, dtype, n, m, d):
    check_products(backend, kernel, dtype, n, m, d)


@every_kernel
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "m", "d"), [(301, 67, 8), (50, 20, 1)])
def test_keops_products_match_the_dense_matrix(kernel, dtype, n, m, d):
    """Each further width would compile afresh."""
    skip_if_lacking("keops", kernel)
    check_products("keops", kernel, dtype, n, m, d)


def check_products(backend, kernel, dtype, n, m, d):
    x, z = (5 + normal(rows, d, seed=rows, dtype=dtype) / d**0.5 for rows in (n, m))
    z[0] = x[1] = x[0]  # repeated rows
    v = normal(m, 3, seed=1, dtype=dtype)
    wide = normal(m, 37, seed=4, dtype=dtype)
    first = v[:, 0].double()
    y = normal(n, seed=2)
    weight = normal(n, seed=3).exp()
    free = x.double().clone().requires_grad_()
    dense = oracles.kernel(kernel, free, z)
    (gradient,) = torch.autograd.grad((dense @ first).sum(), free)
    dense = dense.detach()

    products = Products(kernel, backend)
    pairs = [
        (kernel_matmul(x, z, v, kernel=kernel, backend=backend), dense @ v.double()),
        (products.matmul(x, z, wide), dense @ wide.double()),
        (products.matrix(x, z), dense),
        (products.normal(x, z, first, y, weight), dense.T @ (weight * (dense @ first - y))),
        (
            products.normal(x, z, v, x[:, :1] * v[:1], weight),
            dense.T @ (weight[:, None] * (dense @ v.double() - x[:, :1] * v[:1])),
        ),
        (products.gram(x, z[:99], weight), dense[:, :99].T * weight @ dense[:, :99]),
        (products.gradient(x, z, first), gradient),
    ]
    assert pairs[0][0].dtype == dtype
    for actual, expected in pairs:
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < TOLERANCE[dtype]


def test_keops_compiles_nothing_more_for_a_lone_row():
    """A formula of its own would take seconds, outside the lock that guards the cache."""
    x = normal(5, 2, seed=0)
    kernel_matmul(x, x, x[:, 0], backend="keops")
    cache = Path(sys.modules["pykeops"].get_build_folder())
    compiled = set(cache.rglob("*.so"))
    assert compiled
    for n, m in (1, 5), (5, 1), (1, 1):
        actual = kernel_matmul(x[:n], x[:m], x[:m, 0], backend="keops")
        assert relative_error(actual, oracles.kernel("laplace", x[:n], x[:m]) @ x[:m, 0]) < 1e-11
    assert set(cache.rglob("*.so")) == compiled


@pytest.mark.parametrize("backend", ["cpu", "torch", "keops"])
@every_kernel
def test_distant_rows_give_zero(backend, kernel):
    skip_if_lacking(backend, kernel)
    x = torch.tensor([[1e3], [1e9], [1e30]])
    assert kernel_matmul(x, torch.zeros(1, 1), torch.ones(1), kernel, backend).tolist() == [0, 0, 0]


@pytest.mark.parametrize("d", [8, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("size", [0.05, 1, 20])
def test_wide_inputs_keep_the_digits_of_close_pairs(d, dtype, tolerance, size):
    z = size * normal(99, d, seed=0) / d**0.5
    gaps = torch.logspace(-8, 0, 99)[:, None]
    x = (z + size * gaps * normal(99, d, seed=1) / d**0.5).to(dtype)
    z = z.to(dtype)
    products = Products("laplace")
    expected = oracles.kernel("laplace", x, z)
    assert (products.matrix(x, z) - expected).abs().max() < tolerance
    assert products.matrix(z, z).diagonal().eq(1).all()
    assert torch.equal(products.matrix(x[1:], z), products.matrix(x, z)[1:])
    far = torch.full_like(z[:1], 1e30)
    assert products.matrix(far, torch.cat([z, far]))[0].tolist() == [0] * 99 + [1]


@pytest.mark.parametrize("backend", ["cpu", "torch", "keops"])
def test_empty_and_strided_inputs(backend):
    x = normal(6, 40, seed=0).T[::2]
    v = normal(20, 2, seed=1)
    expected = oracles.kernel("laplace", x, x) @ v
    assert relative_error(kernel_matmul(x, x, v, backend=backend), expected) < 1e-11
    assert kernel_matmul(x[:0], x, v, backend=backend).shape == (0, 2)
    assert kernel_matmul(x, x[:0], v[:0], backend=backend).eq(0).all()


def test_the_number_of_threads_changes_no_bit():
    x = normal(9_000, 5, seed=0, dtype=torch.float32)
    y = normal(9_000, seed=1)
    results = []
    for threads in (1, 3):
        with own_threads(threads):
            results.append(Products("laplace").normal(x, x[:900], y[:900], y, y.abs()))
    assert torch.equal(*results)


def test_each_devices_thread_leaves_torch_one_thread():
    products = Products("laplace", "torch", ("cpu", "cpu"))
    before = torch.get_num_threads()
    torch.set_num_threads(3)  # which new threads take
    try:
        assert products.on_each_device(2, lambda *_: torch.get_num_threads()) == [1, 1]
    finally:
        torch.set_num_threads(before)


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
    valid = {"x": torch.ones(5, 2), "z": torch.ones(4, 2), "v": torch.ones(4, 1)}
    with pytest.raises(error, match=message):
        kernel_matmul(**valid | change)
