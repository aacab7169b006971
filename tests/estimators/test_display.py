"""Pictures and reports show the model's own numbers, and never run a user's text."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from scalerfm import RFMGPRegressor, plot
from synthetic import PLAIN, covered


@pytest.fixture
def ax():
    return Figure().add_subplot()


def texts(labels):
    return [label.get_text() for label in labels]


def test_the_matrix_and_the_importances_are_named(model, ax):
    plot.feature_matrix(model, most=99, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), model.feature_matrix_)
    assert texts(ax.get_yticklabels()) == list(model.encoded_feature_names_)
    bars = plot.importances(model, most=2, ax=Figure().add_subplot())
    assert texts(bars.get_yticklabels())[-1] == "km"
    assert [bar.get_width() for bar in bars.patches] == sorted(model.feature_importances_)[-2:]


def test_the_calibration_curve_is_the_coverage_of_each_quantile(model, test, ax):
    levels, shares = plot.calibration(model, test, ax=ax).lines[1].get_data()
    below = test.minutes.to_numpy()[:, None] <= model.predict_quantiles(test, levels)
    np.testing.assert_allclose(shares, below.mean(0))


def test_the_intervals_mark_each_miss(model, test, ax):
    inside = covered(model.predict_interval(test[:150], 0.8), test.minutes[:150])
    plot.intervals(model, test[:150], coverage=0.8, ax=ax)
    assert sorted(ax.lines[2].get_ydata()) == sorted(test.minutes[:150][~inside])


def test_convergence_has_a_line_for_each_solve(model, ax):
    lines = plot.convergence(model, ax=ax).lines[::2]
    assert [tuple(line.get_ydata()) for line in lines] == [solve.history for solve in model.solves_]


def test_names_and_labels_are_only_text(train, ax, tmp_path):
    table = (
        train[:200]
        .rename(columns={"km": r"$\broken{$", "minutes": "$^^$"})
        .assign(who="<script>\x1b[2J")
    )
    model = RFMGPRegressor(**PLAIN).fit(table, "$^^$")
    for draw in (
        plot.feature_matrix,
        plot.importances,
        lambda model, ax: plot.intervals(model, table, ax=ax),
    ):
        draw(model, ax=ax.figure.add_subplot())
    ax.figure.savefig(tmp_path / "picture.png")  # which would fail on those names as mathematics
    with pytest.warns(UserWarning, match="fitted to"):
        report = model.evaluate(table, by="who")
    assert "&lt;script&gt;" in report._repr_html_()
    assert "<script>" not in report._repr_html_()
    assert "\x1b" not in str(report)
