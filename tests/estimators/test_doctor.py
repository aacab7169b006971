"""`scalerfm doctor`, `scalerfm compile`, and the word that a first fit is compiling."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numba
import pytest
import torch

import scalerfm
from scalerfm._cli import main
from scalerfm._cli.doctor import examine
from scalerfm._estimators import base
from scalerfm._fit import compiling, fit_model
from scalerfm._runtime import Progress
from scalerfm_dask import local_client

dask_noise = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

VERSIONS = """
import gc, runpy, warnings
from numba.core.dispatcher import Dispatcher
from scalerfm import RFMGPClassifier, RFMGPRegressor
from scalerfm._cli import main
from synthetic import WITH_TREES, trips

def versions():
    loops = [each for each in gc.get_objects() if type(each) in Dispatcher.__subclasses__()]
    cached = [loop for loop in loops if loop.stats.cache_path]
    return {(loop.__name__, types) for loop in cached for types in loop.signatures}

warnings.simplefilter("ignore")
"""
# Prints the loops that fits load or compile, beyond those that the command did.
AFTER_COMPILING = f"""{VERSIONS}
main(["compile"])
before = versions()
RFMGPRegressor(**WITH_TREES).fit(trips(2_500, 0), "minutes").predict_table(trips(9, 1))
RFMGPRegressor(**WITH_TREES).fit(trips(100, 0), "minutes").predict_table(trips(9, 1))
RFMGPClassifier(**WITH_TREES).fit(trips(2_500, 0), "vehicle").predict_table(trips(9, 1))
print(len(before), "versions, and then", versions() - before)
"""
LATE_LOOPS = f"""{VERSIONS}
runpy.run_module("scalerfm._late_loops", run_name="__main__")
before = versions()
RFMGPRegressor(**WITH_TREES).fit(trips(2_500, 0), "minutes")
names = sorted(name for name, _ in before)
print(names, "and the fit added", [name for name, _ in versions() - before if name in names])
"""


def findings(text):
    return dict(re.findall(r"^(\S.*?) {2,}(.+)$", text, re.MULTILINE))


@dask_noise
def test_the_doctor_finds_keops_here_and_why_a_worker_lacks_it(capsys, monkeypatch, tmp_path):
    (tmp_path / "pykeops.py").write_text("raise ImportError('a broken install')")
    with monkeypatch.context() as on_the_worker:
        on_the_worker.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with local_client(1, threads=1) as client:
            on_the_worker.undo()
            (address,) = client.nthreads()
            assert main(["doctor", "--scheduler", client.scheduler.address]) == 0
            here, there = map(findings, capsys.readouterr().out.split(f"Worker {address}"))

            client.run(exec, "import scalerfm; scalerfm.__version__ = '0.0.9'")
            assert main(["compile", "--scheduler", client.scheduler.address]) == 1

    assert here["scalerfm"] == there["scalerfm"] == scalerfm.__version__
    assert here["torch"] == torch.__version__
    assert list(Path(here["Compiled code's cache"]).rglob("*.nbi"))
    assert here["backend='keops'"] == "ready"
    assert re.match(r"unavailable.*a broken install.*use backend='torch'", there["backend='keops'"])
    assert there["Cores"].endswith("a fit takes 1")
    out, err = capsys.readouterr()
    assert "has scalerfm 0.0.9" in out
    assert f"These workers failed, as is shown above: {address}" in err


def test_a_lightgbm_without_openmp_gets_its_remedy_before_any_stage(train, monkeypatch, tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise OSError('libgomp.so.1: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    monkeypatch.setattr("scalerfm_solvers._kernels.Products.check", lambda _: None)  # to save time
    remedy = r"brew install libomp.*libgomp1.*trees=False.*libgomp\.so\.1"
    assert re.search(remedy, findings(examine(None))["trees=True"])

    scalerfm.RFMGPRegressor(n_rounds=0, trees=False).fit(train[:30], "minutes")
    monkeypatch.setattr("scalerfm._setup.Setup.of", None)
    for estimator, y in (
        (scalerfm.RFMGPRegressor(), "minutes"),
        (scalerfm.RFMGPClassifier(), "vehicle"),
    ):
        with pytest.raises(ImportError, match=remedy):
            estimator.fit(train, y)


def test_after_compile_ordinary_fits_need_no_other_loop():
    command = [sys.executable, "-c", AFTER_COMPILING]
    out = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    assert re.search(r"\n[23]\d versions, and then set\(\)", out), out


def test_a_bar_says_when_it_waits_for_the_compiler(capsys):
    double = numba.njit(lambda x: 2 * x)
    shown = []
    for _ in range(2):
        with Progress(verbose=1).stage("Doubling", 1):
            double(1)
        shown.append(capsys.readouterr().err)
    assert "compiling" in shown[0]
    assert "compiling" not in shown[0].split("\r")[-1]
    assert "compiling" not in shown[1]


def test_the_second_process_of_a_first_fit_compiles_only_versions_that_a_fit_uses():
    command = [sys.executable, "-c", LATE_LOOPS]
    out = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    assert re.search(r"'_pull'.*'_solve'.*'_sweep'.*'backward'.*and the fit added \[\]", out), out


@pytest.mark.parametrize(
    ("options", "helped"),
    [({}, True), ({"n_jobs": 1}, False), ({"memory_limit": "2GB"}, False)],
)
def test_a_fit_that_compiles_starts_one_helper_if_there_is_room_and_ends_it(
    options, helped, train, monkeypatch
):
    helpers = []

    def endless_helper():
        helpers.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]))
        return helpers[-1]

    def compiling_twice(*arguments):
        for _ in range(2):
            numba.njit(lambda x: 2 * x)(1)
        return fit_model(*arguments)

    monkeypatch.setattr(compiling, "_helper", endless_helper)
    monkeypatch.setattr(compiling, "_first_in_this_process", threading.Lock())
    monkeypatch.setattr(base, "fit_model", compiling_twice)
    model = scalerfm.RFMRegressor(**{"n_jobs": 2, "n_rounds": 0, "device": "cpu"} | options)
    model.fit(train[:100], "minutes")
    assert [helper.returncode is not None for helper in helpers] == [True] * helped
