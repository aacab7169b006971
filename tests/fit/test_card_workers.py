"""Workers whose cards fail go on with their cores, and the driver hears of it once."""

import copy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import card
from isolation import forked_client
from scalerfm import RFMGPRegressor
from scalerfm_solvers._shards import BLOCK_ROWS
from synthetic import PLAIN, trips

# distributed leaves some of its sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::scalerfm.ExtrapolationWarning",
)

OPTIONS = PLAIN | {
    "n_centres": 30,
    "n_rounds": 1,
    "n_neighbours": 8,
    "features": ["km", "rain"],
    "backend": "torch",
}


@pytest.fixture(scope="module")
def client():
    with forked_client(2) as client:
        yield client


@pytest.fixture
def broken_cards(client):
    """Each worker's card starts well, and fails at its next operation."""

    def begin(dask_worker):
        import card
        from scalerfm_solvers._machine import AUTO, find_devices

        dask_worker.emulation = card.emulated(as_auto=True)
        ledger = dask_worker.executor.submit(dask_worker.emulation.__enter__).result()
        dask_worker.executor.submit(find_devices, AUTO).result()
        ledger.broken = True

    def end(dask_worker):
        dask_worker.executor.submit(dask_worker.emulation.__exit__, None, None, None).result()

    client.run(begin)
    yield
    client.run(end)


@pytest.fixture(scope="module")
def on_cores(train):
    return RFMGPRegressor(**OPTIONS, device="cpu").fit(train, "minutes")


def test_a_fit_starts_again_on_the_workers_cores(client, broken_cards, on_cores, train, test):
    with pytest.warns(UserWarning, match=card.FAILURE) as caught:
        model = RFMGPRegressor(**OPTIONS, client=client).fit(train, "minutes")
    assert sum(card.FAILURE in str(each.message) for each in caught) == 1
    np.testing.assert_allclose(model.predict(test[:50]), on_cores.predict(test[:50]), rtol=1e-4)


def test_each_block_is_predicted_on_its_workers_cores(client, broken_cards, on_cores, tmp_path):
    rows = trips(BLOCK_ROWS + 100, seed=3)
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet", row_group_size=BLOCK_ROWS)
    model = copy.copy(on_cores).set_params(client=client, device="auto")
    with pytest.warns(UserWarning, match=card.FAILURE) as caught:
        actual = model.predict(tmp_path / "rows.parquet")
    assert sum(card.FAILURE in str(each.message) for each in caught) == 1
    np.testing.assert_allclose(actual[-200:], on_cores.predict(rows[-200:]), rtol=1e-6)
