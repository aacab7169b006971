"""Properties that hold for any table, on cases that Hypothesis draws from a fixed seed."""

import datetime
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_encoding import encode, encoder_for

from scalerfm import RFMGPRegressor, load
from synthetic import PLAIN

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

NUMBERS = st.floats(-1e100, 1e100)
TIMES = st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1))
KINDS = {
    "km": (NUMBERS, pa.float64()),
    "junk": (NUMBERS, pa.float64()),
    "rain": (st.booleans(), pa.bool_()),
}
KINDS |= {
    name: (st.sampled_from(["z1", "car"]) | st.text(max_size=3), pa.string())
    for name in ("zone", "vehicle")
}
KINDS |= {"start": (TIMES, pa.timestamp("us"))}


def tables(least=1):
    rows = st.fixed_dictionaries({name: st.none() | values for name, (values, _) in KINDS.items()})
    schema = pa.schema([(name, kind) for name, (_, kind) in KINDS.items()])
    return st.lists(rows, min_size=least, max_size=25).map(
        lambda rows: pa.Table.from_pylist(rows, schema)
    )


@seeded
@given(tables(), tables())
def test_encoding_is_finite_row_by_row_and_keeps_order(fitted, other):
    encoder = encoder_for(fitted)
    encoded = encode(encoder, other)
    assert np.isfinite(encoded.to_numpy()).all()
    np.testing.assert_array_equal(encode(encoder, other[-1:]), encoded[-1:])
    if "km" in encoded:
        km = other["km"].to_numpy()
        assert (np.diff(encoded.km.to_numpy()[np.argsort(km)][: np.isfinite(km).sum()]) >= 0).all()


@seeded
@given(table=tables(), levels=st.lists(st.floats(0.004, 0.996), min_size=2, max_size=9))
def test_quantiles_are_ordered_and_do_not_depend_on_the_batch(model, table, levels):
    quantiles = model.predict_quantiles(table, sorted(levels))
    assert (np.diff(quantiles) >= 0).all()
    np.testing.assert_allclose(
        model.predict_quantiles(table[-1:], sorted(levels)), quantiles[-1:], rtol=1e-7, atol=1e-7
    )


@seeded
@given(tables(least=5), st.sampled_from(["exact", "nystrom", "vecchia"]))
def test_any_model_survives_saving(table, posterior):
    model = RFMGPRegressor(**PLAIN | {"n_rounds": 1}, posterior=posterior).fit(
        table, np.arange(len(table)) % 3
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        np.testing.assert_array_equal(load(folder).predict(table, True), model.predict(table, True))
