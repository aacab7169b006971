import os

import pytest
import torch

import card
from scalerfm import RFMGPRegressor
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._kernels.triton.products import require_triton
from synthetic import LIGHT, QUICK, trips

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when it is imported

# KeOps compiles afresh in each process, so the tests that use it share one.
WITH_KEOPS = {"test_contract", "test_products"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        with_keops = item.path.stem in WITH_KEOPS or "keops" in item.originalname
        item.add_marker(pytest.mark.xdist_group("keops" if with_keops else item.path.stem))


@pytest.fixture(params=[card.NAME, pytest.param("cuda", marks=card.NEEDS_CUDA)])
def device(request):
    """An emulated card everywhere, and a real one where there is one."""
    with card.emulated_for([request.param]):
        yield request.param


@pytest.fixture
def triton(device):
    """Only a machine with a card may lack Triton, or its compiler. Elsewhere, the interpreter must work."""
    try:
        require_triton(torch.device(device))
    except TritonError as error:
        if not torch.cuda.is_available():
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def train():
    return trips(3_000, seed=0)


@pytest.fixture(scope="session")
def test():
    return trips(4_000, seed=1)


@pytest.fixture(scope="session")
def model(train):
    """Shared: copy it before changing it."""
    return RFMGPRegressor(**QUICK).fit(train, "minutes")


@pytest.fixture(scope="session")
def big():
    """More than one block."""
    return trips(75_000, seed=2)


@pytest.fixture(scope="session")
def big_model(big):
    return RFMGPRegressor(**LIGHT).fit(big, "minutes")
