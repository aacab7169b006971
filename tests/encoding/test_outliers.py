"""Real rows are never thrown away, and typos are."""

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._encoding import fit_target
from synthetic import BALANCED, PLAIN, covered, rmse

CAUSES = {
    "a kind": lambda table: table.kind == "wholesale",
    "one of many levels": lambda table: table.shop == "s7",
    "a threshold": lambda table: table.b > 2.55,
    "two conditions": lambda table: (table.b > 1.45) & (table.c < -1.45),
}


def orders(n, seed, cause=None, size=5_000, wholesale=0.005):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 6)), columns=list("abcdef"))
    table["kind"] = np.where(rng.random(n) < wholesale, "wholesale", "retail")
    table["shop"] = [f"s{each}" for each in rng.integers(200, size=n)]
    y = 50 + 5 * table.a + rng.normal(size=n)
    return table.assign(
        y=y if cause is None else y.mask(CAUSES[cause](table), size * rng.normal(1, 0.05, n))
    )


def absurd_rows(table):
    """By the fences that a fit would draw."""
    with RFMRegressor(random_state=0)._training(table, y="y") as (opened, _, context, _):
        split = opened.splitter.unsplit
        target = fit_target(opened, split, opened.fit_encoder(split, context), context)
    return np.flatnonzero(target.absurd(table.y.to_numpy()))


@pytest.mark.parametrize("size", [5_000, -5_000])
@pytest.mark.parametrize("cause", CAUSES)
def test_a_target_that_the_features_explain_is_kept_and_a_typo_beside_it_is_not(cause, size):
    table = orders(20_000, 0, cause, size)
    assert 50 < (table.y.abs() > 1_000).sum() < 200
    assert not len(absurd_rows(table))
    typos = [3, 500, np.flatnonzero(CAUSES[cause](table))[0]]
    table.loc[typos, "y"] = 1_800 * size
    with pytest.warns(UserWarning, match="3 of 20,000 rows have a target outside"):
        assert absurd_rows(table).tolist() == sorted(typos)


@pytest.mark.parametrize("count", [3, 20, 150])
def test_typos_that_nothing_explains_are_dropped(count):
    table = orders(20_000, 0)
    table.loc[: count - 1, "y"] = 99_999
    with pytest.warns(UserWarning, match="their features do not explain it"):
        assert len(absurd_rows(table)) == count


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_wholesale_rows_are_predicted_and_covered():
    columns = ["a", "b", "kind", "y"]
    model = RFMGPRegressor(**BALANCED).fit(orders(12_000, 0, "a kind")[columns], "y")
    test = orders(1_000, 1, "a kind", wholesale=0.5)
    for _, rows in test.groupby("kind"):
        assert rmse(model.predict(rows), rows.y) < 0.08 * rows.y.mean()
        assert covered(model.predict_interval(rows), rows.y).mean() > 0.85


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_update_has_the_same_guard():
    model = RFMGPRegressor(**PLAIN, features=["a", "kind"]).fit(orders(400, 0, wholesale=0.3), "y")
    test = orders(200, 1)
    typos = orders(3, 2).assign(y=9e6)
    for rows in typos, pd.concat([typos, orders(100, 3)]):
        with pytest.warns(UserWarning, match=f"3 of {len(rows)} rows have a target outside"):
            model.update(rows)
        assert rmse(model.predict(test), test.y) < 1.5

    dearer = orders(400, 4, "a kind", wholesale=0.05)
    model.update(dearer)
    assert model.predict(dearer[dearer.kind == "wholesale"]).mean() > 500
