import copy
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

from oracles import normal, relative_error
from scalerfm import RFMGPRegressor
from scalerfm._conformal import Calibration, Scored
from scalerfm._conformal.selection import SortedRuns
from scalerfm._noise import KernelBasis
from scalerfm._noise.model import StudentT
from scalerfm._quantiles.sharp import Pinball, _starting_knots
from scalerfm._setup import Plan
from scalerfm_solvers._learning import Adam
from scalerfm_solvers._machine import map_tensors, own_threads
from synthetic import PLAIN, QUICK, WITH_TREES, covered, rising_noise, wave

LEVELS = np.array([0.01, 0.025, 0.1, 0.3, 0.5, 0.51, 0.8, 0.975, 0.99])


def calibration_of(blocks):
    return Calibration.fit_each([block] for block in blocks)[0]


def blocks(scores, size=50_000):
    return (Scored(part, part, part) for part in np.split(scores, range(size, len(scores), size)))


def test_ranks_are_rounded_outwards():
    calibration = calibration_of(blocks(np.arange(39.0, 0, -1)))
    assert calibration.pooled.at(np.array([(1 - 0.95) / 2, 0.06, 0.5, 0.94, 0.975])).round(
        6
    ).tolist() == [
        1,
        2,
        20,
        38,
        39,
    ]
    with pytest.raises(ValueError, match="at least 40 calibration rows, but the model has 39"):
        calibration.require(np.array([0.5, 0.9755]), "this")


@pytest.mark.parametrize("order", ["random", "sorted", "tied"])
def test_streamed_order_statistics_are_exact(order):
    scores = np.random.default_rng(0).normal(size=400_000)
    scores = {"random": scores, "sorted": np.sort(scores), "tied": scores.round(1)}[order]
    levels = np.array([0.0001, 0.025, 0.5, 0.975, 0.99999])
    ranks = np.array([40, 10_000, 200_001, 390_001, 399_997])
    pooled = calibration_of(blocks(scores)).pooled
    ordered = np.sort(scores)
    np.testing.assert_allclose(pooled.at(levels), ordered[ranks - 1], atol=1e-8)
    lower, upper = pooled.at(np.array([0.12345, 0.87655]))  # between the levels that are kept
    assert ordered[49_200 - 1] - 1e-8 <= lower <= ordered[49_380 - 1]
    assert ordered[350_621 - 1] <= upper <= ordered[350_801 - 1] + 1e-8


def test_selection_orders_by_series_and_then_by_value():
    with tempfile.TemporaryFile() as scratch:
        runs = SortedRuns(scratch)
        runs.add(np.array([1, 0, 1]), np.array([-5.0, 7.0, 2.0]), np.ones(3))
        runs.add(np.array([0, 1]), np.array([3.0, 0.0]), np.ones(2))
        selected = runs.select([np.arange(1, 3), np.arange(1, 4)])
    assert [each.tolist() for each in selected] == [[3, 7], [-5, 0, 2]]


def test_weighted_ranks_are_those_of_a_dense_sort():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=300_000)
    weight = np.where(scores > 0, 5, 1) * rng.exponential(size=len(scores))
    parts = np.split(np.c_[scores, weight], 6)
    pooled = calibration_of(Scored(s, s, s, weight=w) for s, w in (each.T for each in parts)).pooled
    expected = np.quantile(scores, LEVELS, weights=weight, method="inverted_cdf")
    np.testing.assert_allclose(pooled.at(LEVELS), expected, atol=2e-3)
    assert pooled.std_scale == pytest.approx(np.average(scores**2, weights=weight) ** 0.5)


def test_equal_weights_of_any_size_give_the_plain_ranks():
    scores = np.random.default_rng(0).normal(size=999)
    pooled = calibration_of([Scored(scores, scores, scores, weight=0.1)]).pooled
    np.testing.assert_array_equal(pooled.values, np.sort(scores))


def test_uneven_weights_keep_the_coverage_of_observations():
    """Of 60 rows, some 22 count. Plain weighted quantiles would cover 0.77."""
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(300):
        scores = rng.random(60)
        scored = Scored(scores, scores, scores, weight=rng.lognormal(size=60))
        coverages.append(np.diff(calibration_of([scored]).pooled.at(np.array([0.1, 0.9]))))
    assert 0.8 <= np.mean(coverages) < 0.87


def test_memory_does_not_grow_with_the_calibration_rows():
    peaks = []
    rng = np.random.default_rng(0)
    for count in (10, 60):
        tracemalloc.start()
        calibration_of(Scored(*rng.normal(size=(3, 50_000))) for _ in range(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_the_guarantee_holds_over_many_small_calibration_sets():
    """Each tail of 24 scores has rank ⌊25 × 0.1⌋ = 2, so mean coverage is 21/25. Plain quantiles give 0.74."""
    x, y, *_ = wave(400 + 300 * 24 + 4_000, seed=0, noise=rising_noise)
    model = RFMGPRegressor(**QUICK, calibration_fraction=0).fit(x[:400], y[:400])
    test = np.arange(4_000) + len(x) - 4_000
    coverages = []
    for first in range(400, test[0], 24):
        model.calibrate(x[first : first + 24], y[first : first + 24])
        rows = np.random.default_rng(first).choice(test, 19)
        coverages.append(covered(model.predict_interval(x[rows], 0.8), y[rows]).mean())
    assert np.mean(coverages) == pytest.approx(21 / 25, abs=3.5 * np.std(coverages) / 300**0.5)


@pytest.mark.parametrize("calibration", ["sharp", "sharp-gp", "scaled", "residual"])
@pytest.mark.parametrize("posterior", ["exact", "nystrom", "vecchia"])
def test_every_calibration_works_with_every_posterior(posterior, calibration):
    x, y, *_ = wave(3_000, 0, rising_noise)
    x_test, y_test, *_ = wave(5_000, 1, rising_noise)
    model = RFMGPRegressor(
        **QUICK,
        refine=False,
        posterior=posterior,
        calibration=calibration,
        calibration_fraction=0.7,
    )
    quantiles = model.fit(x, y).predict_quantiles(x_test, LEVELS)
    error = np.sqrt(LEVELS * (1 - LEVELS) * (1 / 2_100 + 1 / 5_000))
    assert model.n_calibration_rows_ == 2_100
    assert (np.abs((y_test[:, None] <= quantiles).mean(0) - LEVELS) < 4 * error).all()
    assert (np.diff(quantiles) >= 0).all()

    levels = model.predict_cdf(x_test[:40], y_test[:40]).clip(0.001, 0.999)
    at, above = (
        np.diag(model.predict_quantiles(x_test[:40], each)) for each in (levels, levels + 1e-4)
    )
    assert ((at <= y_test[:40] + 1e-7) & (y_test[:40] < above)).all()


def test_one_wild_score_hardly_widens_the_starting_quantiles():
    z = normal(10_000, seed=0, dtype=torch.float32)
    z[0] = 1e8
    levels = torch.tensor([0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995])
    grid = torch.special.ndtri(levels.double())
    _, gaps = _starting_knots(z, levels, grid)
    torch.testing.assert_close(gaps, grid.diff(), rtol=0.25, atol=0)


def test_sharp_gp_is_narrower_than_scaled_where_the_noise_varies():
    x, y, *_ = wave(6_000, 0, rising_noise)
    held = wave(10_000, 1, rising_noise)[:2]
    models = (
        RFMGPRegressor(**PLAIN | {"calibration": name}).fit(x, y) for name in ("scaled", "sharp-gp")
    )
    scaled, sharp = (
        model.calibrate(*held).evaluate(*held) for model in models
    )  # which makes the coverages equal
    assert sharp.coverage == pytest.approx(scaled.coverage, abs=1e-3)
    assert sharp.width < 0.85 * scaled.width


def test_sharp_follows_a_skew_that_changes_sides():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (16_000, 2))
    y = x[:, 0] + np.sign(x[:, 1]) * (rng.exponential(size=len(x)) - 1)
    models = (
        RFMGPRegressor(**QUICK, refine=False, calibration=name) for name in ("scaled", "sharp")
    )
    scaled, sharp = (
        model.fit(x[:10_000], y[:10_000]).evaluate(x[10_000:], y[10_000:]) for model in models
    )
    assert sharp.interval_score < 0.85 * scaled.interval_score


@pytest.mark.parametrize(
    ("draw", "parameters"),
    [
        (
            lambda mean, rng: np.exp(mean + 0.5 * rng.normal(size=len(mean))),
            {"target_transform": "log"},
        ),
        (lambda mean, rng: mean + 0.2 * rng.standard_t(1.5, len(mean)), {}),
        (
            lambda mean, rng: (rng.random(len(mean)) < 0.3) * rng.gamma(2, np.exp(mean)),
            {"target_bounds": (0, None)},
        ),
        (
            lambda mean, rng: rng.poisson(np.exp(mean)),
            {"target_transform": "log1p", "target_bounds": (0, None)},
        ),
        (lambda mean, rng: mean.round(), {}),
    ],
    ids=["skewed", "heavy-tailed", "zero-inflated", "counts", "steps"],
)
@pytest.mark.filterwarnings("ignore:.*far beyond the tail")
def test_hard_targets_are_covered(draw, parameters):
    x, _, mean, _ = wave(10_000, seed=0)
    y = draw(mean, np.random.default_rng(1))
    model = RFMGPRegressor(**QUICK, **parameters, calibration_fraction=0.4).fit(
        x[:5_000], y[:5_000]
    )
    intervals = model.predict_interval(x[5_000:], 0.9)
    assert covered(intervals, y[5_000:]).mean() > 0.875
    assert np.median(np.diff(intervals)) < np.ptp(np.quantile(y, [0.05, 0.95]))
    assert not parameters or intervals.min() >= 0


def test_under_a_log_transform_predict_gives_the_mean_and_not_the_median():
    x, log_y, mean, _ = wave(6_000, seed=0, noise=lambda x: 0.8 + 0 * x[:, 0])
    model = RFMGPRegressor(**PLAIN, target_transform="log").fit(x, np.exp(log_y))
    assert np.median(model.predict(x) / np.exp(mean + 0.8**2 / 2)) == pytest.approx(1, abs=0.07)
    assert model.predict_cdf(x[:2], [-1.0, 0.0]).tolist() == [0, 0]


def test_repeated_rows_are_recognised_without_harming_the_others():
    x, y, *_ = wave(6_000, seed=0, noise=lambda x: 0.5 + 0 * x[:, 0])
    rows = np.concatenate([np.arange(3_000), np.arange(1_500)])
    model = RFMGPRegressor(**QUICK).fit(x[rows], y[rows])
    with pytest.warns(UserWarning, match="ones that the model was fitted to"):
        repeats = model.evaluate(x[:1_500], y[:1_500])
    fresh = model.evaluate(x[3_000:], y[3_000:])
    assert repeats.width < 0.3 * fresh.width
    assert fresh.rmse < 0.55
    assert fresh.coverage > 0.9


def test_a_small_table_calibrates_on_every_row_and_keeps_them_all():
    model = RFMGPRegressor(**QUICK).fit(*wave(300, seed=0)[:2])
    assert model.n_calibration_rows_ == len(model._head.posterior.engine.rows) == 300
    assert 0.85 < model.evaluate(*wave(3_000, seed=1)[:2], coverage=0.9).coverage < 0.97


def test_no_calibration_row_reaches_the_fit(model, train, test):
    with model._training(train, y="minutes") as (table, options, *_):
        (held,) = table.batches.map(Plan.of(table, options).split.calibrates)
    changed = train.copy()
    changed.loc[held, ["minutes", "km", "zone"]] = 500.0, -3.0, "elsewhere"
    other = RFMGPRegressor(**WITH_TREES).fit(changed, "minutes")
    assert held.sum() == model.n_calibration_rows_ == 300
    np.testing.assert_array_equal(other.predict(test), model.predict(test))
    assert other.predict_interval(test).min() > model.predict_interval(test).max()


def test_calibrate_keeps_the_mean_and_gives_unit_z_scores(model, test):
    noisy = test.assign(minutes=test.minutes + np.random.default_rng(0).normal(0, 5, len(test)))
    recalibrated = copy.copy(model).calibrate(noisy)
    mean, std = recalibrated.predict(noisy, return_std=True)
    np.testing.assert_array_equal(mean, model.predict(test))
    assert np.mean(((noisy.minutes - mean) / std) ** 2) == pytest.approx(1)


def test_groups_are_calibrated_alone_unless_small_or_unseen():
    def table(n, seed):
        x, _, mean, _ = wave(n, seed)
        rng = np.random.default_rng(seed)
        site = rng.choice(["calm", "wild", "scarce", "rare"], n, p=[0.6, 0.37, 0.025, 0.005])
        y = mean + np.where(site == "calm", 0.1, 1) * rng.normal(size=n)
        return pd.DataFrame(x, columns=list("abc")).assign(site=site, y=y)

    pooled = (
        RFMGPRegressor(**PLAIN, features=list("abc"))
        .fit(table(1_000, 0), "y")
        .calibrate(table(6_000, 1))
    )
    model = copy.copy(pooled).calibrate(table(6_000, 1), by="site")
    test = table(6_000, 2)
    before, after = (
        each.evaluate(test, by="site", coverage=0.9).by_group for each in (pooled, model)
    )
    assert before["wild"].coverage < 0.8
    assert [after[site].coverage for site in ("calm", "wild")] == pytest.approx(
        [0.9, 0.9], abs=0.03
    )
    for site in "rare", "unseen":
        np.testing.assert_array_equal(
            model.predict_interval(test[:9].assign(site=site)), pooled.predict_interval(test[:9])
        )

    scarce = test[:1].assign(site="scarce")
    levels = [0.001, 0.01, 0.5, 0.99, 0.999]  # the outer two are beyond it
    quantiles = model.predict_quantiles(scarce, levels)[0]
    assert (np.diff(quantiles) >= 0).all()
    assert (model.predict_cdf(pd.concat([scarce] * 5), quantiles) >= levels).all()
    with pytest.raises(ValueError, match="no column 'site', needed for the calibration by group"):
        model.predict(test.drop(columns="site"))


def objective_and_losses(name, n, dtype):
    """An objective, and its losses from the (n, outputs) values, written from the formulas."""
    z = 2 * normal(n, seed=20)
    weights = normal(n, seed=21).exp()
    if name == "student":

        def student(rows, out):
            scale = 0.02 + out[:, 0].clamp(max=np.log(500)).exp()
            return -torch.distributions.StudentT(8.0, 0.0, scale).log_prob(z[rows])

        return StudentT(z.to(dtype)), student
    levels = torch.linspace(0.1, 0.9, 9).double()
    by_level = normal(9, seed=22).exp()
    gaps = normal(8, seed=23).exp()

    def pinball(rows, out):
        steps = (gaps * (out[:, :8] + out[:, 9:]).clamp(-4, 4).exp()).cumsum(1)
        steps = torch.cat([0 * steps[:, :1], steps], 1)
        error = z[rows, None] - (out[:, 8:9] * gaps[3:5].mean() + steps - steps[:, 4:5])
        return torch.maximum(levels * error, (levels - 1) * error) @ by_level * weights[rows]

    return Pinball(*(each.to(dtype) for each in (z, weights, levels, by_level, gaps)), 0.3), pinball


@pytest.mark.parametrize(("name", "outputs"), [("student", 1), ("pinball", 10)])
def test_the_basis_and_its_gradients_match_the_formula_under_autograd(name, outputs):
    shapes = [(5, 4), (7, 4), (7, outputs), (5, outputs), (outputs,)]
    metric, centres, weights, linear, bias = free = [
        normal(*s, seed=j).requires_grad_() for j, s in enumerate(shapes)
    ]
    h = normal(900, 5, seed=9)
    limit = torch.full([5], 9.0, dtype=torch.float64)
    out = (
        (-(h @ metric - centres[:, None]).square().sum(2) / 2).exp().T @ weights + h @ linear + bias
    )
    basis = KernelBasis(-limit, limit, 0 * limit, limit / 9, *(each.detach() for each in free))
    torch.testing.assert_close(basis(h), out.detach())

    rows = (1e4 * normal(601, seed=10)).int() % 900
    objective, losses = objective_and_losses(name, 900, torch.float64)
    gradients = torch.autograd.grad(losses(rows, out[rows]).sum(), free)
    expected = torch.cat([each.flatten() for each in gradients])
    torch.testing.assert_close(basis.gradient(h, rows, objective), expected)
    # The losses that judge a step are the ones that are descended, up to a constant.
    assert (objective.losses(rows, out[rows].T) - losses(rows, out[rows])).std() < 1e-6

    def compiled(threads):
        single, _ = objective_and_losses(name, 900, torch.float32)
        with own_threads(threads):
            return map_tensors(basis, torch.Tensor.float).gradient_on_host(h.float(), rows, single)

    assert torch.equal(compiled(1), compiled(3))
    assert relative_error(compiled(1), expected) < 1e-5


def test_a_gradient_that_was_not_finite_at_any_step_is_an_error():
    optimiser = Adam([(torch.zeros(2), 0.1)], steps=3)
    for gradient in 1.0, torch.inf, 1.0:
        optimiser.descend(torch.tensor([gradient, 1.0]))
    with pytest.raises(FloatingPointError, match="not finite"):
        optimiser.require_finite()
