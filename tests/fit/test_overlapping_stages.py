"""Stages that need nothing of each other run at the same time, and give the model that they would in turn."""

import threading

import numpy as np
import pytest

from scalerfm import RFMGPRegressor
from scalerfm._posteriors import choice
from scalerfm._posteriors.mean import GlobalFit
from scalerfm._quantiles import Sharp, TreeQuantiles
from scalerfm._trees import TreeMean, boosting, threads_to_lend
from scalerfm_solvers._machine import own_threads
from synthetic import BALANCED, rules

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

SMALL = BALANCED | {"n_rounds": 1, "n_neighbours": 16, "trees": True, "device": "cpu"}
X, Y, _ = rules(2_500, seed=0)


@pytest.fixture(scope="module")
def in_turn():
    return RFMGPRegressor(**SMALL, n_jobs=1).fit(X, Y).predict_interval(X[:200] + 0.01)


@pytest.mark.parametrize(
    ("early", "waiting"),
    [
        ((TreeMean, "fit"), (choice, "refine")),
        ((GlobalFit, "fit"), (choice, "refine")),
        ((TreeQuantiles, "boost"), (Sharp, "fit")),
    ],
)
def test_a_later_stage_begins_before_an_earlier_one_ends(early, waiting, in_turn, monkeypatch):
    has_begun = threading.Event()
    later_stage, earlier_stage = getattr(*early), getattr(*waiting)

    def announced(*arguments):
        has_begun.set()
        return later_stage(*arguments)

    def ending_after_it(*arguments):
        result = earlier_stage(*arguments)
        assert has_begun.wait(60)
        return result

    monkeypatch.setattr(*early, announced)
    monkeypatch.setattr(*waiting, ending_after_it)
    model = RFMGPRegressor(**SMALL, n_jobs=6).fit(X, Y)
    np.testing.assert_array_equal(model.predict_interval(X[:200] + 0.01), in_turn)


def test_an_error_in_the_other_stage_reaches_the_caller(monkeypatch):
    def fail(*_):
        raise MemoryError("no room for the trees")

    monkeypatch.setattr(TreeMean, "fit", fail)
    with pytest.raises(MemoryError, match="no room for the trees"):
        RFMGPRegressor(**SMALL, n_jobs=6).fit(X, Y)


@pytest.mark.parametrize(
    ("threads", "is_every_core", "lent"),
    [(2, True, 2), (2, False, 0), (3, False, 2), (4, True, 0), (8, True, 6), (16, False, 14)],
)
def test_early_boosters_keep_no_more_cores_busy_than_were_given(
    threads, is_every_core, lent, monkeypatch
):
    monkeypatch.setattr(boosting, "has_every_core", lambda: is_every_core)
    with own_threads(threads):
        assert threads_to_lend(2) == lent
