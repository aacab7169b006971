"""Dask workers that share no folder, with the data and the model on an S3 server; and `update`.

Everything runs on this machine, on loopback. It needs Linux's `unshare`, moto and s3fs.
"""

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pyarrow.parquet as pq

import results
from harness import if_unchanged, in_new_process, peak_gigabytes, stage_times, warm_up
from scaling import FILE_ROWS, files, table

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
QUERY_ROWS = 100_000
# moto reads a whole object for each range of it, so the data is kept as small ones.
OBJECT_ROWS = 250_000
S3_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def object_store():
    """Yields the options of a server with one empty bucket."""
    import s3fs

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running([sys.executable, "-c", S3_SERVER], **pipes) as server:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
        s3fs.S3FileSystem(**options).mkdir("bucket")
        yield options


def upload(options, millions):
    """The URLs of the training rows. Those to predict are at bucket/queries."""
    import s3fs

    store = s3fs.S3FileSystem(**options)

    def put(url, n_rows, seed):
        if not store.exists(url):
            with store.open(url, "wb") as file:
                pq.write_table(table(n_rows, seed)[0], file, use_dictionary=["shop"])
        return url

    for number in range(2):
        put(f"s3://bucket/queries/{number}.parquet", QUERY_ROWS // 2, seed=9_000 + number)
    numbers = range(round(millions * 1e6 / OBJECT_ROWS))
    return [put(f"s3://bucket/rows/{number:04}.parquet", OBJECT_ROWS, number) for number in numbers]


@contextmanager
def isolated_cluster(n_workers, folder):
    """Yields a client, and the other processes. Each worker sees its own folder in place of this."""
    from distributed import Client

    quiet = {"stderr": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    dask = [sys.executable, "-m", "dask"]
    contact = folder / "scheduler.json"
    with ExitStack() as stack:
        scheduler = [*dask, "scheduler", *LOOPBACK, "--port", "0", "--scheduler-file", contact]
        processes = [stack.enter_context(running(scheduler, **quiet))]
        client = stack.enter_context(closing(Client(scheduler_file=str(contact))))
        for number in range(n_workers):
            (own := folder / f"worker-{number}").mkdir()
            hide = 'mount --bind "$0" "$1" && export TMPDIR="$1" && shift && exec "$@"'
            apart = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, own, folder]
            worker = [*dask, "worker", client.scheduler.address, *LOOPBACK, "--no-nanny"]
            worker += ["--nthreads", "1", "--memory-limit", "8GB"]
            processes.append(stack.enter_context(running([*apart, *worker], **quiet)))
        client.wait_for_workers(n_workers, timeout=120)
        client.run(exec, "import scalerfm._estimators")  # as the driver has, before it is timed
        yield client, processes


@contextmanager
def counting_traffic():
    """Yields a list with the bytes of each message that this process sends or gets through Dask."""
    from unittest.mock import patch

    from distributed.comm import tcp
    from distributed.utils import nbytes

    sizes = []
    to_frames, from_frames = tcp.to_frames, tcp.from_frames

    async def sent(*arguments, **options):
        frames = await to_frames(*arguments, **options)
        sizes.append(sum(map(nbytes, frames)))
        return frames

    async def received(frames, *arguments, **options):
        sizes.append(sum(map(nbytes, frames)))
        return await from_frames(frames, *arguments, **options)

    with patch.multiple(tcp, to_frames=sent, from_frames=received):
        yield sizes


@contextmanager
def counting_transfers(sizes):
    """Adds the bytes that this process reads from the store, or writes to it."""
    from unittest.mock import patch

    from aiobotocore.httpsession import AIOHTTPSession

    send = AIOHTTPSession.send

    async def counted(session, request):
        response = await send(session, request)
        headers = response.headers if request.method == "GET" else request.headers
        sizes.append(int(headers.get("Content-Length", 0)))
        return response

    with patch.object(AIOHTTPSession, "send", counted):
        yield


def fit_save_predict(urls, options, n_workers, effort):
    import pandas as pd

    from scalerfm import RFMGPRegressor

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        tempfile.tempdir = name
        client = None
        if n_workers:
            client, processes = stack.enter_context(isolated_cluster(n_workers, Path(name)))
        model = RFMGPRegressor(
            client=client, n_jobs=2, storage_options=options, effort=effort, random_state=0
        )
        with counting_traffic() as sizes, counting_transfers(sizes):
            times = [time.perf_counter()]
            with stage_times() as stages:
                model.fit(urls, "y")
            times.append(time.perf_counter())
            model.save("s3://bucket/model")
            times.append(time.perf_counter())
            model.predict_parquet(
                "s3://bucket/queries", "s3://bucket/out", keep=["y"], overwrite=True
            )
            times.append(time.perf_counter())
        peak = peak_gigabytes()
        if n_workers:
            stages["Scheduler's CPU"] = sum(psutil.Process(processes[0].pid).cpu_times()[:2])
        stack.close()  # the model must outlive its cluster
        afterwards = model.predict_table("s3://bucket/queries").to_pandas()
        later_peak = peak_gigabytes()
    out = pd.read_parquet("s3://bucket/out", storage_options=options)
    pd.testing.assert_frame_equal(afterwards, out[afterwards.columns], check_exact=True)
    spans = [f"{end - start:.0f}" for start, end in [*itertools.pairwise(times), times[::3]]]
    rmse = (out["mean"] - out.y).pow(2).mean() ** 0.5
    cells = *spans, f"{peak:.2f}", f"{sum(sizes) / 1e9:.3f}", f"{rmse:.6f}"
    rounded = {name: round(seconds) for name, seconds in stages.items()}
    return cells, f"{rounded}. Peak after predicting alone: {later_peak:.2f} GB"


def nothing_shared(options, name):
    costs = "fit, s", "save, s", "predict, s", "total, s", "driver's peak GB", "driver's traffic GB"
    with results.table(name, "where", "rows", *costs, "RMSE") as add:
        notes = []
        with object_store() as store:
            for millions in options.millions:
                urls = upload(store, millions)
                for n_workers in options.workers:
                    where = f"{n_workers} workers" if n_workers else "1 process"
                    arguments = urls, store, n_workers, options.effort
                    cells, stages = in_new_process(fit_save_predict, *arguments)
                    add(where, f"{len(urls) * OBJECT_ROWS:,}", *cells)
                    notes.append(f"{where}, {millions:g} million: {stages}")
    print("\nSeconds by stage:", *notes, sep="\n")


def update_seconds(data, effort):
    """Of 20 updates in a row, each of 1,000 rows."""
    from scalerfm import RFMGPRegressor

    model = RFMGPRegressor(effort=effort, random_state=0).fit(data, "y")
    copy.copy(model).update(table(1_000, seed=8_999)[0])
    seconds = []
    for seed in range(8_000, 8_020):
        added, _ = table(1_000, seed)
        start = time.perf_counter()
        model.update(added)
        seconds.append(time.perf_counter() - start)
    return seconds


def update(options, name):
    with (
        results.table(name, "rows", "first update, ms", "median, ms", "mean, ms") as add,
        tempfile.TemporaryDirectory() as folder,
    ):
        for n_rows in 100_000, 10 * FILE_ROWS:
            data = files(Path(folder), 0, n_rows // FILE_ROWS) or table(n_rows, seed=0)[0]
            seconds = in_new_process(update_seconds, data, options.effort)
            summary = seconds[0], statistics.median(seconds), statistics.mean(seconds)
            add(f"{n_rows:,}", *(f"{1e3 * each:.0f}" for each in summary))


def main():
    parts = {part.__name__: part for part in (nothing_shared, update)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--millions", nargs="+", type=float, default=[2, 20])
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 0], help="0 is one process")
    parser.add_argument("--effort", default="balanced")
    options = parser.parse_args()
    in_new_process(warm_up)
    for part in options.only:
        parts[part](options, if_unchanged(part.replace("_", "-"), parser, options, but="only"))


if __name__ == "__main__":
    main()
