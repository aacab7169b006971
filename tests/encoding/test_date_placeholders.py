"""Dates such as 9999-12-31, which stand for no date."""

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor
from small_tables import fitted, frame
from synthetic import PLAIN, rmse


@pytest.mark.parametrize("share", [0.01, 0.7])
@pytest.mark.parametrize(
    "placeholders", [["9999-12-31"], ["0001-01-01"], ["1900-01-01", "2099-12-31"], ["1970-01-01"]]
)
def test_placeholders_leave_ordinary_dates_unharmed(placeholders, share):
    days = np.datetime64("2023-01-01", "us") + np.arange(300) * np.timedelta64(1, "D")
    ordinary = pd.DataFrame({"t": days, "y": np.arange(300) / 100})
    count = round(300 * share / (1 - share))
    others = pd.DataFrame({"t": np.resize(np.array(placeholders, "M8[us]"), count), "y": 9.0})
    model = fitted(pd.concat([ordinary, others]))
    coordinates = model.encode(ordinary)
    np.testing.assert_array_equal(
        coordinates[:, : -len(placeholders)], fitted(ordinary).encode(ordinary)
    )
    assert not coordinates[:, -len(placeholders) :].any()
    assert model.encode(others)[:, -len(placeholders) :].sum(1).tolist() == [1] * count


def test_two_eras_are_both_ordinary():
    table = frame(
        t=[*pd.date_range("1990-01-01", periods=20), *pd.date_range("2024-01-01", periods=100)]
    )
    assert not any("placeholder" in name for name in fitted(table).encoded_feature_names_)


def test_placeholders_are_not_the_future():
    days = np.datetime64("2023-01-01", "us") + np.arange(300) * np.timedelta64(1, "D")
    table = pd.DataFrame({"t": days, "y": np.arange(300) / 100})
    spoilt = table.assign(t=table.t.where(table.index % 10 > 0, np.datetime64("9999-12-31", "us")))
    with pytest.warns(UserWarning, match="'t' has 30 dates far beyond"):
        model = RFMGPRegressor(**PLAIN, order_by="t").fit(spoilt, "y")
    assert rmse(model.predict(table[:200]), table.y[:200]) < 0.1
