from dataclasses import replace

import pytest
import torch

import oracles
from oracles import normal, relative_error
from scalerfm._metric import factorise
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import agop, fit_likelihood
from scalerfm_solvers._linear import choose_centres, nystrom_factors, solve_direct, solve_nystrom
from scalerfm_solvers._linear.cg import conjugate_gradient
from scalerfm_solvers._linear.nystrom_factorisation import JITTER
from scalerfm_solvers._shards import Rows, in_blocks

every_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])
every_kernel = pytest.mark.parametrize("kernel", oracles.PROFILES)


@pytest.fixture
def rows():
    """Weighted, and the first 20 are repeated."""
    x = normal(400, 4, seed=0, dtype=torch.float32)
    x[20:40] = x[:20]
    rows = Rows.of(x, x[:, 0].sin() + 0.1 * normal(400, seed=1), normal(400, seed=2).exp())
    return replace(rows, identity=x.unique(dim=0, return_inverse=True)[1])


@every_backend
@every_kernel
def test_direct_solve(rows, backend, kernel):
    noise = 0.01 / rows.weight
    solution = solve_direct(Products(kernel, backend), rows.x, rows.y, noise)
    expected = torch.linalg.solve(oracles.kernel(kernel, rows.x, rows.x) + noise.diag(), rows.y)
    assert relative_error(solution.value, expected) < 1e-8
    assert solution.residual < 1e-10


def test_a_singular_matrix_is_an_error_and_not_a_hidden_jitter(rows):
    with pytest.raises(FloatingPointError, match=r"singular.*Raise `ridge`"):
        solve_direct(Products("rbf"), rows.x / 100, rows.y, torch.zeros(400))


@every_backend
@every_kernel
@pytest.mark.parametrize("ridge", [1e-4, 0.5])
def test_nystrom_mean_and_variance(rows, backend, kernel, ridge):
    products = Products(kernel, backend)
    shards = in_blocks(rows, 150)
    queries = normal(30, 4, seed=3)
    centres = choose_centres(shards, 60, seed=0)
    noise = ridge / rows.weight
    mean, variance = oracles.nystrom_gp(kernel, rows.x, rows.y, noise, centres, JITTER, queries)
    total = float(rows.weight.sum())
    falkon = nystrom_factors(products, centres, ridge, total)
    exact = nystrom_factors(products, centres, ridge, total, gram_rows=shards)

    assert len(centres.unique(dim=0)) == 60
    assert relative_error(exact.variance(products, queries), variance) < 1e-6
    assert relative_error(sum(exact.variance_parts(products, queries)), variance) < 1e-6
    for factors, most_steps in (falkon, 100), (exact, 3):
        solution = solve_nystrom(products, shards, factors, tolerance=1e-6, max_steps=most_steps)
        assert solution.status == "converged"
        assert (
            relative_error(oracles.kernel(kernel, queries, centres) @ solution.value, mean) < 1e-4
        )


def test_the_nystrom_variance_of_many_centres_and_queries(rows):
    products = Products("laplace")
    queries = normal(1_100, 4, seed=3)
    centres = rows.x[40:340]
    noise = 0.01 / rows.weight
    factors = nystrom_factors(products, centres, 0.01, float(rows.weight.sum()), in_blocks(rows))
    _, expected = oracles.nystrom_gp("laplace", rows.x, rows.y, noise, centres, JITTER, queries)
    assert relative_error(factors.variance(products, queries), expected) < 1e-6
    assert relative_error(sum(factors.variance_parts(products, queries)), expected) < 1e-6


def test_a_long_tables_sample_preconditions_better_than_its_centres():
    products = Products("laplace")
    x = normal(80_000, 6, seed=0, dtype=torch.float32).exp() / 20
    shards = in_blocks(Rows.of(x, (9 * x[:, 0]).sin()))
    sampled = factorise(shards, 0.005, 100, Context(products))
    plain = nystrom_factors(products, sampled.centres, 0.005, len(x))
    quick, slow = (solve_nystrom(products, shards, each, 1e-4, 200) for each in (sampled, plain))
    assert quick.steps < 0.75 * slow.steps
    cross = oracles.kernel("laplace", x[:500], plain.centres)
    assert relative_error(cross @ quick.value, cross @ slow.value) < 1e-3


def test_nystrom_reaches_a_tolerance_that_float32_cannot(rows):
    products = Products("laplace")
    rows = rows.at(rows.x / 1_000)
    factors = nystrom_factors(products, rows.x[40:140], 1e-6, float(rows.weight.sum()))
    solution = solve_nystrom(products, in_blocks(rows), factors, tolerance=1e-7, max_steps=200)
    assert solution.residual < 2e-7


def test_conjugate_gradient_reports_each_status_with_the_true_residual():
    spectrum = torch.logspace(0, 4, 50, dtype=torch.float64)[:, None]
    b = normal(50, 1, seed=0)
    capped = conjugate_gradient(lambda v: spectrum * v, b, 1e-8, max_steps=3)
    assert (capped.status, capped.steps) == ("max_steps", 3)
    assert capped.residual == pytest.approx(relative_error(spectrum * capped.value, b))
    assert conjugate_gradient(lambda v: spectrum * v, b, 1e-8, 500).status == "converged"
    rounded = conjugate_gradient(lambda v: (spectrum * v).float().double(), b, 1e-12, 5_000)
    assert rounded.status == "stalled"
    with pytest.raises(FloatingPointError, match="not finite"):
        conjugate_gradient(lambda v: v * torch.nan, b, 1e-8, 5)


@every_backend
@every_kernel
@pytest.mark.parametrize("centred", [False, True])
def test_agop_matches_autograd_on_repeated_rows(rows, backend, kernel, centred):
    alpha = normal(400, seed=4)
    free = rows.x.double().requires_grad_()
    share = rows.weight / rows.weight.sum()
    (gradient,) = torch.autograd.grad((oracles.kernel(kernel, free, rows.x) @ alpha).sum(), free)
    if centred:
        gradient = gradient - share @ gradient
    actual = agop(Products(kernel, backend), in_blocks(rows, 150), rows.x, alpha, centred)
    assert relative_error(actual, gradient.T * share @ gradient) < 1e-5


@every_kernel
def test_the_fitted_likelihood_beats_the_truth_and_its_own_neighbours(kernel):
    x = normal(400, 2, seed=0)
    weight = normal(400, seed=1).exp()

    def law(mean, scale, lengthscale, ridge):
        z = x / lengthscale
        covariance = scale * (oracles.kernel(kernel, z, z) + (ridge / weight).diag())
        return torch.distributions.MultivariateNormal(torch.full_like(weight, mean), covariance)

    truth = law(3.0, 2.0, 0.7, 0.05)
    y = truth.mean + truth.scale_tril @ normal(400, seed=2)
    fitted = vars(fit_likelihood(Products(kernel), Rows.of(x, y, weight)))
    best = law(**fitted).log_prob(y)
    assert best > truth.log_prob(y)
    for name, value in fitted.items():
        for factor in 0.8, 1.25:
            assert best > law(**fitted | {name: value * factor}).log_prob(y)


@pytest.mark.parametrize("kernel", ["matern52", "rbf"])
def test_leverages_survive_a_smooth_kernel_with_a_tiny_ridge(kernel):
    """The oracle takes a QR factorisation of the features, and so forms no Gram matrix."""
    ridge = 1e-7
    x = normal(3_000, 3, seed=0, dtype=torch.float32) / 20
    rows = Rows.of(x, x.sum(1), normal(3_000, seed=1).exp())
    centres = x[:300]
    products = Products(kernel)
    factors = nystrom_factors(products, centres, ridge, rows.weight.sum(), in_blocks(rows, 2_500))
    leverages = rows.weight * factors.variance_parts(products, x)[1] / ridge

    identity = torch.eye(300, dtype=torch.float64)
    prior = torch.linalg.cholesky(oracles.kernel(kernel, centres, centres) + JITTER * identity)
    features = torch.linalg.solve(prior, oracles.kernel(kernel, centres, x)).T
    basis, _ = torch.linalg.qr(
        torch.cat([features * rows.weight.sqrt()[:, None], ridge**0.5 * identity])
    )
    assert relative_error(leverages, basis[:3_000].square().sum(1)) < 1e-3
