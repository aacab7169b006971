from dataclasses import replace

import numpy as np
import pytest
import torch

import oracles
from oracles import normal
from scalerfm import ExtrapolationWarning, RFMGPRegressor
from scalerfm._metric import Embedding, LocalKernel
from scalerfm._posteriors import (
    DrawOptions,
    ErrorDraws,
    ExactPosterior,
    NystromPosterior,
    PriorMean,
    VecchiaPosterior,
)
from scalerfm._posteriors.vecchia import index_of
from scalerfm_solvers._kernels import KERNELS
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._shards import Rows, in_blocks
from synthetic import BALANCED, PLAIN, PURE, QUICK, covered, rising_noise, rmse, wave

POSTERIORS = ["exact", "nystrom", "vecchia"]
FORMS = [*POSTERIORS, "solved", "bound"]  # the last two are the exact posterior without its matrix
SMOOTH_KERNELS = [kernel for kernel in KERNELS if kernel != "laplace"]
FITTED = Hyperparameters(mean=0.3, scale=2.0, lengthscale=1.0, ridge=0.05)


def sample_rows():
    """Weighted, and the first five are repeated with other targets."""
    x = normal(80, 3, seed=0, dtype=torch.float32)
    x[5:10] = x[:5]
    rows = Rows.of(x, normal(80, seed=1), normal(80, seed=2).exp())
    identity = x.unique(dim=0, return_inverse=True)[1]
    return replace(rows, identity=identity, group=identity)


def lossless(kind, rows, kernel, backend):
    """With every row a centre or a neighbour, each posterior is the exact GP."""
    parameters = {
        "solved": {"solver": "cg", "n_neighbours": 5},
        "bound": {"posterior": "exact", "variance": "bound", "n_neighbours": 80},
    }.get(kind, {})
    estimator = RFMGPRegressor(
        kernel=kernel, backend=backend, tolerance=1e-7, random_state=0, **parameters
    )
    options, context = estimator._configuration()
    shards = in_blocks(rows, 33)
    embedding = Embedding(torch.eye(3).double())
    if kind == "vecchia":
        index = index_of(shards, embedding, None, context)
        own = LocalKernel(torch.tensor(FITTED.ridge, dtype=torch.float64))
        mean = PriorMean(FITTED.mean)
        posterior = VecchiaPosterior(embedding, index, 80, FITTED.ridge, own, mean, FITTED.scale)
    else:
        fit = NystromPosterior.fit if kind == "nystrom" else ExactPosterior.fit
        posterior = fit(shards, embedding, FITTED, options.posterior, context)
    return posterior, options.posterior, context


def expected(kernel, rows, queries):
    mean, variance = oracles.gp(
        kernel, rows.x, rows.y - FITTED.mean, FITTED.ridge / rows.weight, queries
    )
    return FITTED.mean + mean, FITTED.scale * variance


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("kind", FORMS)
def test_without_approximation_each_posterior_is_the_exact_gp(kind, kernel, backend):
    rows = sample_rows()
    queries = normal(25, 3, seed=3, dtype=torch.float32)
    posterior, _, context = lossless(kind, rows, kernel, backend)
    moments = posterior.predict(context.products, Rows.of(queries, torch.zeros(25)))
    torch.testing.assert_close(
        (moments.mean, moments.variance), expected(kernel, rows, queries), atol=1e-4, rtol=0
    )
    assert moments.noise.eq(FITTED.scale * FITTED.ridge).all()
    covariance = FITTED.scale * oracles.gp_covariance(
        kernel, rows.x, FITTED.ridge / rows.weight, queries
    )
    actual = posterior.covariance(context.products, Rows.of(queries, torch.zeros(25)))
    torch.testing.assert_close(actual, covariance, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "kernel"),
    list(zip(FORMS, ["laplace", "rbf", "matern32", "matern52", "laplace"], strict=True)),
)
def test_draws_of_the_error_have_the_exact_gps_correlations(kind, kernel):
    rows = sample_rows()
    queries = torch.cat([normal(10, 3, seed=3, dtype=torch.float32), rows.x[:2], 9 + rows.x[:2]])
    posterior, _, context = lossless(kind, rows, kernel, "cpu")
    draw = ErrorDraws(DrawOptions(4_096, seed=0, cache_bytes=0))
    scores = draw(posterior.rule, context.products, Rows.of(queries, torch.zeros(14))).scores
    covariance = oracles.gp_covariance(kernel, rows.x, FITTED.ridge / rows.weight, queries)
    sd = covariance.diagonal().sqrt()
    torch.testing.assert_close(
        scores @ scores.T / 4_096, covariance / sd / sd[:, None], atol=0.08, rtol=0
    )


@pytest.mark.parametrize("cache_bytes", [0, 1.5e5, 1e8])  # keeps nothing, fills up, keeps all
def test_what_draws_keep_between_chunks_changes_no_value(cache_bytes):
    rows = Rows.of(normal(8_000, 3, seed=0, dtype=torch.float32), normal(8_000, seed=1))
    posterior, _, context = lossless("vecchia", rows[:80], "laplace", "cpu")
    posterior = posterior.rolling(in_blocks(rows), context)
    queries = Rows.of(normal(400, 3, seed=3, dtype=torch.float32), torch.zeros(400))
    at_once, in_chunks = (ErrorDraws(DrawOptions(3, 0, size)) for size in (0, cache_bytes))
    expected = at_once(posterior.rule, context.products, queries).scores
    for chunk in torch.arange(800).split(20):
        actual = in_chunks(posterior.rule, context.products, queries[chunk % 400]).scores
        torch.testing.assert_close(actual, expected[chunk % 400], atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", FORMS)
def test_adding_rows_gives_the_gp_on_all_of_them(kind):
    rows = sample_rows()
    queries = normal(25, 3, seed=3, dtype=torch.float32)
    posterior, options, context = lossless(kind, rows[:7], "laplace", "cpu")
    for part in rows[7:50], rows[50:]:  # the first has repeats of earlier rows
        posterior = posterior.extend(in_blocks(part, 20), options, context)
    moments = posterior.predict(context.products, Rows.of(queries, torch.zeros(25)))
    torch.testing.assert_close(
        (moments.mean, moments.variance), expected("laplace", rows, queries), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "grouped"),
    [
        *((kind, False) for kind in (*POSTERIORS, "bound")),
        ("exact", True),
        ("vecchia", True),
        ("bound", True),
    ],
)
def test_leave_one_out_equals_refitting_without_the_row_or_its_group(kind, grouped):
    rows = sample_rows()
    left_out = rows.position % 7 if grouped else rows.position
    rows = replace(rows, group=left_out, identity=rows.position + 99) if grouped else rows
    posterior, _, context = lossless(kind, rows, "laplace", "cpu")
    moments = posterior.leave_one_out(context.products, rows[:20], None)
    refits = [
        expected("laplace", rows[left_out != left_out[i]], rows.x[i : i + 1]) for i in range(20)
    ]
    torch.testing.assert_close(
        (moments.mean, moments.variance),
        tuple(map(torch.cat, zip(*refits, strict=True))),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(("rows", "kind"), [(300, "exact"), (2_500, "vecchia")])
def test_auto_chooses_by_size(rows, kind):
    assert RFMGPRegressor(**PLAIN).fit(*wave(rows, seed=0)[:2]).posterior_ == kind


@pytest.mark.parametrize("kernel", SMOOTH_KERNELS)
@pytest.mark.parametrize("kind", POSTERIORS)
def test_smooth_kernels_fit_a_function_without_noise(kind, kernel):
    x, _, y, _ = wave(600, seed=0)
    x_test, _, y_test, _ = wave(300, seed=1)
    model = RFMGPRegressor(**PLAIN | {"refine": True}, posterior=kind, kernel=kernel).fit(x, y)
    assert rmse(model.predict(x_test), y_test) < 0.02


def test_refinement_finds_detail_that_the_agop_cannot_see():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (9_000, 4))
    y = 3 * x[:, 1:].sum(1) + np.sin(25 * x[:, 0]) + 0.05 * rng.normal(size=len(x))
    plain, refined = (
        RFMGPRegressor(**PLAIN | PURE | {"refine": on}).fit(x[:8_000], y[:8_000])
        for on in (False, True)
    )
    assert rmse(refined.predict(x[8_000:]), y[8_000:]) < 0.5 * rmse(
        plain.predict(x[8_000:]), y[8_000:]
    )


@pytest.mark.parametrize("kind", POSTERIORS)
def test_the_noise_and_the_functions_error_are_told_apart(kind):
    x, y, *_ = wave(3_000 if kind == "exact" else 8_000, seed=0, noise=rising_noise)
    queries, _, truth, noise = wave(2_000, seed=1, noise=rising_noise)
    model = RFMGPRegressor(**BALANCED, posterior=kind).fit(x, y)
    mean, total = model.predict(queries, return_std=True)
    _, function = model.predict(queries, return_std=True, include_noise=False)
    ratio = np.sqrt(total**2 - function**2) / noise
    assert (np.abs(np.log(np.quantile(ratio, [0.1, 0.5, 0.9]))) < [0.35, 0.2, 0.35]).all()
    # A kernel that expects a rougher function than this one errs towards caution.
    assert 0.25 < np.sqrt(np.mean(((mean - truth) / function) ** 2)) < 1.2


@pytest.mark.parametrize("kind", POSTERIORS)
def test_away_from_the_data_the_std_rises_to_the_priors(kind):
    x, y, *_ = wave(1_500, seed=0)
    model = RFMGPRegressor(
        **QUICK, posterior=kind, tame_outliers=False, calibration_fraction=0
    ).fit(x, y)
    _, std = model.predict(np.outer([0, 3, 6, 20, 1e5], [1, 1, 0]), return_std=True)
    posterior = model._head.posterior
    if kind == "vecchia":
        noise = posterior.kernel.ridge * (1 + posterior.prior_mean.noise_share)
        variance = posterior.scale * (1 + noise) + posterior.prior_mean.variance
    else:
        prior = getattr(posterior, "engine", posterior).hyperparameters
        variance = prior.scale * (1 + prior.ridge)
    assert (np.diff(std) > 0).all()
    assert std[-1] == pytest.approx(y.std() * np.sqrt(float(variance)))
    with pytest.warns(ExtrapolationWarning, match="calibrate.*order_by") as caught:
        model.predict(x + 5)
    assert len(caught) == 1


def test_beyond_the_local_gps_reach_the_noise_still_varies():
    """Each day has a shock that only its own rows reveal, and the noise grows with the mean."""
    rng = np.random.default_rng(0)
    day = np.arange(330).repeat(30)
    level = rng.uniform(1, 10, len(day))
    x = np.c_[day, level]
    y = level * (1 + 0.1 * rng.normal(size=330)[day] + 0.01 * rng.normal(size=len(day)))
    model = RFMGPRegressor(**QUICK).fit(x[day < 300], y[day < 300])
    soon = (day >= 300) & (
        day < 310
    )  # further on, the global model hands over to the prior in its turn
    with pytest.warns(ExtrapolationWarning):
        _, std = model.predict(x[soon], return_std=True)
    assert std[level[soon] > 8].mean() > 2 * std[level[soon] < 3].mean()


def test_groups_keep_an_entitys_rows_from_vouching_for_each_other():
    def entities(count, seed):
        x, y, *_ = wave(count, seed, noise=lambda x: 0.5 + 0 * x[:, 0])
        jitter = 0.01 * np.random.default_rng(seed).normal(size=(5 * count, 4))
        return (
            x.repeat(5, 0) + jitter[:, :3],
            y.repeat(5) + jitter[:, 3],
            np.arange(count).repeat(5),
        )

    x, y, groups = entities(1_500, seed=0)
    x_new, y_new, _ = entities(1_000, seed=1)
    model = RFMGPRegressor(**QUICK, calibration_fraction=0.25)
    assert covered(
        model.fit(x, y, groups=groups).predict_interval(x_new, 0.9), y_new
    ).mean() == pytest.approx(0.9, abs=0.05)
    with pytest.warns(ExtrapolationWarning):
        model.fit(x, y).predict(x_new)


def test_heavier_rows_pull_harder():
    x, y, truth, _ = wave(1_500, seed=0)
    trusted = np.arange(len(x)) % 2 == 0
    y = np.where(trusted, y, y + 3 * np.random.default_rng(1).normal(size=len(x)))
    for kind in POSTERIORS:
        model = RFMGPRegressor(**PLAIN, posterior=kind)
        weighted = rmse(model.fit(x, y, sample_weight=np.where(trusted, 900, 1)).predict(x), truth)
        assert weighted < 0.4 * rmse(model.fit(x, y).predict(x), truth)
