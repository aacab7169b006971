"""Local GPs and their hand-written gradients, against dense GPs and autograd."""

import pytest
import torch

import oracles
from oracles import normal
from scalerfm_solvers._kernels import KERNELS, Component, Products
from scalerfm_solvers._neighbours import solve_local

every_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])


def dense_answers(kernel, offsets, noise, y):
    """One query's mean, variance and energy."""
    mean, variance = oracles.gp(kernel, offsets, y, noise, torch.zeros(1, offsets.shape[1]))
    energy = y @ torch.linalg.solve(oracles.kernel(kernel, offsets, offsets) + noise.diag(), y)
    return torch.stack([mean[0], variance[0], energy])


@every_backend
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("k", [1, 6, 33])
def test_local_gps_and_their_gradients_match_autograd(backend, kernel, k):
    offsets = normal(11, k, 4, seed=0)
    offsets[0, 0] = 0  # a query that repeats a row
    offsets[1, -1] = offsets[1, 0]  # and a neighbour that does
    y = normal(11, k, seed=1)
    noise = 0.1 * normal(11, k, seed=2).exp()
    free = (offsets.requires_grad_(), noise.requires_grad_())
    expected = torch.stack([dense_answers(kernel, offsets[q], noise[q], y[q]) for q in range(11)])

    local = solve_local(Products(kernel, backend), offsets, noise, y)
    actual = torch.stack([local.mean, local.variance, local.energy], 1)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close((local.weights * y).sum(1), expected[:, 0])
    upstream = normal(11, 3, seed=3)
    gradients = [torch.autograd.grad(each, free, upstream) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)


@every_backend
def test_a_local_gp_that_cannot_be_factorised_gives_nan_and_spares_the_others(backend):
    offsets = normal(2, 5, 3, seed=0)
    noise = torch.tensor([[0.1], [-2.0]]).double().expand(2, 5)
    local = solve_local(Products("laplace", backend), offsets, noise, normal(2, 5, seed=1))
    assert local.mean.isnan().tolist() == [False, True]


@every_backend
@pytest.mark.parametrize("kernel", KERNELS)
def test_several_outputs_match_one_at_a_time_in_values_and_gradients(backend, kernel):
    offsets = normal(11, 9, 4, seed=0)
    noise = 0.1 * normal(11, 9, seed=2).exp()
    y = normal(11, 9, 3, seed=1)
    free = (offsets.requires_grad_(), noise.requires_grad_())
    expected = torch.stack(
        [
            dense_answers(kernel, offsets[q], noise[q], y[q, :, t])
            for q in range(11)
            for t in range(3)
        ]
    )

    local = solve_local(Products(kernel, backend), offsets, noise, y)
    variance = local.variance.view(11, -1).expand(11, 3)
    actual = torch.stack([local.mean, variance, local.energy], 2).flatten(0, 1)

    torch.testing.assert_close(actual, expected)
    upstream = normal(33, 3, seed=3)
    gradients = [torch.autograd.grad(each, free, upstream) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)


@every_backend
@pytest.mark.parametrize("names", [("matern32",), ("laplace", "rbf", "matern52")])
def test_a_sum_of_kernels_and_its_gradients_match_autograd(backend, names):
    offsets = normal(11, 7, 4, seed=0).requires_grad_()
    noise = (0.1 * normal(11, 7, seed=2).exp()).requires_grad_()
    y = normal(11, 7, seed=1)
    scales = normal(len(names), 4, seed=4).exp().requires_grad_()
    logits = normal(len(names), seed=5).requires_grad_()
    components = tuple(
        Component(name, scales[c, : 4 - c], logits.softmax(0)[c]) for c, name in enumerate(names)
    )

    def dense(q):
        points = torch.nn.functional.pad(offsets[q], (0, 0, 0, 1))
        k = oracles.kernel_sum(components, points, points)
        inverse = torch.linalg.inv(k[:-1, :-1] + noise[q].diag())
        cross = k[-1, :-1]
        return torch.stack(
            [cross @ inverse @ y[q], 1 - cross @ inverse @ cross, y[q] @ inverse @ y[q]]
        )

    expected = torch.stack([dense(q) for q in range(11)])
    local = solve_local(Products("laplace", backend), offsets, noise, y, components)
    actual = torch.stack([local.mean, local.variance, local.energy], 1)

    torch.testing.assert_close(actual, expected)
    free, upstream = (offsets, noise, scales, logits), normal(11, 3, seed=3)
    gradients = [
        torch.autograd.grad(each, free, upstream, retain_graph=True, materialize_grads=True)
        for each in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)
