import numpy as np
import pyarrow as pa
import pytest

from scalerfm import RFMGPRegressor
from scalerfm._setup import Plan


def parts(n, groups=None, **parameters):
    """For the final split and then for each fold: which rows calibrate, and which tune."""
    table = pa.table({"t": np.random.default_rng(0).permutation(n), "y": np.zeros(n)})
    estimator = RFMGPRegressor(random_state=0, **parameters)
    with estimator._training(table, y="y", groups=groups) as (opened, options, *_):
        plan = Plan.of(opened, options)
    masks = [
        [np.concatenate(list(opened.batches.map(part))) for part in (s.calibrates, s.tunes)]
        for s in (plan.split, *plan.folds)
    ]
    return table["t"].to_numpy(), masks


@pytest.mark.parametrize(("n", "sizes"), [(5_000, [500, 500]), (600_000, [50_000, 20_000])])
def test_a_tenth_is_held_out_for_each_part_up_to_its_cap(n, sizes):
    _, ((calibrates, tunes),) = parts(n)
    assert [calibrates.sum(), tunes.sum()] == sizes
    assert not (calibrates & tunes).any()


@pytest.mark.parametrize("n_groups", [3, 1_000])
def test_a_group_is_never_divided_however_large(n_groups):
    groups = np.arange(600_000) % n_groups
    _, ((calibrates, tunes),) = parts(600_000, groups)
    sides = [set(groups[mask]) for mask in (calibrates, tunes, ~calibrates & ~tunes)]
    assert all(sides)
    assert sum(map(len, sides)) == n_groups


def test_order_by_holds_out_the_latest_rows():
    time, ((calibrates, tunes),) = parts(1_000, order_by="t")
    np.testing.assert_array_equal(calibrates, time >= 900)
    np.testing.assert_array_equal(tunes, (time >= 800) & (time < 900))


def test_in_a_small_table_every_row_calibrates_once():
    _, ((held, _), *folds) = parts(503)
    assert not held.any()
    assert (sum(calibrates for calibrates, _ in folds) == 1).all()
    assert [tunes.sum() for _, tunes in folds] == [51] * 4
