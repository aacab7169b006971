"""scikit-learn's conventions, and the tools that rest on them."""

import numpy as np
import pytest
from mapie.regression import SplitConformalRegressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr
from sklearn.utils.estimator_checks import parametrize_with_checks

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from synthetic import BALANCED, PLAIN, covered, wave

WEIGHTS = {
    "check_sample_weight_equivalence_on_dense_data": "repeating a row changes the internal splits"
}


@parametrize_with_checks(
    [RFMRegressor(), RFMGPRegressor(effort="fast"), RFMGPClassifier(effort="fast")],
    expected_failed_checks=lambda _: WEIGHTS,
)
@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [RFMRegressor(n_rounds=1), RFMGPRegressor(**PLAIN)])
def test_pipelines_searches_and_cross_validation(estimator):
    x, y, *_ = wave(300, seed=0)
    pipeline = make_pipeline(StandardScaler(), estimator)
    step = type(estimator).__name__.lower()
    assert cross_val_score(pipeline, x, y, cv=3).min() > 0.95
    search = GridSearchCV(pipeline, {f"{step}__features": [[2], [0, 1]]}, cv=2).fit(x, y)
    assert search.best_params_ == {f"{step}__features": [0, 1]}


@pytest.mark.parametrize("estimator", [RFMRegressor(n_rounds=1), RFMGPRegressor(**PLAIN)])
def test_mapie(estimator):
    x, y, *_ = wave(1_200, seed=0)
    x_new, y_new, *_ = wave(2_000, seed=1)
    mapie = SplitConformalRegressor(estimator, confidence_level=0.9, prefit=False).fit(
        x[:400], y[:400]
    )
    _, intervals = mapie.conformalize(x[400:], y[400:]).predict_interval(x_new)
    assert covered(intervals[..., 0], y_new).mean() == pytest.approx(0.9, abs=0.04)
    assert np.diff(intervals[..., 0]).mean() < 0.5


def test_the_repr_shows_what_was_changed_and_escapes_it(model):
    assert (
        repr(RFMGPRegressor(**BALANCED))
        == "RFMGPRegressor(n_centres=200, n_rounds=2, random_state=0)"
    )
    assert "n_centres" in model._repr_html_()
    assert "<img" not in estimator_html_repr(RFMRegressor(features=["<img src=x>"]))
