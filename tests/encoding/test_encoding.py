import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from scalerfm import ExtrapolationWarning, RFMGPRegressor, RFMRegressor
from scalerfm._encoding import Encoding, fit_target, hidden, lacking, prepare
from scalerfm._runtime import Workspace
from scalerfm._tables import Roles, open_source, read_batches
from scalerfm_solvers._shards import Runner, gather
from synthetic import PLAIN, rmse


def encoder_for(table, **parameters):
    with RFMRegressor(**parameters)._training(table, y=np.zeros(len(table))) as (
        opened,
        _,
        context,
        _,
    ):
        return opened.fit_encoder(opened.splitter.unsplit, context)


def encode(encoder, table):
    (batch,) = read_batches(open_source(table, Workspace()), encoder.inputs, Roles(), Runner())
    return pd.DataFrame(
        encoder.encode(batch).x.numpy(), columns=[name for name, _ in encoder.outputs]
    )


def test_a_small_spread_about_a_huge_value_survives():
    values = np.linspace(-1, 1, 101)
    table = pa.table({"a": 1e9 + 1e-3 * values})
    np.testing.assert_allclose(
        encode(encoder_for(table, tame_outliers=False), table).a, values / values.std(), atol=1e-3
    )


def test_one_absurd_value_does_not_flatten_the_rest():
    table = pa.table({"a": np.append(np.linspace(0, 1, 2_000), 1e300)})
    encoded = encode(encoder_for(table), table).a
    assert 0.8 < encoded[:-1].std() < 1.1
    assert encoded[:-1].max() < encoded.iloc[-1] < 50


def test_nulls_are_filled_and_flagged_and_idle_columns_vanish():
    table = pa.table(
        {"a": [1.0, 2.0, None, np.nan, 9.0], "same": [3] * 5, "word": ["w"] * 5, "void": [None] * 5}
    )
    encoded = encode(encoder_for(table), table)
    assert list(encoded) == ["a", "a is null"]
    assert encoded.a[1] == encoded.a[2] == encoded.a[3]
    assert encoded["a is null"].tolist() == [0, 0, 1, 1, 0]
    assert encode(encoder_for(table), table.set_column(3, "void", [list("abcde")])).equals(encoded)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0, 0, 1], pa.uint8()),
        pa.array([False, False, True]),
        pa.array(map(decimal.Decimal, ["1.5", "1.5", "2.5"])),
        pa.array([0, 0, 7], pa.duration("ms")),
        pa.array([0, 0, 7], pa.time32("s")),
        pa.array([0, 0, 1], pa.date32()),
    ],
)
def test_anything_ordered_is_standardised(column):
    table = pa.table({"a": column})
    np.testing.assert_allclose(
        encode(encoder_for(table, tame_outliers=False), table).a, [-(0.5**0.5)] * 2 + [2**0.5], 1e-6
    )


def test_the_calendar_follows_the_training_zone_in_any_unit():
    local = pd.date_range(
        "2024-03-01", periods=24 * 30, freq="h", tz="America/New_York"
    )  # across a clock change
    encoder = encoder_for(pd.DataFrame({"t": local}))
    encoded = encode(encoder, pd.DataFrame({"t": local.tz_convert("Asia/Tokyo").as_unit("s")}))
    np.testing.assert_allclose(
        encoded["t hour sin"], np.sin(2 * np.pi * local.hour / 24), atol=1e-6
    )
    np.testing.assert_array_equal(encoded["t weekend"], local.day_of_week >= 5)
    with pytest.raises(TypeError, match="time zone of column 't' is None"):
        encode(encoder, pd.DataFrame({"t": [datetime.datetime(2024, 3, 1)]}))


def test_a_code_is_one_level_however_it_is_stored():
    encoder = encoder_for(pa.table({"c": [7, 7, 7, 8, 8, None]}), categorical_features=["c"])
    for column in (
        [8.0, np.nan, 7.0, 99.0],
        ["8", None, "7", "99"],
        pd.Categorical([8, None, 7, 99]),
    ):
        encoded = encode(encoder, pd.DataFrame({"c": column}))
        assert list(encoded) == ["c=7", "c=8", "c=null"]
        average = [3 / 6, 2 / 6, 1 / 6]  # for the level that is unseen
        np.testing.assert_allclose(encoded, [[0, 1, 0], [0, 0, 1], [1, 0, 0], average], rtol=1e-6)


def test_target_means_never_hold_a_rows_own_target():
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "c": rng.integers(1_000, size=5_000).astype(str),
            "d": rng.integers(30, size=5_000).astype(str),
        }
    )
    with RFMRegressor(random_state=0)._training(table, y=rng.normal(size=5_000)) as (
        opened,
        _,
        context,
        _,
    ):
        split = opened.splitter.hold_out(0, tune=True)
        encoder = opened.fit_encoder(split, context)
        target = fit_target(opened, split, encoder, context)
        encoder, training = prepare(
            opened, Encoding.of(opened, split, encoder, target, context), context
        )
    assert [name for name, _ in encoder.outputs][-3:] == [
        f"target mean by {c}" for c in ("c", "d", "c and d")
    ]
    rows = gather(training.everything)
    assert torch.corrcoef(torch.cat([rows.y[None], rows.x.T[-3:]]))[0, 1:].abs().max() < 0.05


def test_a_category_of_100_000_levels_is_learned():
    rng = np.random.default_rng(0)
    effect, level = rng.normal(size=100_000), rng.permutation(600_000) % 100_000
    table = pa.table({"user": level, "y": effect[level] + 0.3 * rng.normal(size=len(level))})
    caps = {
        "posterior": "nystrom",
        "n_centres": 30,
        "max_tuning_rows": 1_000,
        "max_calibration_rows": 1_000,
    }
    model = RFMGPRegressor(**PLAIN | caps, categorical_features="user").fit(table, "y")
    assert rmse(model.predict(table[:5_000]), effect[level[:5_000]]) < 0.2
    with pytest.warns(ExtrapolationWarning, match="1 in column 'user'"):
        assert abs(model.predict(pa.table({"user": [-1]}))[0]) < 0.1


def test_each_column_tells_which_rows_lack_its_value():
    day = datetime.date(2024, 3, 1)
    later = day + datetime.timedelta(9)
    fitted = {
        "full": [1.0, 2.0],
        "gappy": [1.0, None],
        "same": [3, 3],
        "day": [day, later],
        "shop": ["a", "b"],
    }
    new = {
        "full": [np.nan, 9],
        "gappy": [None, 9],
        "same": [None, 9],
        "day": [day, None],
        "shop": ["A", "b"],
    }
    (batch,) = read_batches(open_source(pa.table(new), Workspace()), list(new), Roles(), Runner())
    columns = encoder_for(pa.table(fitted)).columns
    marks = {each.name: lacking(each, batch).tolist() for each in columns}
    assert marks == {"full": [1, 0], "gappy": [1, 0], "same": [1, 0], "day": [0, 1], "shop": [1, 0]}
    assert all(lacking(each, hidden(each, batch)).all() for each in columns)


def test_numbers_that_are_encoded_together_get_the_coordinates_that_each_would_alone():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.lognormal(size=(60, 19)) * np.arange(19)).add_prefix("c")
    frame.iloc[::7, [0, 3, 8, 18]] = np.nan
    frame.insert(5, "shop", ["a", "b", "c"] * 20)
    encoder = encoder_for(frame)
    alone = [encode(encoder_for(frame[[name]]), frame) for name in frame]
    pd.testing.assert_frame_equal(encode(encoder, frame), pd.concat(alone, axis=1))
    pd.testing.assert_frame_equal(encode(encoder, frame[:1]), encode(encoder, frame)[:1])
