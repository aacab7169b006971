import copy

import numpy as np
import pyarrow.dataset as ds
import pytest
from sklearn.exceptions import NotFittedError

from scalerfm import RFMGPRegressor, RFMRegressor
from synthetic import PLAIN, wave


def spoil(table, column, value):
    table = table.copy()
    table.loc[17, column] = value
    return table


@pytest.mark.parametrize("estimator", [RFMGPRegressor, RFMRegressor])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            lambda t: ("nowhere.parquet", "minutes"),
            FileNotFoundError,
            "nowhere.parquet does not exist",
        ),
        (lambda t: (__file__, "minutes"), ValueError, "cannot be read as Parquet"),
        (
            lambda t: (t, "minute"),
            ValueError,
            "no column 'minute', needed for the target. Did you mean 'minutes'",
        ),
        (lambda t: (t,), ValueError, "the target y is None"),
        (lambda t: (t, "zone"), TypeError, "Expected numbers in the target 'zone'"),
        (lambda t: (t, t.minutes[:5]), ValueError, "y has 5 values for 3,000 rows"),
        (
            lambda t: (t, np.ones((len(t), 2, 2))),
            ValueError,
            r"one value a row. Got shape \(3000, 2, 2\)",
        ),
        (lambda t: (t[:0], "minutes"), ValueError, "no rows to use: it is empty"),
        (lambda t: (t.assign(minutes=np.nan), "minutes"), ValueError, "all 3,000 lack a target"),
        (lambda t: (t[["minutes"]], "minutes"), ValueError, "0 feature"),
        (lambda t: (t.km, t.minutes), ValueError, "Reshape your data"),
        (
            lambda t: (spoil(t, "km", np.inf), "minutes"),
            ValueError,
            "infinite value in column 'km'",
        ),
        (
            lambda t: (spoil(t, "minutes", -np.inf), "minutes"),
            ValueError,
            "infinite value in the target",
        ),
        (
            lambda t: (spoil(t.astype({"km": object}), "km", "far"), "minutes"),
            TypeError,
            "'km' have no common type",
        ),
        (
            lambda t: (t.assign(tags=[["a"]] * len(t)), "minutes"),
            TypeError,
            "'tags' has type list.*`features`",
        ),
        (
            lambda t: (t.rename(columns={"junk": "km"}), "minutes"),
            ValueError,
            "several columns called 'km'",
        ),
        (lambda t: (t, "minutes", t.km - 1), ValueError, "sample_weight has a negative"),
        (lambda t: (t, "minutes", None, "junk"), ValueError, "groups has a missing value"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(estimator, arguments, error, message, train):
    with pytest.raises(error, match=message):
        estimator().fit(*arguments(train))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"posterior": "sparse"}, "posterior='sparse' is not valid.*'vecchia'"),
        ({"n_centres": 0}, "n_centres=0"),
        ({"n_centres": 900_000}, "n_centres=900000.*at most 50,000"),
        ({"n_neighbours": 900_000}, "n_neighbours=900000.*at most 1,024"),
        ({"variance": "bound"}, "unless posterior='exact'"),
        ({"device": "abacus"}, "device='abacus' is not valid"),
        ({"device": "cuda:99"}, "device='cuda:99' cannot be used"),
        ({"device": "cuda", "backend": "cpu"}, "backend='cpu' cannot run on cuda"),
        ({"max_round_rows": 1.5}, "max_round_rows=1.5"),
        ({"ridge": -1}, "ridge=-1"),
        ({"refine": "no"}, "refine='no'"),
        ({"n_jobs": 0}, "n_jobs=0"),
        ({"calibration_fraction": 1}, "calibration_fraction=1"),
        ({"memory_limit": "plenty"}, "memory_limit='plenty'"),
        ({"feature_matrix": -np.eye(2)}, "positive semi-definite"),
        ({"features": ["km", "minutes"]}, "target 'minutes' is among the features"),
        ({"categorical_features": ["zones"]}, "no column 'zones'"),
        ({"horizon": 5}, "unless order_by"),
        ({"order_by": "km", "horizon": np.timedelta64(1, "D")}, "a number in that column's units"),
        ({"order_by": "junk"}, "order_by.*missing value"),
        ({"target_bounds": (5, 1)}, r"target_bounds=\(5, 1\)"),
        ({"target_bounds": (None, 20)}, r"Row \d+ has target .* above target_bounds"),
    ],
)
def test_a_bad_setting_is_named(parameters, message, train):
    with pytest.raises(ValueError, match=message):
        RFMGPRegressor(**parameters).fit(train, "minutes")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            {"posterior": "exact", "solver": "direct"},
            "posterior='exact' on 1,000,000 rows needs about 24,000.00 GB.*'cg'",
        ),
        (
            {"posterior": "exact", "memory_limit": "2GB"},
            "posterior='exact' on 1,000,000 rows.*Use posterior='vecchia'",
        ),
        ({"solver": "direct", "max_round_rows": None}, "solver='direct' on 1,000,000 rows"),
        ({"n_centres": 50_000, "memory_limit": "100GB"}, "n_centres=50,000"),
        ({"n_neighbours": 1_000, "memory_limit": "2GB"}, "n_neighbours=1,000"),
        (
            {"memory_limit": "50MB", "n_centres": 9, "n_neighbours": 9},
            "A block of rows.*memory_limit='50MB'",
        ),
    ],
)
def test_a_setting_that_cannot_fit_in_memory_is_refused(parameters, message):
    with pytest.raises(MemoryError, match=message):
        RFMGPRegressor(**parameters).fit(*wave(1_000_000, seed=0)[:2])


def test_a_log_transform_refuses_a_zero():
    with pytest.raises(
        ValueError, match="Row 1 has target 0, but target_transform='log' needs y > 0"
    ):
        RFMGPRegressor(target_transform="log").fit([[1], [2]], [1, 0])


def test_one_group_cannot_be_calibrated(train):
    with pytest.raises(ValueError, match="only 1 group"):
        RFMGPRegressor().fit(train, "minutes", groups=np.ones(len(train)))


def test_groups_and_order_by_exclude_each_other(train):
    with pytest.raises(ValueError, match="groups and order_by"):
        RFMGPRegressor(order_by="start").fit(train, "minutes", groups="zone")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda m, t: m.predict(t.drop(columns="km")),
            ValueError,
            "no column 'km', needed for prediction",
        ),
        (
            lambda m, t: m.predict(np.ones((3, 2))),
            ValueError,
            "X has 2 features, but RFMGPRegressor is expecting 6",
        ),
        (
            lambda m, t: m.predict(spoil(t, "junk", np.inf)),
            ValueError,
            "infinite value in column 'junk'",
        ),
        (lambda m, t: m.predict(t.assign(km="far")), TypeError, "Expected numbers in column 'km'"),
        (
            lambda m, t: m.predict(t.assign(start=1)),
            TypeError,
            "Expected timestamps in column 'start'",
        ),
        (lambda m, t: m.predict_interval(t, 95), ValueError, "coverage=95 is not valid"),
        (
            lambda m, t: m.predict_interval(t, 0.999),
            ValueError,
            "at least 1,999 calibration rows, but the model has 300",
        ),
        (lambda m, t: m.predict_quantiles(t, [0.5, 1]), ValueError, "strictly between"),
        (lambda m, t: m.calibrate(t, by=t.zone), TypeError, "by must be a column's name"),
        (lambda m, t: m.calibrate(t.assign(minutes=None)), ValueError, "all 4,000 lack a target"),
        (lambda m, t: m.fit(t, "nothing"), ValueError, "no column 'nothing'"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_model_as_it_was(call, error, message, model, test):
    used = copy.copy(model)
    with pytest.raises(error, match=message):
        call(used, test)
    assert used._model is model._model


def test_an_unfitted_model_says_so(test):
    with pytest.raises(NotFittedError, match="Call fit"):
        RFMGPRegressor().predict_interval(test)


def test_an_empty_folder_and_an_empty_filter_are_named(train, tmp_path):
    with pytest.raises(ValueError, match="holds no files"):
        RFMGPRegressor().fit(tmp_path, "minutes")
    train.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"no rows to use.*filter"):
        RFMGPRegressor().fit(ds.dataset(tmp_path).filter(ds.field("km") < 0), "minutes")


def test_rows_without_a_target_are_dropped_and_counted(train):
    table = train[:400].drop(columns="zone")  # whose levels are rare in so few rows
    table["minutes"] = table.minutes.where(table.index % 4 > 0)
    with pytest.warns(UserWarning, match="Dropped 100 of 400 rows") as caught:
        model = RFMGPRegressor(**PLAIN).fit(table, "minutes")
    assert [warning.filename for warning in caught] == [__file__]
    assert model.n_calibration_rows_ + len(model._head.posterior.engine.rows) == 300
    with (
        pytest.warns(UserWarning, match="ones that the model was fitted to"),
        pytest.warns(UserWarning, match="Dropped 100 of 400 rows"),
    ):
        assert model.evaluate(table).rows == 300
    np.testing.assert_array_equal(
        np.isnan(model.predict_cdf(table, "minutes")), table.minutes.isna()
    )
