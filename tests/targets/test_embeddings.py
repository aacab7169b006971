"""A column of lists is one feature, whose geometry is kept."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from scipy.spatial.distance import pdist

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._encoding import Vector
from synthetic import PLAIN, QUICK, reviews

TRAIN = reviews(3_000, seed=1)
TEST = reviews(500, seed=2)


@pytest.fixture(scope="module")
def critic():
    return RFMGPRegressor(**QUICK).fit(TRAIN, "stars")


def test_the_direction_that_matters_is_found_and_is_one_feature(critic):
    assert critic.evaluate(TEST).rmse < 0.3 * TEST.stars.std()
    assert list(critic.feature_names_in_) == ["text", "price", "junk"]
    text, price, junk = critic.feature_importances_
    assert text > price > 5 * junk
    assert critic.explain(TEST[:2], n_background=4).values.shape == (2, 3)


def test_every_kind_of_list_reads_alike(critic):
    rows = TEST[:20]
    table = pa.Table.from_pandas(rows)
    kinds = pa.list_(pa.float32(), 120), pa.large_list(pa.float64())
    forms = [table.set_column(0, "text", table["text"].cast(kind)) for kind in kinds]
    records = rows.assign(text=[list(map(float, each)) for each in rows.text]).to_dict("records")
    for form in *forms, pl.from_arrow(forms[0]), records:
        np.testing.assert_array_equal(critic.predict(form), critic.predict(rows))


def test_distances_stay_in_proportion():
    lists = np.random.default_rng(0).normal(size=(200, 12)) * np.geomspace(0.01, 10, 12)
    vector = Vector.fit("text", pa.chunked_array([list(lists)]), np.arange(200))
    np.testing.assert_allclose(pdist(lists @ vector.directions), pdist(lists), rtol=1e-5)


def test_lists_of_4096_numbers_get_a_small_metric():
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(500, 3))
    table = pa.table(
        {"text": list(topics @ rng.normal(size=(3, 4_096))), "y": np.sin(topics[:, 0])}
    )
    model = RFMRegressor(**QUICK).fit(table[:400], "y")
    assert model.score(table[400:], table["y"][400:]) > 0.95
    assert len(model.feature_matrix_) <= 100


def test_a_null_list_is_a_value_of_its_own():
    table = reviews(400, seed=1, size=5)
    table.loc[::4, "text"] = None
    table.loc[::4, "stars"] = 9.0
    model = RFMGPRegressor(**PLAIN).fit(table[:300], "stars")
    assert model.predict(table[300::4]) == pytest.approx(9, abs=0.5)


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (np.zeros(119, "f"), "has 119 numbers"),
        (np.full(120, np.nan, "f"), "has a number that is missing"),
    ],
)
def test_a_bad_list_names_its_column_and_row(critic, spoiled, message):
    table = TEST[:60].assign(text=[*TEST.text[:41], spoiled, *TEST.text[42:60]])
    with pytest.raises(ValueError, match=f"Row 41 of column 'text' {message}"):
        RFMGPRegressor(**PLAIN).fit(table, "stars")
    with pytest.raises(ValueError, match=f"Row 41 of column 'text' {message}"):
        critic.predict(table)
