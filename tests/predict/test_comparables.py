"""The rows behind a prediction are the table's own, and their weights give the GP's mean."""

import copy

import numpy as np
import pandas as pd
import pytest

from isolation import forked_client
from scalerfm import RFMGPRegressor, load
from synthetic import LIGHT, PLAIN, PURE, trips, wave


def assert_targets(near, targets, tolerance=1e-9):
    np.testing.assert_allclose(near["target"], np.asarray(targets)[near["row"]], tolerance)


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": "cg", "tolerance": 1e-6}, {"posterior": "vecchia", "trees": False}],
)
def test_the_weights_and_the_distances_are_those_of_the_dense_gp(options):
    x, y, *_ = wave(60, seed=0)
    queries = wave(20, seed=1)[0]
    options = PLAIN | {"posterior": "exact", "calibration": None, "kernel": "laplace"} | options
    model = RFMGPRegressor(**options | {"calibration_fraction": 0, "n_neighbours": 64}).fit(x, y)
    near = model.neighbours(queries, k=60).to_pandas()
    assert near["query"].tolist() == np.arange(20).repeat(60).tolist()
    assert_targets(near, y)

    embedding, _, ridge = model._head.posterior.support
    z, at = (model.encode(each) @ embedding.factor.double().numpy() for each in (x, queries))
    apart = np.linalg.norm(at[:, None] - z, axis=2)
    kernel = np.exp(-np.linalg.norm(z[:, None] - z, axis=2)) + ridge * np.eye(60)
    weights = np.linalg.solve(kernel, np.exp(-apart).T).T
    np.testing.assert_allclose(near.distance, np.sort(apart).ravel(), atol=1e-5)
    np.testing.assert_allclose(near.weight, weights[near["query"], near.row], atol=1e-3)
    nearest = model.neighbours(queries, k=3).to_pandas()
    pd.testing.assert_frame_equal(nearest, near.groupby("query").head(3).reset_index(drop=True))


def test_positions_skip_nothing_and_go_on_after_an_update(train, tmp_path):
    table = train.assign(minutes=train.minutes.where(train.index % 7 > 0))
    with pytest.warns(UserWarning, match="Dropped"):
        model = RFMGPRegressor(target_transform="log", **PLAIN).fit(table, "minutes")
    later = trips(50, seed=5)
    model.update(later).save(tmp_path / "model")
    near = load(tmp_path / "model").neighbours(later, k=5).to_pandas()
    assert_targets(near, pd.concat([table, later]).minutes)
    assert near.row[::5].tolist() == list(range(len(table), len(table) + 50))


@pytest.mark.parametrize("posterior", ["exact", "vecchia"])
def test_targets_have_their_trend(posterior):
    table = trips(900, seed=0).sort_values("start", ignore_index=True)
    table["minutes"] += (table.start - table.start[0]).dt.days
    model = RFMGPRegressor(order_by="start", posterior=posterior, **PLAIN)
    model.fit(table[:800], "minutes").update(table[800:])
    assert model._model.schema.encoder.trend is not None
    near = model.neighbours(table[::20])
    assert (near["row"].to_numpy() >= 800).any()
    assert_targets(near, table.minutes, 1e-5)


def test_files_and_workers_give_the_same_answers(big, test, tmp_path):
    (folder := tmp_path / "trips").mkdir()
    for place, part in enumerate([big[:70_000], big[70_000:]]):
        part.to_parquet(folder / f"{place}.parquet")
    test[:20].to_parquet(tmp_path / "queries.parquet")
    with forked_client(1) as client:
        model = RFMGPRegressor(client=client, **LIGHT | PLAIN | PURE).fit(folder, "minutes")
        near = model.neighbours(tmp_path / "queries.parquet")
        explanation = model.explain(tmp_path / "queries.parquet", n_background=2)
        slopes = model.predict_gradient(tmp_path / "queries.parquet")
        totals = model.predict_total(tmp_path / "queries.parquet", "vehicle", "km")
        observed = copy.copy(model).observe(tmp_path / "queries.parquet")
    assert (near["row"].to_numpy() >= 70_000).any()
    assert_targets(near, big.minutes)
    np.testing.assert_allclose(explanation.values, model.explain(test[:20], n_background=2).values)
    pd.testing.assert_frame_equal(slopes.to_pandas(), model.predict_gradient(test[:20]).to_pandas())
    here = model.predict_total(test[:20], "vehicle", "km")
    pd.testing.assert_frame_equal(totals.to_pandas(), here.to_pandas())
    assert observed.running_coverage_ == model.observe(test[:20]).running_coverage_


def test_a_card_finds_the_same_rows(model, test, device):
    on_card = copy.copy(model).set_params(device=device)
    expected, found = (each.neighbours(test[:30], 3).to_pandas() for each in (model, on_card))
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


def test_what_cannot_be_shown_is_refused(model, train):
    assert model.neighbours(train[:0]).num_rows == 0
    with pytest.raises(ValueError, match="k=0 is not valid"):
        model.neighbours(train[:1], k=0)
    with pytest.raises(ValueError, match="larger n_neighbours"):
        model.neighbours(train[:1], k=1_000)
    compact = RFMGPRegressor(posterior="nystrom", **PLAIN).fit(train[:200], "minutes")
    with pytest.raises(ValueError, match="holds no training rows"):
        compact.neighbours(train[:1])
