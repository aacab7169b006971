"""Read-only containers, and systems that lack what POSIX has."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import scalerfm
import scalerfm_solvers
from scalerfm_solvers._kernels import TorchProducts, own_cache, products
from scalerfm_solvers._kernels.keops import loading as keops_loading
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._machine import over_chunks, own_threads
from scalerfm_solvers._machine.compiling import _helpers_checksum
from scalerfm_solvers._neighbours import RecordFile
from scalerfm_solvers._shards import Folder

FIT = """
import numpy as np
import scalerfm

x = np.random.default_rng(0).uniform(-2, 2, (300, 2))
y = np.sin(x[:, 0])
model = scalerfm.{}.fit(x[:250], y[:250])
assert model.score(x[250:], y[250:]) > 0.9
print(scalerfm.__file__)
"""

# The libraries come first, since they choose by the platform's name and not by what it has.
WITHOUT_POSIX = """
import os, signal, sys
import joblib, numba, psutil, pyarrow.dataset, scipy.stats, sklearn.base, torch, tqdm.auto
import llvmlite.binding

for name in "fork getuid killpg pread preadv pwrite sched_getaffinity statvfs sysconf".split():
    vars(os).pop(name, None)
del signal.SIGKILL, signal.SIGHUP
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
llvmlite.binding.add_symbol("pread", 1)  # so a compiled call of it would crash
"""


def run(script, **options):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_fit_needs_no_cache_that_can_be_written(tmp_path):
    """Permissions do not bind root, but nobody can make a folder where a file is."""
    install = tmp_path / "install"
    for package in scalerfm, scalerfm_solvers:
        source = Path(package.__file__).parent
        shutil.copytree(source, install / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    for module in install.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    environment = os.environ | {"HOME": str(home), "PYTHONPATH": str(install)}
    for name in "NUMBA_CACHE_DIR", "XDG_CACHE_HOME":
        environment.pop(name, None)

    before = set(tmp_path.rglob("*"))
    # The torch back end and one small loop, since all the loops would take long to compile.
    script = FIT.format("RFMRegressor(n_rounds=1, backend='torch')")
    script += (
        "from scalerfm_solvers._machine import to_tiles; assert to_tiles(x)[1, 0, 0] == x[8, 0]"
    )
    assert run(script, env=environment, cwd=tmp_path).startswith(str(install))
    assert set(tmp_path.rglob("*")) == before


def test_a_fit_in_memory_needs_nothing_of_posix(tmp_path):
    estimator = (
        "RFMGPRegressor(posterior='vecchia', n_rounds=1, n_centres=60, calibration_fraction=0.2)"
    )
    reloading = "model.save('model'); print(scalerfm.load('model').predict_interval(x).shape)"
    assert "(300, 2)" in run(WITHOUT_POSIX + FIT.format(estimator) + reloading, cwd=tmp_path)


@pytest.mark.parametrize("with_pread", [True, False])
def test_records_are_read_on_threads_with_or_without_pread(with_pread, tmp_path, monkeypatch):
    if not with_pread:
        monkeypatch.delattr(os, "pread")
        monkeypatch.delattr("scalerfm_solvers._neighbours.records._pread_runs")
    records = np.arange(30_000).reshape(-1, 3)
    (tmp_path / "index").write_bytes(b"header" + records.tobytes())
    file = RecordFile(tmp_path / "index", len(b"header"), records.shape)

    def read(rows):
        return file.runs(np.array([rows.start, 7, 0]), np.array([rows.stop, 7, 2]))

    with own_threads(4):
        blocks = over_chunks(read, len(records), 100)
    np.testing.assert_array_equal(np.concatenate([block[:-2] for block in blocks]), records)
    assert all(np.array_equal(block[-2:], records[:2]) for block in blocks)
    with pytest.raises(OSError, match="cut short"):
        RecordFile(tmp_path / "index", len(b"header") + 8, records.shape)[:]


def test_a_record_beyond_2_gb_is_found_from_32_bit_numbers(tmp_path):
    """Those are NumPy 1's default on Windows."""
    row = 2**28
    with (tmp_path / "index").open("wb") as sparse:
        sparse.seek(8 * row)
        sparse.write(np.int64(42).tobytes())
    file = RecordFile(tmp_path / "index", 0, (row + 1, 1))
    assert file.runs(np.int32([row]), np.int32([row + 1])).tolist() == [[42]]


def test_scratch_files_that_are_in_use_do_not_stop_the_clearing(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("The process cannot access the file because it is being used")

    scratch = Folder(tmp_path)
    kept = Folder(scratch)
    spent = Folder(scratch)
    index = kept.write([b"1"])
    in_use = scratch.write([b"2"])
    spent.write([b"3"])
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(Path, "unlink", refuse)
    scratch.clear(but=[index.path])
    assert set(scratch.path.iterdir()) == {kept.path, in_use.path}
    scratch.remove()
    assert list(tmp_path.iterdir()) == []


def test_having_no_temporary_folder_names_the_remedy(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    with pytest.raises(OSError, match=r"No usable temporary directory.*`scratch_dir`"):
        Folder(None)


WITH_KEOPS = """
import os
import scalerfm.gpytorch
from scalerfm_solvers._kernels import Products

Products("laplace", "keops").check()  # which compiles and runs a trial sum
assert "KEOPS_CACHE_FOLDER" not in os.environ
print(*os.listdir(os.environ["TMPDIR"]))
"""


def test_keops_compiles_in_a_temporary_folder_if_home_cannot_be_written(tmp_path):
    (home := tmp_path / "home").touch()
    (temporary := tmp_path / "temporary").mkdir()
    environment = os.environ | {"HOME": str(home), "TMPDIR": str(temporary)}
    environment.pop("KEOPS_CACHE_FOLDER", None)
    assert "scalerfm-keops-" in run(WITH_KEOPS, env=environment)
    assert not list(temporary.glob("scalerfm-keops-*"))


def test_auto_falls_back_on_torch_if_keops_has_nowhere_to_compile(tmp_path, monkeypatch):
    (blocked := tmp_path / "file").touch()
    monkeypatch.setenv("KEOPS_CACHE_FOLDER", str(blocked))
    monkeypatch.setattr(tempfile, "tempdir", str(blocked))
    for name in "_environment", "_fault":  # as in a new process
        monkeypatch.setattr(keops_loading, name, getattr(keops_loading, name).__wrapped__)

    def no_triton(_):
        raise TritonError("Triton cannot run.")

    monkeypatch.setattr(products, "require_triton", no_triton)
    with pytest.warns(UserWarning, match="backend='torch'.*set KEOPS_CACHE_FOLDER"):
        assert products._best_backend.__wrapped__((torch.device("meta"),)) is TorchProducts


def test_threads_that_import_keops_at_once_leave_the_environment_as_it_was():
    def import_later():
        with own_cache():
            first_has_left.wait(60)

    before = dict(os.environ)
    first_has_left = threading.Event()
    second = threading.Thread(target=import_later)
    with own_cache():
        second.start()
        second.join(0.2)  # its chance to take the first one's variables for the user's
    first_has_left.set()
    second.join()
    assert os.environ == before


LOOP = """
from helper import factor
from scalerfm_solvers._machine import compiled

@compiled
def loop(x):
    return factor() * x
"""
HELPER = """
from scalerfm_solvers._machine import inlined

@inlined
def factor():
    return {}
"""


def test_a_cached_loop_is_compiled_afresh_only_when_a_helper_in_another_file_changes(
    tmp_path, monkeypatch
):
    def result_and_cache_hits(factor):
        (tmp_path / "helper.py").write_text(HELPER.format(factor))
        _helpers_checksum.cache_clear()  # as in a new process
        try:
            loop = importlib.import_module("loop").loop
            return loop(1), loop.stats.cache_hits.total()
        finally:
            del sys.modules["loop"], sys.modules["helper"]

    (tmp_path / "loop.py").write_text(LOOP)
    monkeypatch.syspath_prepend(tmp_path)
    assert list(map(result_and_cache_hits, [2, 2, 30])) == [(2, 0), (2, 1), (30, 0)]
