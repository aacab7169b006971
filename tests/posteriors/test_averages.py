"""The parts of a model without rows: each stores averages, and agrees with its dense twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from scalerfm._conformal import Calibration, Scored, on_a_grid
from scalerfm._encoding import microaggregated
from scalerfm._trees import Examples, Stopping, TreeOptions, boost_quantile
from scalerfm._trees.boosting import boost_classes, boost_mean
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear import NormalEquations
from scalerfm_solvers._neighbours import equal_clusters

COARSE = TreeOptions(always=True, thorough=False, least_rows=10)


def test_order_statistics_become_the_means_of_runs():
    values = np.random.default_rng(0).permutation(np.arange(25.0))
    assert microaggregated(values, 10).tolist() == [5.5] * 12 + [18.0] * 13
    assert microaggregated(np.full(20, 0.1), 10).tolist() == [0.1] * 20
    assert not microaggregated(values[:9], 10).any()


def test_no_cluster_is_small_even_around_an_outlier():
    x = torch.randn(1_237, 3, generator=torch.Generator().manual_seed(0))
    x[0], x[1:200] = 1e3, 0
    labels = equal_clusters(x, 123)
    assert set(labels.bincount().tolist()) == {10, 11}
    spreads = torch.stack([x[labels == each].var(0).sum() for each in range(123)])
    assert spreads.median() < 0.2 * 3


def test_the_normal_equations_of_two_folds_solve_the_whole():
    generator = torch.Generator().manual_seed(0)
    z, y, centres = (torch.randn(n, 2, generator=generator).double() for n in (90, 90, 12))
    weight = 0.5 + torch.rand(90, generator=generator).double()
    products = Products("laplace")
    first, second = (
        NormalEquations.of(products, z[rows], y[rows], weight[rows], centres)
        for rows in (slice(40), slice(40, None))
    )
    k, prior = (-torch.cdist(z, centres)).exp(), (-torch.cdist(centres, centres)).exp()
    expected = torch.linalg.solve(k.T * weight @ k + 0.3 * prior, k.T * weight @ y)
    torch.testing.assert_close((first + second).solve(prior, 0.3).value, expected)


def forests(kind, x, rng):
    """The first few rows are heavy and surprising, so that LightGBM would give them leaves of their own."""
    weight = np.where(np.arange(len(x)) < 5, 500.0, 1.0)
    y = np.where(weight > 1, 9, x[:, 0] + 0.1 * rng.normal(size=len(x)))
    if kind == "classes":
        return boost_classes(
            2, Examples(x, 1.0 * (y > 2), weight), Stopping(None, 30), COARSE, 0, 1
        )
    if kind == "mean":
        return [boost_mean(Examples(x, y, weight), Stopping(None, 30), COARSE, 0, 1)]
    examples = Examples(x, y, np.ones(len(x)))
    return [boost_quantile(0.9, examples, examples, replace(COARSE, most_nodes=2_000), 0, 1)]


@pytest.mark.parametrize("kind", ["mean", "classes", "quantile"])
def test_every_leaf_has_ten_rows_and_no_threshold_lies_between_two(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000, 2)).astype(np.float32)
    (forest,) = forests(kind, x, rng)
    numbered = replace(forest, values=np.arange(len(forest.values), dtype=float))
    for tree in range(len(forest)):
        alone = replace(numbered, roots=forest.roots[[tree]], depths=forest.depths[[tree]])
        assert np.unique(alone(x), return_counts=True)[1].min() >= 10

    splits = forest.children[:, 0] != forest.children[:, 1]
    means = np.sort(x, 0).astype(float).reshape(100, 10, 2).mean(1)
    gaps = ((means[:-1] + means[1:]) / 2)[:, forest.features[splits]] - forest.thresholds[splits]
    assert np.abs(gaps).min(0).max() < 1e-6
    assert np.corrcoef(forest(x), x[:, 0])[0, 1] > 0.3


@pytest.mark.parametrize("size", [1.0, 1e-5])
@pytest.mark.parametrize("two_sided", [True, False])
def test_a_grid_only_widens_a_calibration_and_only_a_little(size, two_sided):
    scores = size * np.random.default_rng(0).normal(size=20_000)
    (exact,) = Calibration.fit_each([[Scored(scores, scores, np.ones(len(scores)))]])
    coarse = on_a_grid(exact, 10, two_sided)
    assert not np.isin(coarse.pooled.values, scores).any()
    assert len(coarse.pooled.values) < 700

    levels = np.linspace(0.001, 0.999, 499)
    if two_sided:
        growth = (coarse.pooled.at(levels) - exact.pooled.at(levels)) * np.where(
            levels < 0.5, -1, 1
        )
    else:
        growth = np.array([coarse.pooled.threshold(p) - exact.pooled.threshold(p) for p in levels])
    assert 0 <= growth.min() <= growth.max() < 0.06 * size
