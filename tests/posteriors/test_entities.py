"""Entities that nobody has named in `groups`: shops whose rows share two columns and an effect of sd 1."""

import numpy as np
import pytest

from isolation import forked_client
from scalerfm import RFMGPRegressor, load
from synthetic import BALANCED, QUICK, covered, shops

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")


@pytest.fixture(scope="module")
def fitted():
    """A model, and rows of its shops that it has not seen."""
    table, _ = shops(400, np.random.default_rng(0), rows=9)
    return RFMGPRegressor(**BALANCED).fit(table[table.index % 9 > 0], "y"), table[::9]


def test_new_shops_are_covered_and_known_ones_keep_their_narrow_intervals(fitted):
    model, known = fitted
    new, _ = shops(600, np.random.default_rng(1))
    of_known, of_new = model.predict_table(known), model.predict_table(new)
    assert 0.9 < covered(model.predict_interval(new), new.y).mean() < 0.99
    assert np.median(of_known["std"]) < 0.3
    assert np.mean(of_known["extrapolating"]) < 0.05
    assert np.all(of_new["extrapolating"])


def test_they_are_covered_where_trees_have_learned_the_known_effects_by_heart():
    rng = np.random.default_rng(0)
    train, _ = shops(150, rng, rows=40, step=3)
    new, _ = shops(600, rng, step=3)
    model = RFMGPRegressor(**BALANCED | {"trees": True}).fit(train, "y")
    assert model._head.posterior.prior_mean.coefficients[-1] > 0.5
    assert 0.9 < covered(model.predict_interval(new), new.y).mean() < 0.995


def test_a_new_shops_rows_share_their_error_and_two_shops_do_not(fitted):
    model, _ = fitted
    new, shop = shops(20, np.random.default_rng(2))
    same = shop[:, None] == shop
    _, covariance = model.predict(new, return_cov=True, include_noise=False)
    sd = np.sqrt(covariance.diagonal())
    draws = model.sample_y(new, 1_000, random_state=0, include_noise=False)
    for correlation in covariance / np.outer(sd, sd), np.corrcoef(draws):
        assert correlation[same].mean() > 0.85
        assert abs(correlation[~same].mean()) < 0.05


def test_a_new_shop_becomes_known_by_its_added_rows_even_after_loading(fitted, tmp_path):
    fitted[0].save(tmp_path)
    model = load(tmp_path)
    new, _ = shops(3, np.random.default_rng(3), rows=9)
    later = new[::9]
    assert model.predict_table(later).equals(fitted[0].predict_table(later))
    assert model.predict(later, return_std=True)[1].min() > 0.8
    model.update(new.drop(later.index))
    mean, std = model.predict(later, return_std=True)
    assert std.max() < 0.5
    assert np.abs(mean - later.y).max() < 0.8


def assert_tells_new_shops_from_known(model, train):
    new, _ = shops(100, np.random.default_rng(1), rows=1)
    of_known, of_new = (model.predict(rows, return_std=True)[1] for rows in (train[:100], new))
    assert (of_new.min(0) > 3 * of_known.max(0)).all()  # the true ratio is 5


def test_a_card_finds_them_too(device):
    train, _ = shops(100, np.random.default_rng(0))
    small = {"posterior": "vecchia", "n_neighbours": 16, "noise": "constant", "calibration": None}
    model = RFMGPRegressor(**QUICK, **small, device=device, backend="torch").fit(train, "y")
    assert_tells_new_shops_from_known(model, train)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # distributed leaves some sockets open
def test_workers_find_them_in_a_file_for_each_of_several_outputs(tmp_path):
    train, _ = shops(300, np.random.default_rng(0))
    train.assign(z=train.price - train.y).to_parquet(path := tmp_path / "shops.parquet")
    with forked_client(1) as client:
        model = RFMGPRegressor(**QUICK, client=client).fit(path, ["y", "z"])
    assert_tells_new_shops_from_known(model, train)


def test_rows_that_form_no_entities_pay_for_no_term():
    table, _ = shops(2_500, np.random.default_rng(0), rows=1)
    table = table.assign(age=table.age.round())  # which neighbours share, but so do many others
    assert not RFMGPRegressor(**QUICK).fit(table, "y")._head.posterior.embedding.has_key
