"""What a model with `keep_rows=False` stores: nothing of any one row, in a file of bounded size."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from scalerfm import RFMGPClassifier, RFMGPRegressor, backtest
from scalerfm._encoding import Detail, row_keys
from scalerfm._store.documents import encode, rewrite
from scalerfm._tables import Roles, read_batches
from scalerfm._trees import TreeOptions
from scalerfm_solvers._shards import IN_MEMORY
from synthetic import LIGHT, QUICK, WITH_TREES, birds, claims, covered, engines, trips, wave

pytestmark = pytest.mark.filterwarnings(
    "ignore::scalerfm.ExtrapolationWarning",
    "ignore:Too few calibration rows have the class",
    "ignore:Dropped 9 of .* rows that have no target",
    "ignore:keep_rows=False keeps no label",
    "ignore:.*placeholder",
)

RARE = {"zone": "the zone of nine", "vehicle": "a hearse", "grade": "a grade of nine"}
PLACEHOLDER = -98_765.4321
NEVER = pd.Timestamp("2190-06-07 08:09:10")


def planted(n):
    """With rare labels, a column that one row alone has, a rare placeholder, and a row at each extreme."""
    table = trips(n, seed=0)
    table["grade"] = np.where(table.minutes > 22, "slow", "quick")
    for place, (column, label) in enumerate(RARE.items()):
        table.loc[10 * place + np.arange(9), column] = label
    table["bonus"] = np.where(table.index == 40, 31_415.926535, 0)
    table["ended"] = table.start.where(table.index != 41, NEVER)
    table.loc[50:56, "minutes"] = PLACEHOLDER
    table.loc[[60, 61], "km"] = -3.21098765, 12.3456789
    return table


class Case(NamedTuple):
    estimator: object
    rows: int
    target: str
    roles: dict = {}  # noqa: RUF012

    @property
    def table(self):
        table = planted(self.rows).drop(
            columns={"minutes": "grade", "grade": "minutes"}[self.target]
        )
        if self.estimator.get_params().get("likelihood") == "tweedie":
            table["minutes"] = table.minutes.where(table.minutes > 27, 0)
        return table.assign(**dict.fromkeys(self.roles.values(), 1 + table.index % 7 / 3))

    def fit(self, keep_rows):
        model = clone(self.estimator).set_params(keep_rows=keep_rows)
        return model.fit(self.table, self.target, **self.roles)


CASES = {
    "long": Case(RFMGPRegressor(**WITH_TREES), 2_600, "minutes", {"sample_weight": "weight"}),
    "cross-fitted": Case(RFMGPRegressor(**QUICK), 300, "minutes"),
    "in time": Case(RFMGPRegressor(**WITH_TREES, order_by="start"), 800, "minutes"),
    "costs": Case(
        RFMGPRegressor(**QUICK, likelihood="tweedie"), 2_100, "minutes", {"exposure": "years"}
    ),
    "classes": Case(RFMGPClassifier(**WITH_TREES), 2_100, "grade"),
}


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    case = CASES[request.param]
    return case, case.fit(keep_rows=False)


def every_byte(model, folder):
    """Of the saved folder, and of the pickle."""
    model.save(folder)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files), pickle.dumps(model)


def traces(model, table, target):
    """Each kind of trace that a row could leave, in each form that the model ever gives it."""

    def numbers(*columns):
        values = np.concatenate([np.asarray(each, float).ravel() for each in columns])
        values = values[np.isfinite(values) & (values != values.round(3))]
        return [
            form
            for each in values.tolist()
            for form in (np.float64(each).tobytes(), repr(each).encode())
        ]

    head = model._head
    with model._querying(table) as query:
        roles = Roles(y=target, classes=getattr(head, "classes", None), skips_other_classes=True)
        (batch,) = read_batches(query.source, model._model.columns, roles, IN_MEMORY)
    rows = head.encoder.encode(batch)
    found = {
        "raw values": numbers(table.km, table.junk, table.bonus),
        "encoded rows": [each.tobytes() for each in rows.x.numpy()],
        "fingerprints": [each.tobytes() for each in row_keys(head.encoder, batch)],
        "rare labels": [label.encode() for label in RARE.values()],
        "rare dates": [repr(NEVER.timestamp() + days * 86_400).encode() for days in (-1, 0)],
    }
    if target == "minutes":
        found["targets"] = numbers(batch.y, head.target.standardise(batch.y))
    return found


def found_in(data, kinds):
    """A trace is looked for in full only if its first eight bytes occur, which is far quicker."""
    words = np.unique(np.ndarray(len(data) - 7, np.uint64, data, strides=1))

    def occurs(needles):
        starts = np.frombuffer(b"".join(each[:8] for each in needles if len(each) >= 8), np.uint64)
        likely = {each.tobytes() for each in np.intersect1d(starts, words)}
        return any(each in data for each in needles if each[:8] in likely)

    return {kind for kind, needles in kinds.items() if occurs(needles)}


def test_no_saved_byte_has_a_row_a_target_or_a_rare_label(fitted, tmp_path):
    case, model = fitted
    for data in every_byte(model, tmp_path):
        assert not found_in(data, traces(model, case.table, case.target))
    later = case.table[100:]
    recalibrated = copy.copy(model).calibrate(later, by="vehicle")
    for data in every_byte(recalibrated, tmp_path):
        assert not found_in(data, traces(model, later, case.target))


@pytest.mark.parametrize("name", ["cross-fitted", "classes"])
def test_the_same_search_finds_them_all_in_a_default_model(name, tmp_path):
    case = CASES[name]
    model = case.fit(keep_rows=True)
    kinds = traces(model, case.table, case.target)
    saved, pickled = every_byte(model, tmp_path)
    assert found_in(saved, kinds) == set(kinds)
    assert found_in(pickled, kinds) >= set(kinds) - {"rare dates", "raw values"}  # which it packs


def records(model):
    found = {}

    def note(node):
        if "record" in node:
            found.setdefault(node["record"], []).append(node["fields"])
        return node

    rewrite(encode(model._model), note)
    return found


def array(node):
    return node["tensor" if "tensor" in node else "array"]


# Each of these has been gone through, field by field. docs/without-rows.md says what it holds.
REVIEWED = {
    *("model", "regression head", "class head", "schema", "rows", "solve", "classes", "target"),
    *("encoder", "scaling", "number column", "timestamp column", "category column", "trend"),
    *("vector column", "known noise", "target means", "embedding", "warps", "kernel ridge"),
    *("hyperparameters", "centroid gp", "centroid posterior", "centroid classes", "stack"),
    *("forest", "folded trees", "class trees", "tree quantiles", "kernel basis", "noise model"),
    *("masses", "smearing", "unseen values", "stretch", "sharp quantiles", "symmetric quantiles"),
    *("calibration", "scores", "report", "subset", "outputs report", "class report"),
    *("class subset", "reliability bin"),
    *("count head", "count target", "first rate", "rate folds", "log-linear model"),
    *("working response", "rate stack", "dispersion"),
}


def test_no_record_has_one_rows_value(fitted):
    """Single float32 numbers, which a search of the bytes would find anywhere by chance."""
    case, model = fitted
    found = records(model)
    assert set(found) <= REVIEWED
    assert case is not CASES["long"] or {"warps", "target means", "kernel basis"} <= set(found)
    x = model.encode(case.table)
    km = list(model.encoded_feature_names_).index("km")
    stored = [array(each["knots"])[array(each["columns"]) == km] for each in found.get("warps", [])]
    stored += [array(each["x"])[:, km] for each in found["rows"]]
    stored += [
        array(each[end]) for each in found.get("kernel basis", []) for end in ("low", "high")
    ]
    for each in found.get(
        "log-linear model", []
    ):  # whose ends lie a quarter of the range beyond its own
        low, high = (array(each[end])[array(each["columns"]) == km] for end in ("low", "high"))
        assert (high - low < 1.4 * np.ptp(x[:, km])).all()
    assert not np.isin(np.concatenate([each.ravel() for each in stored]), x[:, km]).any()

    (centres,) = (array(each["centres"]) for each in found["kernel ridge"])
    assert len(centres) <= case.rows // 10
    assert all(len(array(each["means"])) == 1 for each in found.get("target means", []))
    for each in found.get("stretch", []):
        assert np.unique(array(each["own"]), return_counts=True)[1].min() >= 10
    for tag in "subset", "class subset", "reliability bin":
        assert all(each["rows"] >= 10 for each in found.get(tag, []))


def test_the_fences_do_not_show_the_median_target():
    x, y, *_ = wave(301, seed=0)
    for keep_rows in True, False:
        options = QUICK | {"calibration_fraction": 0, "keep_rows": keep_rows}
        middle = np.mean(RFMGPRegressor(**options).fit(x, y)._head.target.fences)
        assert np.isclose(middle, np.median(y), rtol=1e-9) == keep_rows


def test_a_rare_class_is_named_and_left_out():
    table = birds(400, seed=0)[0]
    table.loc[:8, "bird"] = "dodo"
    model = RFMGPClassifier(**QUICK, keep_rows=False, calibration_fraction=0.2)
    with pytest.warns(UserWarning, match="fewer than 10 rows have: 'dodo'"):
        model.fit(table, "bird")
    assert list(model.classes_) == ["auk", "gull", "tern"]
    with pytest.raises(ValueError, match="has no class 'dodo'"):
        model.evaluate(table)


def test_the_size_stops_growing(big, test, tmp_path, monkeypatch):
    """With small caps, from a file and out of core. The longer table has ten times the levels too."""
    monkeypatch.setattr("scalerfm._estimators.parameters._WITHOUT_ROWS", Detail(10, 100, 300))
    monkeypatch.setattr("scalerfm._estimators.parameters._MOST_NODES", 2_000)
    monkeypatch.setitem(TreeOptions.__init__.__kwdefaults__, "most_rows", 8_000)
    sizes = []
    for n in 7_500, 75_000:
        big[:n].assign(driver=(np.arange(n) // 50).astype(str)).to_parquet(
            tmp_path / "table.parquet"
        )
        model = RFMGPRegressor(**LIGHT, keep_rows=False, categorical_features=["driver"])
        model.fit(tmp_path / "table.parquet", "minutes")
        sizes.append(len(every_byte(model, tmp_path / "model")[0]))
    assert sizes[1] < 1.1 * sizes[0]
    intervals = model.predict_interval(test.assign(driver="0"))
    assert covered(intervals, test.minutes).mean() == pytest.approx(0.95, abs=0.02)


def test_it_is_nearly_as_good_as_the_default(model, train, test):
    small = clone(model).set_params(keep_rows=False).fit(train, "minutes").evaluate(test)
    assert small.coverage > 0.93
    assert small.interval_score < 1.15 * model.evaluate(test).interval_score


def test_its_trees_train_and_predict_beside_a_card(train, test, device):
    """Rounding moves their splits in the metric, so the two models are alike and not the same."""
    options = WITH_TREES | {"keep_rows": False, "backend": "torch", "calibration": "scaled"}
    on_host, on_card = (
        RFMGPRegressor(**options, device=each, calibration_fraction=0.2).fit(train[:500], "minutes")
        for each in ("cpu", device)
    )
    assert on_card.has_trees_
    assert on_card.evaluate(test[:500]).rmse == pytest.approx(
        on_host.evaluate(test[:500]).rmse, 0.05
    )


def test_masses_and_a_transform():
    train, test = claims(2_500, seed=0, base=0.5)[0], claims(3_000, seed=1, base=0.5)[0]
    model = RFMGPRegressor(**QUICK, keep_rows=False, target_transform="log1p").fit(train, "cost")
    assert {"masses", "smearing"} <= set(records(model)) <= REVIEWED
    assert model.evaluate(test).coverage > 0.93
    assert model.predict(test).mean() == pytest.approx(test.cost.mean(), rel=0.15)


def test_far_from_the_data_it_is_unsure():
    x, y, *_ = wave(600, seed=0)
    model = RFMGPRegressor(**QUICK, keep_rows=False, calibration_fraction=0.2).fit(x, y)
    far = model.predict_table(x[:5] + 100).to_pandas()
    assert far.extrapolating.all()
    assert ((far.lower < y.mean()) & (y.mean() < far.upper)).all()


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"keep_rows": "no"}, 100, "keep_rows='no' is not valid"),
        ({"posterior": "exact"}, 100, "the others hold rows"),
        ({"calibration": "sharp-gp"}, 100, "each row's neighbours"),
        ({}, 49, "needs 50 rows or more"),
        ({"calibration_fraction": 0.05}, 100, "needs 10 calibration rows"),
    ],
)
def test_what_would_need_single_rows_is_refused(options, rows, message):
    with pytest.raises(ValueError, match=message):
        RFMGPRegressor(**QUICK | {"keep_rows": False} | options).fit(*wave(rows, seed=0)[:2])


def test_a_backtest_refits_and_cannot_observe():
    table = engines(600, seed=0)[0][["load", "speed", "wear"]]
    model = RFMGPRegressor(**QUICK, keep_rows=False, calibration_fraction=0.3)
    with pytest.raises(ValueError, match="Use 'refit' or 'frozen'"):
        backtest(model, table, "wear")
    assert backtest(model, table, "wear", windows=2, method="refit").coverage > 0.88
