"""A classifier's sets under `observe`, `backtest` and `horizon`."""

import copy

import numpy as np
import pandas as pd
import pytest

from scalerfm import ClassBacktest, RFMGPClassifier, backtest, plot
from scalerfm._cli import main
from scalerfm._conformal import Adaptation, Calibration, Scored
from synthetic import QUICK, birds


def mislabelled(n, seed, share=0.6):
    table = birds(n, seed)[0]
    rng = np.random.default_rng(seed)
    at_random = rng.choice(["auk", "gull", "tern"], n)
    return table.assign(bird=np.where(rng.random(n) < share, at_random, table.bird))


@pytest.fixture(scope="module")
def classifier():
    return RFMGPClassifier(**QUICK).fit(birds(4_000, seed=0)[0], "bird")


@pytest.mark.parametrize("by", [None, "class"])
def test_sets_grow_to_cover_a_stream_that_has_changed(classifier, by):
    model = copy.copy(classifier).calibrate(birds(1_500, seed=1)[0], by=by)
    later = mislabelled(3_000, seed=2)
    assert model.evaluate(later).coverage < 0.89

    with pytest.warns(UserWarning, match="Coverage has fallen: 95% sets covered"):
        model.observe(mislabelled(200, seed=3))
    for seed in range(4, 14):
        model.observe(mislabelled(200, seed))
    assert 0.935 < model.evaluate(later).coverage < 0.985
    likeliest = model.predict(later)[:, None] == model.classes_
    assert model.predict_set(later, 0.3)[likeliest].all()


def test_scores_that_all_tie_can_still_adapt():
    """As those of a classifier that was never wrong."""
    ties = np.full(500, -1_000.0)
    (calibration,) = Calibration.fit_each([[Scored(ties, np.ones(500), np.ones(500))]])
    adaptation = Adaptation.of(calibration, two_sided=False)
    rng = np.random.default_rng(0)
    for _ in range(30):
        scores = np.where(rng.random(100) < 0.5, -1_000, rng.uniform(0, 4, 100))
        scored = Scored(scores, np.ones(100), np.ones(100))
        adaptation = adaptation.after(adaptation.outcomes(scored, calibration, np.full(100, -1)))
        calibration = adaptation.applied_to(calibration)
    assert calibration.pooled.threshold(0.9) == pytest.approx(3.2, abs=0.4)


def test_a_backtest_shows_what_observing_gains(tmp_path, capsys):
    table = pd.concat([birds(2_100, seed=0)[0], mislabelled(2_100, seed=1)])
    frozen = backtest(RFMGPClassifier(**QUICK), table, "bird", windows=6, method="frozen")
    observed = backtest(RFMGPClassifier(**QUICK), table, "bird", windows=6)
    assert isinstance(observed, ClassBacktest)
    assert frozen.coverage < 0.9
    assert np.mean([each.coverage for each in observed.by_window.values()][2:]) > 0.93
    assert plot.backtest(observed).figure.axes[1].get_ylabel() == "set size"

    table.to_parquet(path := tmp_path / "birds.parquet")
    flags = "--classify --windows 6 --n-centres 200 --n-rounds 2 --random-state 0 --effort fast"
    main(["backtest", str(path), "--target", "bird", *flags.split()])
    assert capsys.readouterr().out.strip() == str(observed)


@pytest.mark.filterwarnings("ignore:Over a fifth of these rows lie further out")
def test_sets_are_calibrated_for_the_horizon():
    """Each site keeps its label for 40 days, so yesterday's says much, and last month's nothing."""
    rng = np.random.default_rng(0)
    day, site = np.divmod(np.arange(600 * 10), 10)
    labels = rng.integers(3, size=(10, 17))[site, (day + 4 * site) // 40]
    table = pd.DataFrame({"day": day, "site": site.astype(str), "label": labels})

    def fitted(horizon):
        model = RFMGPClassifier(**QUICK, order_by="day", horizon=horizon)
        return model.fit(table[table.day < 550], "label")

    daily, distant = fitted(1), fitted(50)
    tomorrow, next_month = table[table.day == 550], table[table.day >= 580]
    assert daily.evaluate(tomorrow, coverage=0.85).coverage >= 0.8
    assert daily.predict_set(next_month, 0.85).sum(1).max() == 1
    assert distant.predict_set(next_month, 0.85).sum(1).mean() > 2
