"""Read-only containers, and systems that lack what POSIX has."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import scalerfm
import scalerfm_solvers
from scalerfm_solvers._machine import over_chunks, own_threads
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
    script += "from scalerfm_solvers._machine import to_tiles; assert to_tiles(x)[1, 0, 0] == x[8, 0]"
    assert run(script, env=environment, cwd=tmp_path).startswith(str(install))
    assert set(tmp_path.rglob("*")) == before


def test_a_fit_in_memory_needs_nothing_of_posix(tmp_path):
    estimator = "RFMGPRegressor(posterior='vecchia', n_rounds=1, n_centres=60, calibration_fraction=0.2)"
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
    kept, spent = Folder(scratch), Folder(scratch)
    index, in_use = kept.write([1]), scratch.write([2])
    spent.write([3])
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(Path, "unlink", refuse)
    scratch.clear(but=index.path)
    assert set(scratch.path.iterdir()) == {kept.path, in_use.path}
    scratch.remove()
    assert list(tmp_path.iterdir()) == []


def test_having_no_temporary_folder_names_the_remedy(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    with pytest.raises(OSError, match=r"No usable temporary directory.*`scratch_dir`"):
        Folder(None)
