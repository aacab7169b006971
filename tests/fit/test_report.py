"""`report_`, the report on a fit's held-out rows."""

import numpy as np
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor
from scalerfm._fit import pipeline
from synthetic import ENGINE_OUTPUTS, PLAIN, QUICK, birds, engines, trips, wave


@pytest.mark.parametrize(
    ("kind", "table", "y"),
    [
        (RFMGPRegressor, trips(1_000, seed=0), "minutes"),
        (RFMGPClassifier, birds(1_000, seed=0)[0], "bird"),
    ],
    ids=["a number", "classes"],
)
def test_it_is_what_evaluate_says_of_the_calibration_rows(kind, table, y, monkeypatch):
    positions = []
    calibrations_of = pipeline.calibrations_of

    def watched(trials, workspace):
        positions.extend(batch.position for batch in trials[0].held_out.batches)
        return calibrations_of(trials, workspace)

    monkeypatch.setattr(pipeline, "calibrations_of", watched)
    model = kind(**QUICK, calibration_fraction=0.2).fit(table, y)
    with pytest.warns(UserWarning, match="ones that the model was fitted to"):
        expected = model.evaluate(table.iloc[np.concatenate(positions)])
    for name, value in vars(expected).items():
        if isinstance(value, int | float):
            assert model.report_[name] == pytest.approx(value), name
    assert not expected.not_independent
    assert "*" not in repr(expected)


def test_it_marks_the_figures_that_the_calibration_touches(model):
    lines = {line[:18].strip(): line for line in repr(model.report_).splitlines()}
    assert lines["coverage"].endswith("*")
    assert not lines["rmse"].endswith("*")
    assert "Not independent of the calibration" in model.report_._repr_html_()


def test_a_short_table_reports_every_row_without_flattery():
    x, y, *_ = wave(300, seed=0)
    model = RFMGPRegressor(**QUICK).fit(x, y)
    assert model.report_.rows == 300
    fresh = model.evaluate(*wave(2_000, seed=1)[:2])
    assert model.report_.rmse == pytest.approx(fresh.rmse, rel=0.15)


def test_many_calibration_rows_are_sampled():
    model = RFMGPRegressor(**PLAIN | {"calibration_fraction": 0.9}).fit(*wave(8_000, seed=0)[:2])
    assert model.n_calibration_rows_ == 7_200
    assert model.report_.rows == pytest.approx(5_000, rel=0.03)


def test_each_output_has_its_own():
    model = RFMGPRegressor(**QUICK, calibration_fraction=0.2)
    model.fit(engines(400, seed=0)[0], ENGINE_OUTPUTS)
    assert model.output("heat").report_ == model.report_["heat"]
    assert "coverage" in model.report_["heat"].not_independent


def test_a_fit_that_holds_no_rows_out_has_none():
    model = RFMGPRegressor(**PLAIN | {"calibration_fraction": 0})
    assert model.fit(*wave(100, seed=0)[:2]).report_ is None
