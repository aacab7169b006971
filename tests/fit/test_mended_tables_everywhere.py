"""Masses, placeholders and tallies go through the one pipeline: from files, on a card and on Dask."""

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, load
from scalerfm_dask import local_client
from synthetic import QUICK, claims

pytestmark = pytest.mark.filterwarnings("ignore:.*taken for a placeholder")

TEST = claims(200, 1)[0]


def untidy_claims(n):
    table = claims(n, 0, base=0.0)[0].assign(count=1)
    table.loc[::15, "cost"] = -999_999
    return table


def contingencies():
    cells = pd.DataFrame({"age": np.arange(8.0) - 4, "value": np.tile([0.0, 1.0], 4)})
    counts = 40 * np.arange(1, 9)
    return pd.concat([cells.assign(cost=1, count=counts), cells.assign(cost=0, count=400 - counts)])


def intervals(data, **options):
    model = RFMGPRegressor(**QUICK, **options).fit(data, "cost", sample_weight="count")
    return model, model.predict_interval(TEST, 0.8)


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_workers_that_read_a_file_give_the_local_model(tmp_path):
    with local_client(1, threads=1) as client:
        for number, table in enumerate([untidy_claims(300), untidy_claims(3_000), contingencies()]):
            table.to_parquet(path := tmp_path / f"{number}.parquet", index=False)
            model, on_workers = intervals(path, client=client)
            np.testing.assert_allclose(on_workers, intervals(table)[1], rtol=1e-6, atol=1e-6)
            model.save(saved := tmp_path / f"model {number}")
            np.testing.assert_allclose(load(saved).predict_interval(TEST, 0.8), on_workers)


@pytest.mark.parametrize("n", [300, 3_000])
def test_a_card_gives_about_the_hosts_model(n, device):
    table = untidy_claims(n)
    on_host = intervals(table, device="cpu")[0]
    on_card = intervals(table, device=device, backend="torch")[0]
    zeros = np.zeros(len(TEST))
    gap = on_card.predict_cdf(TEST, zeros) - on_host.predict_cdf(TEST, zeros)
    assert np.abs(gap).mean() < 0.02
    # The end of a 95% interval would rest on seven calibration rows, in a heavy tail.
    card_width, host_width = (
        each.evaluate(TEST, coverage=0.8).width for each in (on_card, on_host)
    )
    assert card_width == pytest.approx(host_width, rel=0.1)
