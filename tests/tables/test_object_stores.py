"""Reading from servers that need credentials, fail now and then, and hold files that change."""

import functools
import itertools
import os
import pickle
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

from scalerfm import RFMRegressor
from scalerfm._io import urls
from scalerfm._runtime import Workspace
from scalerfm._tables import open_source
from scalerfm_solvers._shards import Runner
from servers import SECRET, object_store, serving
from synthetic import trips

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")

TABLE = pa.table({"a": np.arange(1_000), "b": np.arange(1_000) / 2})


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(urls, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


@pytest.fixture
def store(monkeypatch):
    with object_store(monkeypatch) as store:
        yield store


def put(store, name, table, **options):
    with store.files.open(f"{store.bucket}/{name}", "wb") as file:
        pq.write_table(table, file, **options)
    return f"{store.url}/{name}"


def whole(source):
    return pa.concat_tables(table for _, table in source.read(source.names, Runner()))


def read(data, options=None):
    with Workspace(storage_options=options) as workspace:
        return whole(open_source(data, workspace))


@pytest.mark.parametrize("fault", [503, "reset"])
@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_passing_errors_are_outlasted_and_lasting_ones_name_the_file(name, fault, store):
    url = put(store, name, TABLE)
    if name == "a.csv":
        store.files.pipe(url, TABLE.to_pandas().to_csv(index=False).encode())
    faults = itertools.cycle([fault, fault, None])
    store.fault = lambda method, path: next(faults) if method == "GET" and name in path else None
    assert read(url, store.options).to_pydict() == TABLE.to_pydict()

    tries = []
    store.fault = lambda method, path: tries.append(path) or fault if method == "GET" else None
    with pytest.raises(ConnectionError, match=f"{name} could not be reached in 4 tries"):
        read(url, store.options)
    assert 4 <= len(tries) <= 8  # aiohttp itself tries a reset connection twice


def test_a_refusal_is_not_taken_for_a_missing_file_or_tried_again(store):
    url = put(store, "a.parquet", TABLE)
    tries = []
    store.fault = lambda method, path: tries.append(method) or 403
    with pytest.raises(PermissionError, match=f"{url} cannot be used"):
        read(url, store.options)
    assert len(tries) < 4


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("change", ["one value", "shorter", "removed"])
def test_a_file_that_changes_is_named(change, remote, store, tmp_path):
    def write(table):
        plain = {"compression": "none", "use_dictionary": False}
        if remote:
            return put(store, "a.parquet", table, **plain)
        pq.write_table(table, path := tmp_path / "a.parquet", **plain)
        os.utime(path, (0, next(clock)))  # a file system's own clock may be coarse
        return path

    clock = itertools.count()
    location = write(TABLE)
    source = open_source(location, Workspace(storage_options=store.options))
    assert whole(source) == TABLE
    if change == "removed":
        store.files.rm(location) if remote else location.unlink()
    else:
        edited = TABLE.set_column(0, "a", [np.where(np.arange(1_000) == 5, 6, np.arange(1_000))])
        write(edited if change == "one value" else TABLE[:10])
    expected = "has been removed" if change == "removed" else "changed while it was in use"
    with pytest.raises(OSError, match=rf"a\.parquet {expected}"):
        whole(source)


@pytest.mark.parametrize("in_tasks", [False, True])
def test_a_pass_fetches_little_more_than_the_columns_that_it_uses(in_tasks, store):
    class InTasks(Runner):
        remote = in_tasks

    rng = np.random.default_rng(0)
    table = pa.table({name: rng.random(1_700_000, np.float32) for name in "abce"})
    url = put(store, "a.parquet", table, row_group_size=400_000, use_dictionary=False)
    footer = pq.read_metadata(store.files.open(url))
    groups = map(footer.row_group, range(footer.num_row_groups))
    used = sum(group.column(place).total_compressed_size for group in groups for place in (1, 3))

    source = open_source(url, Workspace(storage_options=store.options))
    blocks = source.read(["b", "e"], InTasks())
    store.requests.clear()
    assert pa.concat_tables(block for _, block in blocks) == table.select(["b", "e"])
    assert len(blocks.parts) == (3 if in_tasks else 1)
    assert used <= store.fetched < 1.2 * used
    # A store's latency is paid for each request, so they must be large.
    assert sum(method == "GET" for method, *_ in store.requests) < used / 200_000


def test_a_plain_web_server_is_read_and_its_urls_secrets_stay_out_of_errors(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        """It knows nothing of ranges."""

        def send_head(self):
            return self.send_error(503) if next(faults) else super().send_head()

        def log_message(self, *_):
            pass

    pq.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / "bad.parquet").write_text("not Parquet")
    handler = functools.partial(Handler, directory=tmp_path)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:

        def url(name):
            return f"http://user:{SECRET}@127.0.0.1:{server.server_port}/{name}?signature={SECRET}"

        faults = itertools.chain([True] * 4, itertools.repeat(False))
        assert read(url("a.parquet")) == TABLE
        for name, failing, kind in [
            ("a.parquet", True, ConnectionError),
            ("absent.parquet", False, FileNotFoundError),
            ("bad.parquet", False, ValueError),
        ]:
            faults = itertools.repeat(failing)
            with pytest.raises(kind, match=name) as caught:
                read(url(name))
            assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("keyed", [False, True])
def test_credentials_are_used_but_never_saved_or_shown(keyed, store, tmp_path):
    table = trips(100, seed=0)
    url = put(store, "trips.parquet", pa.Table.from_pandas(table))
    options = {"s3": store.options, "gs": {"token": SECRET}} if keyed else store.options
    model = RFMRegressor(n_rounds=0, storage_options=options, checkpoint_dir=tmp_path / "stages")
    np.testing.assert_array_equal(model.fit(url, "minutes").predict(url), model.predict(table))

    model.save(tmp_path / "model")
    kept = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(SECRET.encode() in content for content in [*kept, pickle.dumps(model)])
    model.set_params(scratch_dir=f"ftp://user:{SECRET}@127.0.0.1/scratch")
    assert clone(clone(model)).get_params() == model.get_params()
    for each in model, make_pipeline(model):
        assert "storage_options" in repr(each)
        assert SECRET not in repr(each) + estimator_html_repr(each)
    assert model.storage_options == options
    with pytest.raises(TypeError, match=r"storage_options must be None or a dict\. Got a str\."):
        model.set_params(scratch_dir=None, storage_options=SECRET).predict(url)
