"""The local GP at every distance: its sum of kernels, its far neighbours, and its variance in gaps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import oracles
from oracles import normal
from scalerfm import RFMGPRegressor, load
from scalerfm._metric import Embedding, LocalKernel
from scalerfm._posteriors import PriorMean, VecchiaPosterior
from scalerfm_solvers._kernels import ON_HOST, Component
from scalerfm_solvers._neighbours import NestedSamples, build_index
from scalerfm_solvers._shards import IN_MEMORY, Rows, gather, in_blocks
from synthetic import BALANCED, QUICK, covered, matern_field, rmse

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

RIDGE, NUGGET, SCALE = 0.05, 0.1, 2.0
COMPONENTS = (
    Component("laplace", torch.tensor([3.0, 1.0]).double(), torch.tensor(0.3).double()),
    Component("rbf", torch.tensor([0.2]).double(), torch.tensor(0.7).double()),
)


def local_gp(rows, k, sizes=(), nugget=None, threshold=1.0):
    index = build_index(ON_HOST, in_blocks(rows), seed=0)
    kernel = LocalKernel(torch.tensor(RIDGE, dtype=torch.float64), COMPONENTS, nugget)
    samples = NestedSamples.of(index.shards(IN_MEMORY), list(sizes), seed=0)
    identity = Embedding(torch.eye(2).double())
    return VecchiaPosterior(
        identity, index, k, RIDGE, kernel, PriorMean(), SCALE, samples, threshold
    )


def table(n, seed=0):
    return Rows.of(normal(n, 2, seed=seed, dtype=torch.float32), normal(n, seed=seed + 1))


def test_with_a_nugget_a_repeat_gets_the_dense_gps_mean_and_variance():
    rows = table(40)
    x = torch.cat([rows.x[:3], table(3, seed=5).x])
    posterior = local_gp(rows, 40, nugget=torch.tensor(NUGGET, dtype=torch.float64))
    moments = posterior.predict(ON_HOST, Rows.of(x, torch.zeros(6)))

    among = oracles.kernel_sum(COMPONENTS, rows.x, rows.x) + (RIDGE + NUGGET) * torch.eye(40)
    cross = oracles.kernel_sum(COMPONENTS, rows.x, x) + NUGGET * (rows.x[:, None] == x).all(2)
    weights = torch.linalg.solve(among, cross)
    total = SCALE * (1 + NUGGET + RIDGE - (weights * cross).sum(0))
    torch.testing.assert_close(
        (moments.mean, moments.total), (rows.y @ weights, total), atol=1e-5, rtol=0
    )


def test_novel_queries_get_far_neighbours_and_the_covariance_is_that_of_their_errors():
    rows = table(300)
    queries = Rows.of(torch.cat([0.1 * table(4, seed=3).x, 4 + table(4, seed=7).x]), torch.zeros(8))
    posterior = local_gp(rows, 8, sizes=(100, 20), threshold=0.5)
    near = posterior.conditioning(ON_HOST, queries).near
    counts = (near.weight > 0).sum(1)
    assert (counts[:4] == 8).all()
    assert (counts[4:] > 8).all()

    # Each query's dense GP on its own neighbours, which must all differ.
    weights = torch.zeros(8, 300).double()
    among = oracles.kernel_sum(COMPONENTS, rows.x, rows.x) + RIDGE * torch.eye(300)
    cross = oracles.kernel_sum(COMPONENTS, rows.x, queries.x)
    for q in range(8):
        own = near.position[q][near.weight[q] > 0]
        weights[q, own] = torch.linalg.solve(among[own][:, own], cross[own, q])
    prior = oracles.kernel_sum(COMPONENTS, queries.x, queries.x)
    covariance = prior - weights @ cross - (weights @ cross).T + weights @ among @ weights.T
    actual = posterior.mean(ON_HOST, queries), posterior.covariance(ON_HOST, queries)
    torch.testing.assert_close(actual, (weights @ rows.y, SCALE * covariance), atol=1e-5, rtol=0)


def test_halving_the_neighbours_changes_nothing_for_a_novel_query():
    rows = table(300)
    queries = Rows.of(torch.cat([0.1 * table(4, seed=3).x, 4 + table(4, seed=7).x]), torch.zeros(8))
    whole, half = (local_gp(rows, k, sizes=(100, 20), threshold=0.5) for k in (32, 16))
    halved = whole.with_half_the_nearest()
    expected = torch.cat([half.mean(ON_HOST, queries[:4]), whole.mean(ON_HOST, queries[4:])])
    torch.testing.assert_close(halved.mean(ON_HOST, queries), expected)
    moments = halved.predict(ON_HOST, queries)
    torch.testing.assert_close(halved.covariance(ON_HOST, queries).diagonal(), moments.variance)


def test_nested_samples_that_are_extended_are_those_of_all_the_rows():
    rows = table(2_000)
    whole = NestedSamples.of(in_blocks(rows, 300), [200, 25], seed=1)
    grown = NestedSamples.of(in_blocks(rows[:900]), [200, 25], seed=1).extended(
        in_blocks(rows[900:])
    )

    def positions(samples):
        return [set(gather(each.shards(IN_MEMORY)).position.tolist()) for each in samples.indexes]

    larger, smaller = positions(whole)
    assert positions(grown) == [larger, smaller]
    assert (len(larger), len(smaller)) == (200, 25)
    assert smaller < larger


@pytest.fixture(scope="module")
def clouded():
    """A model of a field with two scales, and the rows that clouds hid from it."""
    rng = np.random.default_rng(0)
    x = rng.random((12_000, 2))
    truth = matern_field(1.5, 0.3, rng)(x) + 0.5 * matern_field(1.5, 0.02, rng)(x)
    y = truth + 0.1 * rng.normal(size=len(x))
    hidden = matern_field(2.5, 0.08, rng)(x) > 0.6
    return (
        RFMGPRegressor(**BALANCED).fit(x[~hidden], y[~hidden]),
        x[hidden],
        y[hidden],
        truth[hidden],
    )


def test_in_gaps_the_intervals_cover_and_the_std_is_the_true_error(clouded):
    model, x, y, truth = clouded
    mean, std = model.predict(x, return_std=True, include_noise=False)
    assert len(model._head.posterior.kernel.components) > 1
    assert 0.91 < covered(model.predict_interval(x), y).mean() < 0.985
    assert 0.8 < np.sqrt(np.mean(std**2)) / rmse(mean, truth) < 1.25


def test_far_neighbours_lower_the_error_in_gaps_and_are_saved(clouded, tmp_path):
    model, x, _, truth = clouded
    model.save(tmp_path)
    loaded = load(tmp_path)
    np.testing.assert_array_equal(loaded.predict_interval(x[:200]), model.predict_interval(x[:200]))
    head = loaded._head
    without = replace(head, posterior=replace(head.posterior, samples=NestedSamples()))
    loaded._model = loaded._model.with_heads([without])
    assert rmse(model.predict(x), truth) < rmse(loaded.predict(x), truth)


def test_a_field_with_one_scale_gets_its_true_error_and_a_small_model(tmp_path):
    rng = np.random.default_rng(1)
    x = rng.random((9_000, 2))
    truth = matern_field(1.5, 0.1, rng)(x)
    y = truth + 0.3 * rng.normal(size=len(x))
    model = RFMGPRegressor(**BALANCED | {"n_centres": 1_000}).fit(x[:7_000], y[:7_000])
    mean, std = model.predict(x[7_000:], return_std=True, include_noise=False)
    assert 0.8 < np.sqrt(np.mean(std**2)) / rmse(mean, truth[7_000:]) < 1.25
    model.save(tmp_path)
    one_factor = 8 * 1_000**2
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.npy")) < one_factor / 2


def test_the_std_counts_the_noise_that_the_global_fit_has_learned():
    rng = np.random.default_rng(0)
    x = rng.random((23_000, 6))
    truth = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    y = truth + rng.normal(size=len(x))
    model = RFMGPRegressor(random_state=0).fit(x[:20_000], y[:20_000])
    assert model._head.posterior.prior_mean.noise_share > 0.01
    mean, std = model.predict(x[20_000:], return_std=True, include_noise=False)
    assert 0.8 < np.sqrt(np.mean(std**2)) / rmse(mean, truth[20_000:]) < 1.25


def test_a_named_kernel_and_a_fixed_metric_hold_for_every_term():
    rng = np.random.default_rng(0)
    x = rng.random((2_500, 2))
    y = matern_field(1.5, 0.2, rng)(x * [1, 3]) + 0.1 * rng.normal(size=len(x))
    model = RFMGPRegressor(**QUICK, kernel="laplace", feature_matrix="identity").fit(x, y)
    components = model._head.posterior.kernel.components
    assert {each.kernel for each in components} == {"laplace"}
    assert all(len(each.scales.unique()) == 1 for each in components)


@pytest.mark.parametrize(("order", "kernel"), [(0.5, "laplace"), (1.5, "matern32")])
def test_a_short_noisy_table_gets_its_fields_own_smoothness_and_so_its_true_error(order, kernel):
    rng = np.random.default_rng(0)
    x = rng.random((4_500, 2))
    truth = matern_field(order, 0.1, rng)(x)
    y = truth + 0.3 * rng.normal(size=len(x))
    model = RFMGPRegressor(random_state=0, calibration=None).fit(x[:1_500], y[:1_500])
    mean, std = model.predict(x[1_500:], return_std=True, include_noise=False)
    assert model.kernel_ == kernel
    assert 0.8 < np.sqrt(np.mean(std**2)) / rmse(mean, truth[1_500:]) < 1.25
