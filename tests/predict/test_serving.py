"""Records give what a frame gives, from any thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMRegressor, load
from synthetic import QUICK


def as_json(frame):
    """Times are text, and a missing value is None."""
    written = frame.assign(start=frame.start.dt.strftime("%Y-%m-%dT%H:%M:%S"))
    return written.astype(object).where(written.notna(), None).to_dict("records")


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("series"),
        lambda frame: {name: column.to_numpy() for name, column in frame.items()},
        lambda frame: [row.dropna().to_dict() for _, row in frame.iterrows()],
        as_json,
    ],
)
def test_records_give_what_their_frame_gives(model, test, form):
    frame = test[:40]
    assert model.predict_table(form(frame)).equals(model.predict_table(frame))


def test_one_record_is_a_table_of_one_row(model, test):
    frame = test[:12]
    assert frame.junk.isna().any()
    expected = model.predict_interval(frame)
    for place, written in enumerate(as_json(frame)):
        row = frame.iloc[place]
        for record in row, row.to_dict(), written | {"notes": [1, "unused"]}:
            np.testing.assert_allclose(model.predict_interval(record), expected[[place]], 1e-9)


def test_records_can_be_fitted_to(train):
    frame = train[:300]
    from_frame, from_records = (
        RFMRegressor(**QUICK).fit(data, "minutes") for data in (frame, frame.to_dict("records"))
    )
    np.testing.assert_array_equal(from_records.predict(frame), from_frame.predict(frame))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda record: {}, ValueError, "no column 'km'"),
        (lambda record: [record, 3], TypeError, "Item 1 of the list is a int"),
        (lambda record: record | {"km": "far"}, TypeError, "Expected numbers in column 'km'"),
        (lambda record: record | {"km": [1, 2]}, TypeError, "Expected numbers in column 'km'"),
        (lambda record: {"km": [1, 2], "zone": ["a"]}, ValueError, "'zone' has 1 values"),
        (lambda record: pd.Series([1.0, 2.0]), ValueError, "Reshape your data"),
    ],
)
def test_a_bad_record_is_refused_with_its_cause(model, test, spoil, error, message):
    with pytest.raises(error, match=message):
        model.predict(spoil(test.iloc[0].to_dict()))


def test_threads_share_a_model_from_its_first_call(model, test, tmp_path):
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    records = test[:96].to_dict("records")
    with ThreadPoolExecutor(8) as pool:
        intervals = np.concatenate(list(pool.map(loaded.predict_interval, records)))
    np.testing.assert_allclose(intervals, model.predict_interval(records), 1e-9)
