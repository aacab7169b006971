"""Draws as functions: the same in any batch and by any route, for any number of rows and outputs."""

import copy

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, load
from synthetic import ENGINE_OUTPUTS, PLAIN, QUICK, engines, wave

POSTERIORS = [{"posterior": name} for name in ("exact", "nystrom", "vecchia")]
POSTERIORS += [{"posterior": "exact", "variance": "bound"}]


@pytest.mark.parametrize("parameters", POSTERIORS)
def test_a_row_and_a_seed_give_one_value_in_any_batch(parameters, tmp_path):
    model = RFMGPRegressor(**PLAIN | parameters).fit(*wave(400, seed=0)[:2])
    x = wave(5_000, seed=1)[0]
    mean, std = model.predict(x, return_std=True, include_noise=False)
    draws = model.sample_y(x, 50, 7, include_noise=False)
    assert ((draws - mean[:, None]) / std[:, None]).std() == pytest.approx(1, abs=0.15)

    model.save(tmp_path)
    some = np.array([4_999, 3, 3, 2_000])
    for other, rows in (model, some[:1]), (load(tmp_path).set_params(n_jobs=2), some):
        fewer = other.sample_y(x[rows], 2, 7, include_noise=False)
        np.testing.assert_allclose(fewer, draws[rows, :2], atol=1e-6, rtol=0)
    assert (model.sample_y(x[some], 2, 8, include_noise=False) != fewer).all()


def test_files_and_partitions_give_the_same_functions_and_their_own_noise(model, test, tmp_path):
    rows = test[:300]
    functions = model.sample_y(rows, 20, include_noise=False)
    rows.to_parquet(tmp_path / "rows.parquet")
    model.sample_parquet(tmp_path / "rows.parquet", tmp_path / "out", 20, include_noise=False)
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out"), functions, atol=1e-5)

    frame = dd.from_pandas(rows, npartitions=2)
    lazy = model.sample_y(frame, 20, include_noise=False)
    np.testing.assert_allclose(lazy.compute(), functions, atol=1e-5)
    mean, std = model.predict(rows, return_std=True)
    first, second = np.split(
        (model.sample_y(frame, 20).compute() - mean[:, None]) / std[:, None], 2
    )
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.1


def test_a_kept_column_with_a_unit_is_still_read_as_a_number(tmp_path):
    x, y, *_ = wave(200, seed=0)
    table = pd.DataFrame({"mass": [f"{each:.2f} kg" for each in x[:, 0] + 5], "b": x[:, 1]})
    model = RFMGPRegressor(**PLAIN).fit(table, y)
    model.sample_parquet(table[:9], tmp_path / "out.parquet", keep="mass")
    written = pd.read_parquet(tmp_path / "out.parquet")
    assert written["mass"].tolist() == table["mass"][:9].tolist()
    np.testing.assert_array_equal(written[["draw 0"]], model.sample_y(table[:9]))


@pytest.mark.parametrize("posterior", ["exact", "vecchia"])
def test_the_draws_of_several_outputs_correlate_as_their_errors_do(posterior):
    table, truth = engines(900, seed=0)
    table["heat"] = (
        truth[:, 1] + 0.6 * (table.heat - truth[:, 1]) + 160 * (table.wear - truth[:, 0])
    )
    model = RFMGPRegressor(**QUICK, posterior=posterior, calibration_fraction=0.4, refine=False)
    new = table[:20].assign(junk=0.0)
    draws = model.fit(table, ENGINE_OUTPUTS).sample_y(new, 500)
    correlation = np.mean([np.corrcoef(each) for each in draws], 0)
    assert correlation[0, 1] == pytest.approx(0.8, abs=0.2)
    assert abs(correlation[0, 2]) < 0.2


@pytest.mark.parametrize("transform", [None, "log1p"])
def test_a_function_within_two_bounds_keeps_its_mean(transform):
    x, y, *_ = wave(60, seed=0, noise=lambda x: 0.5 + 0 * x[:, 0])
    model = RFMGPRegressor(**PLAIN, target_bounds=(0, 1), target_transform=transform)
    model.fit(x, y.clip(0, 1))
    draws = model.sample_y(x[:30], 4_000, include_noise=False)
    assert (draws.min(), draws.max()) == (0, 1)
    np.testing.assert_allclose(draws.mean(1), model.predict(x[:30]), atol=0.015)


def test_draws_that_would_break_the_memory_limit_are_refused_at_once(model, test, monkeypatch):
    limited = copy.copy(model).set_params(memory_limit="1GB")
    monkeypatch.delattr("scalerfm._models.Model.predict")
    with pytest.raises(MemoryError, match=r"50,000 draws of 4,000 rows .* memory_limit='1GB'"):
        limited.sample_y(test, 50_000)
