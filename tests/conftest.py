import pytest

from scalerfm import RFMGPRegressor
from tables import LIGHT, QUICK, trips

# KeOps compiles afresh in each process, so these files share one.
WITH_KEOPS = {"test_contract", "test_dask", "test_products"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group("keops" if item.path.stem in WITH_KEOPS else item.path.stem))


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
