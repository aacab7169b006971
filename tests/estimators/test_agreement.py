"""Draws, totals and explanations agree with `predict`, whatever the table."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor, plot
from synthetic import PLAIN, QUICK

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

# For each kind of target: its values from a generator and a signal, and the parameters that suit it.
TARGETS = {
    "normal": (lambda rng, f: f + 0.3 * rng.normal(size=len(f)), {}),
    "heavy": (lambda rng, f: f + 0.3 * rng.standard_t(3, len(f)), {}),
    "skewed": (lambda rng, f: f + rng.exponential(size=len(f)), {"posterior": "nystrom"}),
    "positive": (lambda rng, f: rng.lognormal(f, 0.6), {"target_transform": "log"}),
    "counts": (
        lambda rng, f: rng.poisson(np.exp(f - 1)),
        {"target_transform": "log1p", "target_bounds": (0, None)},
    ),
    "shares": (
        lambda rng, f: (0.5 + f / 2 + 0.1 * rng.normal(size=len(f))).clip(0, 1),
        {"target_bounds": (0, 1), "posterior": "vecchia"},
    ),
}


@pytest.mark.parametrize("seed", range(2 * len(TARGETS)))
def test_draws_and_totals_agree_with_the_mean(seed):
    rng = np.random.default_rng(seed)
    generate, parameters = list(TARGETS.values())[seed % len(TARGETS)]
    x = rng.uniform(-1, 1, (rng.integers(700, 2_500), 3))
    y = generate(rng, np.sin(2 * x[:, 0]) + x[:, 1] / 2)
    options = QUICK | {"refine": False, "calibration_fraction": 0.1, "random_state": seed}
    model = RFMGPRegressor(**options, **parameters).fit(x, y)

    rows = rng.uniform(-1, 1, (300, 3))
    total = model.predict(rows).sum()
    assert model.predict_total(rows)["total"][0].as_py() == pytest.approx(total)
    for include_noise in True, False:
        sums = model.sample_y(rows, 2_000, seed, include_noise=include_noise).sum(0)
        assert abs(sums.mean() - total) < 4 * sums.std() / len(sums) ** 0.5


def flagged(n, seed, share):
    """One rare flag raises the target by 100, and a rarer one lowers it."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    table["up"] = 1.0 * (np.arange(n) % round(1 / share) == 7)
    table["down"] = 1.0 * (np.arange(n) % round(3 / share) == 3)
    return table.assign(y=table.a + 100 * (table.up - table.down) + 0.1 * rng.normal(size=n))


@pytest.mark.parametrize(
    ("model", "n", "share"),
    [
        (RFMGPRegressor(**PLAIN | {"calibration": None}), 900, 0.02),
        (RFMGPRegressor(**PLAIN | {"calibration": None}, n_neighbours=16), 12_000, 0.002),
        (RFMRegressor(**QUICK), 12_000, 0.002),
    ],
)
def test_the_base_value_is_the_mean_prediction_despite_rare_flags(model, n, share):
    table = flagged(n, 0, share).assign(w=lambda table: 1 + 3 * (table.a > 0))
    model.set_params(tame_outliers=False).fit(table, "y", sample_weight="w")
    predictions = model.predict(table)
    for background in None, table:
        base = model.explain(table[:1], background=background).base_values[0]
        assert base == pytest.approx(np.average(predictions, weights=table.w), abs=0.02)

    ax = plot.partial_dependence(model, table[:10_000], "b", points=2, ax=Figure().add_subplot())
    for b, mean in zip(*ax.lines[0].get_data(), strict=True):
        rows = table[:10_000].assign(b=b)
        assert mean == pytest.approx(np.average(model.predict(rows), weights=rows.w), abs=0.03)


def test_the_base_values_of_rare_classes_are_their_mean_probabilities():
    table = flagged(3_000, 0, 0.01)
    table["y"] = np.select(
        [table.up > 0, table.down > 0, table.a > 0], ["up", "down", "high"], "low"
    )
    model = RFMGPClassifier(**QUICK, refine=False, calibration_fraction=0).fit(table, "y")
    base = model.explain(table[:1]).base_values[0]
    np.testing.assert_allclose(base, model.predict_proba(table).mean(0), rtol=0.05)
