"""Trees on a table that is longer than one of their samples."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from isolation import forked_client
from scalerfm import RFMGPRegressor, load
from scalerfm._runtime import Context
from scalerfm._trees import TreeMean, TreeOptions, samples
from scalerfm._trees.boosting import Stopping
from scalerfm._trees.samples import Samples
from scalerfm_solvers._kernels import ON_HOST
from scalerfm_solvers._shards import Rows, in_blocks
from synthetic import BALANCED, rmse, rules

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

CHEAP = BALANCED | {"n_rounds": 1, "n_neighbours": 8, "refine": False, "trees": True}
CHEAP |= {"noise": "constant", "calibration": "scaled"}
OPTIONS = TreeOptions(always=True, thorough=False, most_rows=700)
QUERIES, _, TRUTH = rules(2_000, seed=1)


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(samples, "most_tree_rows", lambda *_: 1_000)


def trees_of(model):
    return model._head.posterior.prior_mean.trees


def rows_of(x, y):
    return Rows.of(torch.tensor(x, dtype=torch.float32), torch.tensor(y))


@pytest.mark.parametrize("block_rows", [300, 5_000])
def test_the_samples_hold_each_row_once(block_rows):
    rows = rows_of(*rules(2_500, seed=0)[:2])
    own = Samples.of(in_blocks(rows, block_rows), rows.x.shape[1], OPTIONS, Context(ON_HOST))
    parts = [own.first, *own.later()]
    assert len(parts) == 4
    assert max(map(len, parts)) == 700
    together = Rows.concatenate(parts)
    assert torch.equal(together.x[together.position.argsort()], rows.x)


@pytest.mark.usefixtures("small_samples")
def test_later_samples_lower_the_error_and_are_saved(monkeypatch, tmp_path):
    x, y, _ = rules(6_000, seed=0)
    model = RFMGPRegressor(**CHEAP).fit(x, y)
    model.save(tmp_path)
    assert trees_of(load(tmp_path)).later_rounds == trees_of(model).later_rounds != ()
    monkeypatch.setattr(TreeOptions, "goes_on", lambda *_: False)
    of_one_sample = RFMGPRegressor(**CHEAP).fit(x, y)
    assert len(trees_of(model).identities) == len(trees_of(of_one_sample).identities)
    assert rmse(model.predict(QUERIES), TRUTH) < 0.9 * rmse(of_one_sample.predict(QUERIES), TRUTH)


@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize(("effort", "n_later"), [("balanced", 1), ("best", 3)])
def test_only_the_best_effort_goes_on_where_a_sample_gains_nothing(effort, n_later, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4_500, 3)), rng.normal(size=4_500)
    seen = []
    continued = TreeMean.continued

    def watched(trees, later, *others):
        seen.append(len(later))
        return continued(trees, later, *others)

    monkeypatch.setattr(TreeMean, "continued", watched)
    RFMGPRegressor(**CHEAP, effort=effort).fit(x, y)
    assert len(seen) == n_later


@pytest.mark.usefixtures("small_samples")
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # distributed leaves some sockets open
def test_workers_boost_the_same_samples():
    x, y, _ = rules(4_000, seed=0)
    here = RFMGPRegressor(**CHEAP).fit(x, y)
    with forked_client(1) as client:
        on_workers = RFMGPRegressor(**CHEAP, client=client).fit(x, y)
    assert trees_of(on_workers).later_rounds == trees_of(here).later_rounds != ()
    np.testing.assert_allclose(on_workers.predict(QUERIES), here.predict(QUERIES), atol=1e-3)


def test_a_refit_takes_as_many_samples_and_no_group_learns_its_own_shock_from_them():
    rng = np.random.default_rng(0)
    group = np.arange(60).repeat(40)
    y = rng.normal(size=60)[group]
    rows = replace(rows_of(rng.normal(size=(60, 2))[group], y), group=torch.from_numpy(group))
    trees = TreeMean.fit(rows, rows[:0], None, Stopping(None, 10), OPTIONS, seed=0)
    again = replace(trees, later_rounds=(60, 50)).refit(
        in_blocks(rows), 2, OPTIONS, Context(ON_HOST)
    )
    assert (again.rounds, again.later_rounds) == (10, (60, 50))
    first = rows[torch.isin(rows.identity, again.identities)]
    assert rmse(again.predict(first), first.y) < 0.5
    assert rmse(again.leave_one_out(first), first.y) > 0.8
