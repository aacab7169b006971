"""The choices and the plans that follow from a card's stated properties."""

from types import SimpleNamespace

import pytest

from scalerfm import RFMGPRegressor
from scalerfm._metric import ridge_solver
from scalerfm._posteriors import exact_solver
from scalerfm_solvers._kernels import HOST_RATES, TorchProducts, TritonProducts
from scalerfm_solvers._kernels.rates import card_rates
from scalerfm_solvers._linear import lazy_rank

H100 = SimpleNamespace(multi_processor_count=132, major=9, minor=0, total_memory=80e9)
CONSUMER = SimpleNamespace(multi_processor_count=46, major=8, minor=6, total_memory=8e9)


def test_the_thresholds_follow_the_cards_rate_and_stay_within_its_memory():
    options, _ = RFMGPRegressor()._configuration()
    ladder = [
        HOST_RATES,
        card_rates(TritonProducts, [CONSUMER]),
        card_rates(TritonProducts, [H100]),
    ]
    assert [ridge_solver(options.metric.solver, 2_001, each) for each in ladder] == [
        "nystrom",
        "direct",
        "direct",
    ]
    assert [ridge_solver(options.metric.solver, 10_000, each) for each in ladder] == [
        "nystrom",
        "nystrom",
        "direct",
    ]
    assert [exact_solver(options.posterior, 12_000, each) for each in ladder] == [
        "cg",
        "direct",
        "direct",
    ]
    assert [exact_solver(options.posterior, 14_000, each) for each in ladder] == [
        "cg",
        "cg",
        "direct",
    ]  # for want of memory
    assert exact_solver(options.posterior, 20_001, ladder[-1]) == "cg"
    assert [round(each.lazy_rows(20_000), -3) for each in ladder] == [20_000, 20_000, 24_000]
    assert [lazy_rank(10**6, each) for each in ladder] == [4_000, 4_000, 16_000]


def test_the_plan_follows_the_cards_rate_and_counts_its_matrices_against_the_card(big, monkeypatch):
    def plan(rates, **parameters):
        monkeypatch.setattr("scalerfm._runtime.context.device_rates", lambda products: rates)
        return RFMGPRegressor(features=["km"], posterior="exact", **parameters).plan(big, "minutes")

    backends = [(TorchProducts, [H100]), (TritonProducts, [H100]), (TritonProducts, [H100] * 4)]
    seconds = [
        plan(rates).seconds for rates in (HOST_RATES, *(card_rates(*each) for each in backends))
    ]
    assert seconds == sorted(set(seconds), reverse=True)
    assert seconds[0] > 20 * seconds[2]
    with pytest.raises(
        MemoryError, match=r"135.00 GB, but 80.00 GB is available on the card. Use solver='cg'"
    ):
        plan(card_rates(TritonProducts, [H100]), solver="direct")
