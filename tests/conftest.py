import gc
import itertools
import os
from pathlib import Path

import pytest
import torch

import card
from scalerfm import RFMGPRegressor
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._kernels.triton.products import require_triton
from synthetic import LIGHT, WITH_TREES, trips

TESTS = Path(__file__).parent

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when it is imported
    # The formulas get a cache of their own, so that no real fit finds these builds.
    os.environ["CXX"] = str(TESTS / "quick_compiler.sh")
    os.environ["KEOPS_CACHE_FOLDER"] = str(TESTS.parent / ".keops_cache")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # the tests' S3 clients talk to loopback alone

# Each of Dask's workers, nannies and schedulers would otherwise wake 50 or 100 times a second.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "500ms"

# A group of tests runs in one process. Each file is a group, apart from these, which share a long fit.
WITH_BIG_MODEL = {"test_dask", "test_out_of_core", "test_parquet"}
# The groups start in this order, and the rest follow. While one process compiles for KeOps, the other
# fills Numba's cache for both. Then come the longest, so that the two end together.
FIRST_GROUPS = [
    "keops",
    "test_sklearn",
    "big_model",
    "test_docs",
    "test_devices",
    "test_calibration",
    "test_posteriors",
    "test_contract",
]


def group_of(item):
    if "keops" in item.name:  # which compiles afresh in each process
        return "keops"
    return "big_model" if item.path.stem in WITH_BIG_MODEL else item.path.stem


def place_of(item):
    group = group_of(item)
    rank = FIRST_GROUPS.index(group) if group in FIRST_GROUPS else len(FIRST_GROUPS)
    # A worker that uses KeOps is given the formulas that the solvers' contract has compiled.
    return rank, item.path.stem != "test_contract"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=place_of)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the libraries that the tests import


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
    return RFMGPRegressor(**WITH_TREES).fit(train, "minutes")


@pytest.fixture(scope="session")
def big():
    """More than one block."""
    return trips(75_000, seed=2)


@pytest.fixture(scope="session")
def big_model(big):
    return RFMGPRegressor(**LIGHT).fit(big, "minutes")


@pytest.fixture
def new_path(tmp_path):
    numbers = itertools.count()
    return lambda suffix="": tmp_path / f"{next(numbers)}{suffix}"


@pytest.fixture
def csv(new_path):
    def csv(content, **options):
        text = content if isinstance(content, str) else content.to_csv(index=False, **options)
        (path := new_path(".csv")).write_text(text, encoding="utf-8")
        return path

    return csv
