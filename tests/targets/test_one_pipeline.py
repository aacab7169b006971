"""Each kind of target gives the same model from files, on workers, on a card and from the command."""

import pickle
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from isolation import forked_client
from scalerfm import RFMGPClassifier, RFMGPRegressor, load
from scalerfm._cli import main
from synthetic import ENGINE_OUTPUTS, QUICK, assays, birds, engines, policies, reviews

# distributed leaves some of its sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

OPTIONS = QUICK | {"n_rounds": 1, "n_neighbours": 16, "calibration_fraction": 0.2}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in OPTIONS.items())


class Kind(NamedTuple):
    table: Callable
    estimator: object
    roles: dict
    flags: str


LOCAL_GP = RFMGPRegressor(**OPTIONS, posterior="vecchia")
KINDS = {
    "classes": Kind(
        lambda *size: birds(*size)[0],
        RFMGPClassifier(**OPTIONS, trees=True),
        {"y": "bird"},
        "--target bird --classify --trees",
    ),
    "outputs": Kind(
        lambda *size: engines(*size)[0].assign(
            leak=lambda rows: rows.leak.where(rows.index % 9 > 0)
        ),
        LOCAL_GP,
        {"y": ENGINE_OUTPUTS},
        "--target wear --target heat --target leak --posterior vecchia",
    ),
    "outputs without rows": Kind(
        lambda *size: engines(*size)[0],
        RFMGPRegressor(**OPTIONS, keep_rows=False),
        {"y": ENGINE_OUTPUTS[:2]},
        "--target wear --target heat --no-keep-rows",
    ),
    "classes without rows": Kind(
        lambda *size: birds(*size)[0],
        RFMGPClassifier(**OPTIONS, trees=True, keep_rows=False),
        {"y": "bird"},
        "--target bird --classify --trees --no-keep-rows",
    ),
    "embedding": Kind(reviews, LOCAL_GP, {"y": "stars"}, "--target stars --posterior vecchia"),
    "rare counts": Kind(
        lambda *size: policies(*size)[0],
        RFMGPRegressor(**OPTIONS, likelihood="poisson"),
        {"y": "claims", "exposure": "years"},
        "--target claims --exposure years --likelihood poisson",
    ),
    "frequent costs": Kind(
        lambda *size: policies(*size, rate=30, power=1.5)[0],
        clone(LOCAL_GP).set_params(likelihood="tweedie"),
        {"y": "claims", "exposure": "years"},
        "--target claims --exposure years --likelihood tweedie --posterior vecchia",
    ),
    "known noise": Kind(
        lambda *size: assays(*size)[0],
        LOCAL_GP,
        {"y": "y", "noise_variance": "variance"},
        "--target y --noise-variance variance --posterior vecchia",
    ),
}


class Case(NamedTuple):
    kind: Kind
    train: pd.DataFrame
    test: pd.DataFrame
    model: object

    def fit(self, source, **options):
        return clone(self.model).set_params(**options).fit(source, **self.kind.roles)

    def check(self, predictions, tolerance=1e-9, model=None):
        """The tolerance is on the RMS difference, in each column's sd."""
        expected = (model or self.model).predict_table(self.test).to_pandas()
        assert list(predictions) == list(expected)
        expected = expected.select_dtypes(float)
        differences = (predictions[list(expected)] - expected) / expected.std().replace(0, 1)
        assert np.sqrt(np.mean(differences.to_numpy() ** 2)) < tolerance

    def check_model(self, actual, tolerance=1e-9, model=None):
        self.check(actual.predict_table(self.test).to_pandas(), tolerance, model)


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    kind = KINDS[request.param]
    train = kind.table(1_200, 1)
    return Case(kind, train, kind.table(300, 2), clone(kind.estimator).fit(train, **kind.roles))


@pytest.fixture(scope="module")
def client():
    with forked_client(2) as client:
        yield client


@pytest.fixture
def files(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case.train.to_parquet("train.parquet", row_group_size=333)
    case.test.to_parquet("test.parquet")


def test_the_command(case, files):
    assert main(f"fit train.parquet --out model {case.kind.flags} {FLAGS}".split()) == 0
    assert main(["predict", "model", "test.parquet", "--out", "out.parquet"]) == 0
    case.check(pd.read_parquet("out.parquet"))
    assert main(["evaluate", "model", "test.parquet", "--json"]) == 0


def test_workers(case, files, client, tmp_path):
    model = case.fit(tmp_path / "train.parquet", client=client)
    model.predict_parquet(tmp_path / "test.parquet", tmp_path / "out.parquet")
    case.check(pd.read_parquet("out.parquet"), 1e-3)


def test_an_index_on_disk_and_a_checkpoint(case, files, monkeypatch, tmp_path):
    monkeypatch.setattr("scalerfm_solvers._neighbours.building.SMALL_BYTES", 0)
    case.check_model(case.fit("train.parquet", checkpoint_dir="stages"), 1e-3)
    shutil.rmtree(tmp_path / "stages" / "calibration")
    case.check_model(case.fit("train.parquet", checkpoint_dir="stages"), 1e-3)


def test_a_card(case, device):
    on_host, on_card = (
        case.fit(case.train[:500], backend="torch", device=d) for d in ("cpu", device)
    )
    case.check_model(on_card, 0.05, on_host)


def test_saving_pickling_and_updating(case, tmp_path):
    case.model.save(tmp_path)
    loaded, unpickled = load(tmp_path), pickle.loads(pickle.dumps(case.model))
    assert type(loaded) is type(case.model)
    case.check_model(loaded)
    for model in loaded, unpickled:
        if model.keep_rows:
            model.update(case.kind.table(100, 3))
        model.calibrate(case.kind.table(300, 4))
    case.check_model(loaded, model=unpickled)
    assert loaded.n_calibration_rows_ > case.model.n_calibration_rows_
    if loaded.keep_rows:
        with pytest.raises(AssertionError):
            case.check_model(loaded)


def test_a_text_target_on_the_command_line_is_told_the_flag(tmp_path, capsys):
    birds(100, seed=0)[0].to_csv(tmp_path / "birds.csv", index=False)
    assert (
        main(["fit", str(tmp_path / "birds.csv"), "--target", "bird", "--out", str(tmp_path / "m")])
        != 0
    )
    assert "--classify" in capsys.readouterr().err
