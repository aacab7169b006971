"""A table's blocks are joined for a card, which pays for each launch and hardly for its size."""

import numpy as np
import pyarrow as pa
import pytest

import card
from scalerfm import RFMGPRegressor
from scalerfm._heads.held_out import joined_batches
from scalerfm._tables import Batch
from scalerfm_solvers._shards import BLOCK_ROWS
from synthetic import PLAIN, rmse

OPTIONS = PLAIN | {
    "features": ["km", "rain"],
    "kernel": "laplace",
    "n_rounds": 0,
    "n_centres": 20,
    "n_neighbours": 8,
    "tolerance": 1e-4,
    "max_round_rows": 500,
    "max_global_rows": 500,
    "max_refine_rows": 500,
    "max_tuning_rows": 100,
    "max_calibration_rows": 100,
}


def test_two_blocks_cost_the_waits_of_one_and_give_the_hosts_model(big, test, monkeypatch):
    monkeypatch.setattr("scalerfm._heads.regression.spread.QUERY_ROWS", 100)
    model = RFMGPRegressor(**OPTIONS, backend="torch", device=card.NAME)
    waits = []
    for table in big[:3_000], big:
        with card.emulated() as ledger:
            model.fit(table, "minutes")
            stages = "Refining", "Learning the spread", "Calibrating"
            waits.append([ledger.stages[stage]["waits"] for stage in stages])
            actual = model.predict_interval(test[:50], 0.8)
    assert waits[0] == waits[1]
    expected = RFMGPRegressor(**OPTIONS).fit(big, "minutes").predict_interval(test[:50], 0.8)
    assert rmse(actual, expected) < 0.01 * big.minutes.std()


def batch(rows, kind):
    position = np.array(rows)
    column = pa.array(position).cast(kind)
    y = position / 2
    return Batch(pa.table({"x": column}), position, y, y + 1, position, y + 2, by=column)


@pytest.mark.parametrize(
    ("sizes", "kinds", "joined_sizes"),
    [
        ([3, 0, 4], ["int64"] * 3, [7]),
        ([3, 2, 4], ["int64", "int64", "float64"], [5, 4]),
        ([BLOCK_ROWS - 1, 1, 1], ["int64"] * 3, [BLOCK_ROWS, 1]),
    ],
)
def test_batches_of_one_type_are_joined_in_order_up_to_a_block(sizes, kinds, joined_sizes):
    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    joined = list(joined_batches(map(batch, rows, kinds)))
    assert list(map(len, joined)) == joined_sizes
    assert np.array_equal(np.concatenate([each.position for each in joined]), np.arange(sum(sizes)))
    for each in joined:
        assert each.columns["x"].to_pylist() == each.by.to_pylist() == list(2 * each.y)
        assert each.noise is None
