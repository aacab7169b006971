import pytest

from scalerfm import RFMGPRegressor
from tables import LIGHT, QUICK, trips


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
    """Three blocks."""
    return trips(140_000, seed=2)


@pytest.fixture(scope="session")
def big_model(big):
    return RFMGPRegressor(**LIGHT).fit(big, "minutes")
