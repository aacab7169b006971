"""The distributions of counts and amounts, against SciPy's and against simulation."""

import numpy as np
import pytest
from scipy import stats

from scalerfm._heads.counts.amounts import Amounts
from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm._heads.counts.laws import NegativeBinomial, PoissonGamma
from synthetic import policies

MEANS = np.array([1e-4, 0.05, 1.0, 7.0, 300.0, 1e7])
SCORES = np.tile(np.linspace(-6, 6, 14), (len(MEANS), 1))


@pytest.mark.parametrize(("scale", "excess"), [(1, 2.0), (1.5, 0.0), (3, 0.1)])
def test_counts_follow_the_negative_binomial(scale, excess):
    law = NegativeBinomial(MEANS, scale / MEANS, np.full(len(MEANS), excess))
    odds = scale - 1 + excess * MEANS
    oracle = stats.nbinom(MEANS / odds, 1 / (1 + odds))
    np.testing.assert_allclose(law.std, oracle.std(), rtol=1e-6)
    for scores, quantiles in zip(SCORES.T, law.quantiles(SCORES).T, strict=True):
        np.testing.assert_allclose(quantiles, oracle.ppf(stats.norm.cdf(scores)), rtol=1e-6)
        np.testing.assert_allclose(law.log_density(quantiles), oracle.logpmf(quantiles), atol=1e-5)
        np.testing.assert_allclose(
            stats.norm.cdf(law.score(quantiles)), oracle.cdf(quantiles), atol=1e-7
        )


def test_counts_without_excess_are_poisson():
    law = NegativeBinomial(MEANS, 1 / MEANS, 0 * MEANS)
    y = np.round(MEANS + np.sqrt(MEANS))
    np.testing.assert_allclose(law.log_density(y), stats.poisson(MEANS).logpmf(y), atol=1e-3)


def test_a_count_far_in_the_tail_has_a_score_that_leads_back_to_it():
    law = NegativeBinomial(np.full(3, 100.0), np.full(3, 0.01), np.zeros(3))
    y = np.array([5.0, 300, 400])
    assert (law.quantiles(law.score(y, 0.5)[:, None])[:, 0] == y).all()


@pytest.mark.parametrize("events", [0.05, 1.0, 30.0])
@pytest.mark.parametrize("power", [1.4, 1.7])
def test_amounts_are_near_a_sum_of_gamma_amounts(events, power):
    rng = np.random.default_rng(0)
    n, shape = 40_000, (2 - power) / (power - 1)
    y = rng.gamma(rng.poisson(events, n) * shape, 1 / shape)
    ones = np.ones(n)
    law = PoissonGamma(events * ones, ones / (events * (2 - power)), 0 * ones, power)
    assert law.chance_of_any[0] == pytest.approx(-np.expm1(-events))
    assert law.std[0] == pytest.approx(y.std(), rel=0.06)
    assert stats.kstest(law.score(y, rng.random(n)), "norm").statistic < 0.02
    np.testing.assert_allclose(
        law.quantiles(law.score(y, 0.5)[:, None])[:, 0], y, rtol=1e-5, atol=1e-9
    )


@pytest.mark.parametrize(("excess", "power"), [(0.0, 1.0), (0.5, 1.0), (0.0, 1.3), (0.0, 1.7)])
def test_the_dispersion_and_the_power_are_learned(excess, power):
    table, mean = policies(10_000, 0, rate=0.7, excess=excess, power=power)
    usual = (table.years * mean.sum() / table.years.sum()).to_numpy()
    amounts = Amounts(table.claims.to_numpy(float), usual, np.ones(len(mean)))
    fitted = Dispersion.fit(amounts, np.log(mean / usual), 0 * mean, whole_numbers=power == 1)
    assert fitted.power == pytest.approx(power, abs=0.05)
    assert fitted.excess == pytest.approx(excess, abs=0.15)
