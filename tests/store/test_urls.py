"""Models, checkpoints, scratch files and predictions in an object store."""

import gc
import json

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, load
from scalerfm._cli import main
from scalerfm._io import Url, urls
from scalerfm._store import folders
from servers import SECRET, object_store
from synthetic import PLAIN, trips

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")

OPTIONS = PLAIN | {"effort": "fast", "n_rounds": 1, "n_centres": 20, "trees": False}
OPTIONS |= {"features": ["km", "rain"], "kernel": "laplace", "posterior": "vecchia"}
TABLE = trips(6_000, seed=0)
QUERIES = trips(50, seed=1)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(urls, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with object_store(monkeypatch) as store:
        yield store


@pytest.fixture(scope="module")
def fitted():
    return RFMGPRegressor(**OPTIONS).fit(TABLE, "minutes")


@pytest.fixture
def model(fitted, store):
    return fitted.__copy__().set_params(storage_options=store.options)


def assert_same(actual, expected):
    np.testing.assert_array_equal(*(each.predict_interval(QUERIES) for each in (actual, expected)))


def contents(store):
    return {name: store.files.cat(name) for name in store.files.find(store.url)}


def test_a_reader_sees_the_old_model_or_the_new_and_old_versions_go(model, store, monkeypatch):
    url = f"{store.url}/models/a"
    seen = []
    write = Url.write_bytes

    def look_first(place, content):
        seen.append(load(url, storage_options=store.options).n_rounds)
        write(place, content)

    model.save(url)
    assert [path for method, path, _ in store.requests if method == "PUT"][-1].endswith(".json")
    monkeypatch.setattr(Url, "write_bytes", look_first)
    for n_rounds in 7, 8:
        model.set_params(n_rounds=n_rounds).save(url)
    assert seen == [1, 7]
    assert len(store.files.ls(url)) == 3  # the manifest, its version and the one before
    assert not any(SECRET.encode() in content for content in contents(store).values())
    loaded = load(url, storage_options=store.options)
    assert (loaded.n_rounds, loaded.storage_options) == (8, store.options)
    assert_same(loaded, model)


def test_a_save_that_fails_or_is_refused_changes_nothing(model, store):
    model.save(url := f"{store.url}/model")
    store.files.pipe(f"{store.url}/data/a.csv", b"a")
    before = contents(store)
    store.fault = lambda method, path: 503 if method == "PUT" and "/5.npy" in path else None
    with pytest.raises(ConnectionError, match=r"5\.npy could not be reached"):
        model.save(url)
    for name in "data", "data/a.csv":
        with pytest.raises(FileExistsError, match="is not a scalerfm model"):
            model.save(f"{store.url}/{name}")
    with pytest.raises(FileNotFoundError, match="s3://no-such-bucket does not exist"):
        model.save("s3://no-such-bucket/model")
    with pytest.raises(FileNotFoundError, match=r"data has no model\.json"):
        load(f"{store.url}/data", storage_options=store.options)
    assert contents(store) == before


def test_a_large_index_stays_in_the_store_until_it_is_searched(model, store, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "SMALL_BYTES", 0)
    monkeypatch.setattr("scalerfm._store.index_files.SHARD_BYTES", 100_000)
    model.save(url := f"{store.url}/model")
    shards = store.files.glob(f"{url}/*/index-0-*")  # the others are the small nested samples
    assert len(shards) > 2
    store.requests.clear()
    lazy = load(url, memory_limit="500MB", storage_options=store.options)
    assert not any("index-0-" in path for _, path, _ in store.requests)
    for _ in range(2):  # over the very files that it has yet to read
        lazy.save(url)
    assert_same(lazy, model)

    store.files.get(url, str(copied := tmp_path / "copied"), recursive=True)
    for limit in "500MB", "20GB":
        assert_same(load(copied, memory_limit=limit), model)
    for name in store.files.glob(f"{url}/*/index-0-0-0.npy"):
        store.files.pipe(name, store.files.cat(name)[:-1] + b"?")
    with pytest.raises(ValueError, match=r"is damaged.*cut short or altered"):
        load(url, memory_limit="20GB", storage_options=store.options)


def test_a_model_that_was_copied_to_a_store_opens_there(model, store, tmp_path):
    model.save(tmp_path / "model")
    store.files.put(str(tmp_path / "model"), url := f"{store.url}/model", recursive=True)
    loaded = load(url, memory_limit="500MB", storage_options=store.options)
    assert loaded._head.posterior.index_file.exists()
    assert_same(loaded, model)
    model.save(url := (tmp_path / "other").as_uri())
    assert_same(load(url), model)


def test_a_fit_resumes_from_a_checkpoint_at_a_url(model, store, monkeypatch):
    options = OPTIONS | {"checkpoint_dir": f"{store.url}/stages", "storage_options": store.options}
    with monkeypatch.context() as patches:
        patches.setattr("scalerfm._heads.regression.head.fit_posterior", None)
        with pytest.raises(TypeError):
            RFMGPRegressor(**options).fit(TABLE, "minutes")
    monkeypatch.setattr("scalerfm._setup.setup.Survey.of", pytest.fail)
    assert_same(RFMGPRegressor(**options | {"random_state": None}).fit(TABLE, "minutes"), model)
    with pytest.raises(ValueError, match="stages was made with different data"):
        RFMGPRegressor(**options).fit(TABLE[1:], "minutes")


@pytest.mark.filterwarnings("ignore:The fit will keep what it can on disk")
def test_rows_that_do_not_fit_go_to_a_scratch_url_and_are_removed(model, store, monkeypatch):
    monkeypatch.setattr("scalerfm._fit.footprint.BLOCK_ROWS", 1_000)
    tight = {"memory_limit": "500MB", "scratch_dir": f"{store.url}/scratch"}
    spilled = RFMGPRegressor(**OPTIONS, **tight, storage_options=store.options)
    assert_same(spilled.fit(TABLE, "minutes"), model)
    assert any(method == "PUT" and "/scratch/" in path for method, path, _ in store.requests)
    gc.collect()
    assert contents(store) == {}


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out"])
def test_predictions_replace_only_predictions_and_only_on_success(name, model, store):
    def read():
        reader = pd.read_csv if name.endswith(".csv") else pd.read_parquet
        store.files.invalidate_cache()
        return reader(out, storage_options=store.options | {"skip_instance_cache": True})["mean"]

    model.predict_parquet(QUERIES[:10], out := f"{store.url}/{name}")
    if name == "out":  # as if there had been more
        store.files.copy(f"{out}/part-000000.parquet", f"{out}/part-000001.parquet")
    before = contents(store)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.predict_parquet(QUERIES, out)
    with pytest.raises(ValueError, match="'km'"):
        model.predict_parquet(QUERIES.assign(km=np.inf), out, overwrite=True)
    assert contents(store) == before
    model.predict_parquet(QUERIES, out, keep=["km", "rain"], overwrite=True)
    np.testing.assert_allclose(read(), model.predict(QUERIES))
    assert len(contents(store)) == 1
    with pytest.raises(ValueError, match="would destroy the input"):
        model.predict_parquet(out, out, overwrite=True)

    store.files.pipe(next(iter(contents(store))), b"a,b\n1,2\n")
    with pytest.raises(FileExistsError, match="left alone"):
        model.predict_parquet(QUERIES, out, overwrite=True)


def test_the_command_takes_urls_and_never_quotes_their_options(store, tmp_path, capsys):
    def run(command, options):
        return main([*command.format(url=store.url).split(), "--storage-options", str(options)])

    (file := tmp_path / "options.json").write_text(text := json.dumps(store.options))
    store.files.pipe(f"{store.url}/a.parquet", TABLE[["km", "minutes"]][:300].to_parquet())
    fit = "fit {url}/a.parquet --target minutes --out {url}/m --effort fast --calibration none"
    assert run(f"{fit} --n-rounds 0 --no-trees --calibration-fraction 0", text) == 0
    assert run("predict {url}/m {url}/a.parquet --out {url}/p.parquet", file) == 0
    assert len(pd.read_parquet(f"{store.url}/p.parquet", storage_options=store.options)) == 300
    assert run("predict {url}/m {url}/a.parquet --out {url}/m/p.csv", file) == 1
    with pytest.raises(SystemExit):
        run(fit, text[:-1])
    errors = capsys.readouterr().err
    assert "is a scalerfm model" in errors
    assert "must be a JSON object" in errors
    assert SECRET not in errors
