"""Functions from the prior by random features, against the kernels' own formulas."""

import numpy as np
import pytest
import torch

import oracles
from oracles import normal
from scalerfm_solvers._kernels import KERNELS, Component, RandomFunctions
from scalerfm_solvers._shards import normals

# The variance of an increment or of a second difference at r is of the order of r to this power.
SMOOTHNESS = {"laplace": 1, "matern32": 3, "matern52": 4, "rbf": 4}


def component(kernel, scales, share=1.0):
    return Component(kernel, *(torch.tensor(each).double() for each in (scales, share)))


def drawn(components, z, bundles, count=100):
    rngs = map(np.random.default_rng, range(bundles))
    return torch.cat([RandomFunctions.of(components, count, 512, 1e-12, rng)(z) for rng in rngs], 1)


@pytest.mark.parametrize("kernel", KERNELS)
def test_draws_have_the_covariance_of_a_sum_of_kernels(kernel):
    z = normal(12, 3, seed=0)
    components = [component(kernel, [0.5, 1, 0.1], 0.7), component("matern32", [2, 3], 0.3)]
    expected = sum(c.share * oracles.kernel(c.kernel, c(z), c(z)) for c in components)
    draws = drawn(components, z, 40, count=250)
    torch.testing.assert_close(draws @ draws.T / 10_000, expected, atol=0.06, rtol=0)


@pytest.mark.parametrize("width", [1, 2, 20])
@pytest.mark.parametrize("kernel", KERNELS)
def test_close_points_differ_as_much_as_the_kernel_says(kernel, width):
    """Second differences, with variances from 0.1 to 1e-9 of the prior's."""
    for size in 1e-1, 1e-5, 1e-9:
        z = torch.zeros(3, width, dtype=torch.float64)
        z[:, 0] = size ** (1 / SMOOTHNESS[kernel]) * torch.arange(3)
        signs = torch.tensor([1.0, -2, 1]).double()
        differences = signs @ drawn([component(kernel, [1] * width)], z, 10)
        expected = signs @ oracles.kernel(kernel, z, z) @ signs
        assert differences.square().mean() / expected == pytest.approx(1, abs=0.25)


def test_hashed_normals_are_independent_across_keys_columns_and_seeds():
    keys = torch.arange(5_000)
    first, second = normals(keys, 3, seed=0), normals(keys, 3, seed=1)
    columns = torch.cat([first[1:], first[:-1], second[1:], second[:-1]], 1)
    torch.testing.assert_close(columns.T.cov(), torch.eye(12).double(), atol=0.06, rtol=0)
    assert torch.equal(normals(keys[[7, 3]], 2, seed=0), first[[7, 3], :2])
