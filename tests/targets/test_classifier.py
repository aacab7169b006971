"""Probabilities against the true ones, and sets against their coverage."""

import copy
import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import oracles
from oracles import normal
from scalerfm import ExtrapolationWarning, RFMGPClassifier, RFMGPRegressor, plot
from scalerfm._encoding import Strata
from scalerfm._metric.class_errors import class_errors, log_floored
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._shards import Rows, in_blocks
from synthetic import QUICK, WITH_TREES, birds

TRAIN, _ = birds(4_000, seed=0)
TEST, TRUTH = birds(4_000, seed=1)
IS_TRUE = TEST.bird.to_numpy(str)[:, None] == ["auk", "gull", "tern"]
SMALL = QUICK | {"n_rounds": 1, "calibration_fraction": 0.2}


@pytest.fixture(scope="module")
def classifier():
    return RFMGPClassifier(**WITH_TREES, calibration_fraction=0.25).fit(TRAIN, "bird")


def test_probabilities_are_near_the_true_ones(classifier):
    p = classifier.predict_proba(TEST)
    assert list(classifier.classes_) == ["auk", "gull", "tern"]
    np.testing.assert_allclose(p.sum(1), 1)
    assert (TRUTH * np.log(TRUTH / p)).sum(1).mean() < 0.03
    np.testing.assert_array_equal(classifier.predict(TEST), classifier.classes_[p.argmax(1)])
    importances = dict(
        zip(classifier.feature_names_in_, classifier.feature_importances_, strict=True)
    )
    assert importances["junk"] < 0.05 < importances["wing"]


@pytest.mark.parametrize("coverage", [0.6, 0.9])
def test_sets_cover_and_are_about_as_small_as_the_true_ones(classifier, coverage):
    sets = classifier.predict_set(TEST, coverage)
    reached = sets[IS_TRUE].mean()
    assert sets[np.arange(len(TEST)), classifier.predict_proba(TEST).argmax(1)].all()
    expected = max(coverage, classifier.score(TEST, TEST.bird))
    assert reached == pytest.approx(expected, abs=3 * np.sqrt(coverage * (1 - coverage) / 800))
    ideal = np.quantile(TRUTH[IS_TRUE], 1 - reached) <= TRUTH
    assert sets.sum() < 1.08 * ideal.sum()


def test_sets_by_class_cover_the_rare_class_which_plain_sets_neglect(classifier):
    def by_class(sets):
        return (sets & IS_TRUE).sum(0) / IS_TRUE.sum(0)

    assert by_class(classifier.predict_set(TEST, 0.9))[2] < 0.8
    assert by_class(classifier.predict_set(TEST, 0.9, by="class")) == pytest.approx(0.9, abs=0.08)
    again = copy.copy(classifier).calibrate(TEST, by="class")
    assert by_class(again.predict_set(TEST, 0.9)) == pytest.approx(0.9, abs=0.006)


def test_sets_by_group_cover_each_group(classifier):
    with pytest.raises(ValueError, match="not calibrated by 'coast'"):
        classifier.predict_set(TEST, by="coast")
    report = (
        copy.copy(classifier).calibrate(TEST, by="coast").evaluate(TEST, by="coast", coverage=0.8)
    )
    assert [each.coverage for each in report.by_group.values()] == pytest.approx(
        [0.8] * 2, abs=0.002
    )


def test_the_report_agrees_with_scikit_learn(classifier):
    p = classifier.predict_proba(TEST)
    sets = classifier.predict_set(TEST, 0.9)
    report = classifier.evaluate(TEST, coverage=0.9)
    assert report.log_loss == pytest.approx(metrics.log_loss(TEST.bird, p))
    assert report.accuracy == pytest.approx(classifier.score(TEST, TEST.bird))
    assert report.brier == pytest.approx(((p - IS_TRUE) ** 2).sum(1).mean())
    assert report.auc == pytest.approx(
        metrics.roc_auc_score(TEST.bird, p, multi_class="ovr"), abs=1e-4
    )
    assert (report.coverage, report.set_size) == pytest.approx(
        (sets[IS_TRUE].mean(), sets.sum(1).mean())
    )
    assert 0 < report.calibration_error < 0.04
    points = [line.get_xydata() for line in plot.reliability(report).lines]
    expected = [[each.predicted, each.observed] for each in report.reliability]
    assert any(np.array_equal(each, expected) for each in points)


def test_far_rows_are_flagged_and_get_the_classes_shares(classifier):
    far = TEST[:30].assign(wing=300.0, beak=-300.0)
    with pytest.warns(ExtrapolationWarning):
        p = classifier.predict_proba(far)
    assert classifier.predict_table(far[:1])["extrapolating"].to_pylist() == [True]
    shares = TRAIN.bird.value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(p, np.tile(shares, (30, 1)), atol=0.03)


def test_an_explanation_sums_to_the_probabilities_and_neighbours_carry_labels(classifier):
    explanation = classifier.explain(TEST[:4], n_background=8)
    total = explanation.values.sum(1) + explanation.base_values
    np.testing.assert_allclose(total, classifier.predict_proba(TEST[:4]), atol=1e-6)
    near = classifier.neighbours(TEST[:4], 5).to_pandas()
    assert list(near.target) == list(TRAIN.bird[near.row])


def test_added_rows_are_learned_and_an_unknown_class_is_named(classifier):
    news = TEST[:600].query("wing > 0.3 and wing < 1.2").assign(bird="tern")
    updated = copy.copy(classifier).update(news, sample_weight=np.full(len(news), 20.0))
    assert classifier.score(news, news.bird) < 0.1
    assert updated.score(news, news.bird) > 0.5
    with pytest.raises(ValueError, match="no class 'skua'"):
        updated.update(news.assign(bird="skua"))


@pytest.mark.parametrize(
    "labels",
    [
        [False, True],
        [2, 10],
        [0.5, 1.5],
        ["007", "7a"],
        [datetime.date(2024, 1, d) for d in (2, 3)],
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_come_back_as_they_went_in(labels):
    table = TRAIN[:200].assign(bird=[labels[int(each > 0)] for each in TRAIN.wing[:200]])
    model = RFMGPClassifier(**SMALL).fit(table, "bird")
    assert model.classes_.tolist() == labels
    assert model.predict(TEST[:2].assign(wing=[-1.0, 1.0])).tolist() == labels


def test_class_weights_multiply_the_odds_and_row_weights_move_them():
    def odds(class_weight=None, **given):
        model = RFMGPClassifier(**SMALL, class_weight=class_weight).fit(
            TRAIN[:900], "bird", **given
        )
        p = model.predict_proba(TEST[:200])
        return p[:, 1] / p[:, 0]

    plain = odds()
    np.testing.assert_allclose(odds({"gull": 3}), 3 * plain)
    counts = TRAIN.bird[:900].value_counts()
    np.testing.assert_allclose(odds("balanced"), counts.auk / counts.gull * plain)
    weighted = odds(sample_weight=np.where(TRAIN.bird[:900] == "gull", 4.0, 1.0))
    assert 2 < np.median(weighted / plain) < 8


def test_a_class_of_three_rows_is_learned_named_and_kept_in_sets_by_class():
    skuas = TRAIN[:3].assign(bird="skua", wing=[2.6, 2.62, 2.64], beak=2.6)
    model = RFMGPClassifier(**SMALL, max_round_rows=300, max_global_rows=300)
    with pytest.warns(UserWarning, match="the class 'skua'"):
        model.fit(pd.concat([TRAIN[:2_000], skuas]), "bird")
    p = model.predict_proba(pd.concat([skuas, TEST[:100]]))[:, 2]
    assert p[:3].min() > 20 * p[3:].mean()
    with pytest.warns(UserWarning, match="the class 'skua'"):
        assert model.predict_set(TEST[:50], 0.9, by="class")[:, 2].all()


def test_a_sample_keeps_a_rare_class_and_weighs_it_back_to_its_share():
    y = torch.zeros(20_000, dtype=torch.float64)
    y[::2_000] = 1
    shards = in_blocks(Rows.of(normal(len(y), 2, seed=0), y))
    rows = Strata.of(shards, 2).sample(shards, 500, seed=0)
    assert rows.y.sum() >= 5
    assert float(rows.weight @ rows.y / rows.weight.sum()) == pytest.approx(1 / 2_000, rel=0.5)


def test_two_hundred_classes_are_told_apart():
    rng = np.random.default_rng(0)
    y = np.arange(4_000) % 200
    x = rng.normal(size=(200, 6))[y] + 0.1 * rng.normal(size=(4_000, 6))
    model = RFMGPClassifier(**SMALL | {"calibration_fraction": 0}).fit(x[:3_000], y[:3_000])
    assert model.score(x[3_000:], y[3_000:]) > 0.97
    with pytest.raises(ValueError, match="Sets need a calibration"):
        model.predict_set(x)


def test_groups_keep_a_label_that_only_the_group_explains_from_looking_learnable():
    def herds(seed):
        rng = np.random.default_rng(seed)
        herd = np.arange(1_500) // 10
        x = rng.normal(size=(150, 3))[herd] + 0.01 * rng.normal(size=(1_500, 3))
        return x, rng.integers(2, size=150)[herd], herd

    x, y, herd = herds(0)
    model = RFMGPClassifier(**SMALL).fit(x, y, groups=herd)
    report = model.evaluate(*herds(1)[:2], coverage=0.9)
    assert report.log_loss < 0.85
    assert report.coverage > 0.75


def test_a_short_table_of_noise_is_not_confidently_wrong():
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(2_080, 8)), rng.integers(2, size=2_080)
    model = RFMGPClassifier(**QUICK).fit(x[:80], y[:80])
    assert model.evaluate(x[80:], y[80:]).log_loss < np.log(2) + 0.05


def test_with_order_by_the_latest_rows_calibrate_and_are_then_learned_too():
    table = TRAIN[:1_500].assign(day=np.arange(1_500))
    model = RFMGPClassifier(**SMALL, order_by="day", features=["wing", "beak"]).fit(table, "bird")
    assert model.n_calibration_rows_ == pytest.approx(300, abs=5)
    assert model.neighbours(table[-3:], 1)["row"].to_pylist() == [1_497, 1_498, 1_499]


@pytest.mark.parametrize("typo", ["AUK", "auk.", "\uff41\uff55\uff4b"])
def test_labels_that_look_alike_stay_apart_with_a_warning_that_names_them(typo):
    labels = ["auk", "A+", "A-"] * 20 + [typo]
    with pytest.warns(UserWarning, match=f"The labels 'auk', '{typo}' in the target y differ only"):
        model = RFMGPClassifier(**QUICK).fit(TRAIN[["wing"]][:61], labels)
    assert set(model.classes_) == set(labels)


@pytest.mark.parametrize(
    ("estimator", "labels", "message"),
    [
        (RFMGPClassifier(), "auk", "only one class, 'auk'"),
        (RFMGPClassifier(), TRAIN.wing, "RFMGPRegressor"),
        (RFMGPClassifier(class_weight={"skua": 2}), TRAIN.bird, "no class 'skua'"),
        (RFMGPClassifier(class_weight={"auk": -1}), TRAIN.bird, "class_weight"),
        (RFMGPRegressor(), TRAIN.bird, "RFMGPClassifier"),
    ],
)
def test_a_target_that_does_not_suit_is_refused(estimator, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(TRAIN.assign(bird=labels)[:100], "bird")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_log_loss_of_local_gps_and_its_gradient_match_autograd(backend):
    offsets = normal(7, 9, 3, seed=0).requires_grad_()
    noise = (0.1 * normal(7, 9, seed=1).exp()).requires_grad_()
    y = (normal(7, 10, seed=2) + 1).round().clamp(0, 2)
    priors = torch.tensor([0.3, 0.4, 0.3]).double()

    def dense(q):
        indicators = torch.eye(3)[y[q, 1:].long()] - priors
        means, _ = oracles.gp("laplace", offsets[q], indicators.T, noise[q], torch.zeros(1, 3))
        return -log_floored(priors + means[:, 0]).log_softmax(0)[int(y[q, 0])]

    weight = normal(7, seed=3).exp()
    expected = weight / weight.mean() * torch.stack([dense(q) for q in range(7)])
    actual = class_errors(Products("laplace", backend), offsets, noise, y, priors, weight).log_loss
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(each.sum(), (offsets, noise)) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)
