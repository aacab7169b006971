"""What is left at "auto" follows the table: the rounds, the centres, the rows and the neighbours."""

import numpy as np
import pytest
import torch

import oracles
from isolation import forked_client
from scalerfm import RFMGPRegressor
from scalerfm._estimators import effort
from scalerfm._trees import TreeOptions
from scalerfm._trees.lookup import Lookup
from scalerfm._trees.redundant import redundant_indicators
from scalerfm_solvers._kernels import ON_HOST
from scalerfm_solvers._linear import nystrom_factors
from scalerfm_solvers._shards import Rows, in_blocks
from synthetic import rmse

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

CHEAP = {"n_centres": 50, "noise": "constant", "calibration": "scaled", "random_state": 0}


def noisy_wave(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n_rows, 2))
    truth = np.sin(2 * x[:, 0]) + x[:, 0] * x[:, 1] / 2
    return x, truth + rng.normal(size=n_rows), truth


def test_rounds_stop_once_they_settle_unless_their_number_is_given_or_the_rows_are_few():
    x, y, _ = noisy_wave(3_000)

    def rounds(n_rows=3_000, **parameters):
        model = RFMGPRegressor(**CHEAP, refine=False, trees=False, **parameters)
        model.fit(x[:n_rows], y[:n_rows])
        return sum(solve.stage.startswith("round") for solve in model.solves_)

    assert (rounds(), rounds(n_rounds=5), rounds(n_rows=300)) == (3, 6, 6)


def test_neighbours_are_halved_only_where_the_farther_ones_add_nothing():
    options = CHEAP | {"n_rounds": 0, "refine": False, "trees": False, "kernel": "laplace"}
    x, y, truth = noisy_wave(45_000)

    def neighbours(y, **parameters):
        posterior = RFMGPRegressor(**options | parameters).fit(x, y)._head.posterior
        return posterior.n_usual or posterior.n_neighbours

    assert neighbours(y) == 32  # the global fit has the whole function
    assert neighbours(y, n_neighbours=64) == 64
    too_fine_for_it = np.sin(9 * x[:, 0]) * np.sin(9 * x[:, 1])
    assert neighbours(too_fine_for_it + (y - truth)) == 64


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # distributed leaves some sockets open
def test_the_global_fit_of_a_long_table_learns_from_more_rows_on_workers_too(monkeypatch):
    monkeypatch.setitem(effort._BY_EFFORT, "max_global_rows", (200, 200, 200))
    options = CHEAP | {"n_rounds": 0, "refine": False, "trees": False, "n_neighbours": 8}
    x, y, _ = noisy_wave(70_000)
    queries, _, truth = noisy_wave(1_000, seed=1)
    capped = RFMGPRegressor(**options, max_global_rows=200).fit(x, y).predict(queries)
    grown = RFMGPRegressor(**options).fit(x, y).predict(queries)
    assert rmse(grown, truth) < 0.6 * rmse(capped, truth)
    with forked_client(1) as client:
        on_workers = RFMGPRegressor(**options, client=client).fit(x, y).predict(queries)
    np.testing.assert_allclose(on_workers, grown, atol=0.01)


def test_a_fast_fit_has_trees_only_on_a_long_table(monkeypatch):
    x, y, _ = noisy_wave(3_000)
    y += 5 * (x[:, 0] > 0.3) * (x[:, 1] > 0.3)
    model = RFMGPRegressor(**CHEAP, effort="fast")
    assert not model.fit(x, y).has_trees_
    shorter = TreeOptions(always=False, thorough=False, least_table_rows=len(y))
    monkeypatch.setattr(TreeOptions, "in_a_hurry", lambda _: shorter)
    assert model.fit(x, y).has_trees_


def test_the_degrees_of_freedom_are_the_dense_hat_matrixs():
    x = oracles.normal(200, 2, seed=0)
    centres, ridge = x[:30], 0.3
    factors = nystrom_factors(ON_HOST, centres, ridge, len(x), in_blocks(Rows.of(x, x[:, 0])))
    cross, among = (torch.cdist(each, centres).neg().exp() for each in (x, centres))
    hat = cross @ torch.linalg.solve(cross.T @ cross + ridge * among, cross.T)
    assert factors.degrees_of_freedom() == pytest.approx(float(hat.square().sum()), rel=1e-4)


@pytest.mark.parametrize("keys", [[7], range(50), [-(2**63), -5, 0, 1, 2, 2**63 - 1], "hashes"])
def test_a_lookup_finds_each_key_and_stays_in_range_for_any_other(keys):
    anywhere = np.random.default_rng(0).integers(-(2**63), 2**63, 3_000)
    keys = np.unique(anywhere[:1_000] if keys == "hashes" else np.array(keys, np.int64))
    wanted = np.r_[keys, anywhere, keys[-1:] - 1]
    places = Lookup.of(keys).places(wanted)
    np.testing.assert_array_equal(keys[places] == wanted, np.isin(wanted, keys))


def test_only_indicators_that_others_give_already_are_redundant():
    rng = np.random.default_rng(0)
    levels = rng.integers(40, size=(500, 1))
    flag, other = rng.integers(2, size=(2, 500))
    nearly = np.r_[1 - flag[:1], flag[1:]]
    columns = [flag, other, 1 - flag, 2 * flag, levels[:, 0] == 3, nearly, flag]
    assert redundant_indicators(np.array(columns, np.float32).T, levels) == [2, 4, 6]
