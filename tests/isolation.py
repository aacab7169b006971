"""Dask workers on loopback, in processes that cannot see each other's or the driver's folders.

Each mounts a folder of its own over the one that holds them all. That takes Linux's namespaces.
They are forked from a process that has imported the libraries, so a new one starts at once.
"""

import asyncio
import ctypes
import itertools
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import dask.config

from distributed import Client, LocalCluster, Worker
from scalerfm_dask import local_client

_NEW_USER_AND_MOUNTS = 0x10000000 | 0x20000
_BIND = 0x1000
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

_processes = multiprocessing.get_context("forkserver")
# The server sees PYTHONPATH but not pytest's path. So only `make test` gives it the first.
_processes.set_forkserver_preload(["preloaded", "scalerfm._estimators"])


def exit_code_of(function, *arguments):
    """From a process of its own."""
    (process := _processes.Process(target=function, args=arguments)).start()
    process.join()
    return process.exitcode


@contextmanager
def forked_client(workers):
    """A `local_client` whose workers are spared the imports, for tests that need no environment."""
    multiprocessing.forkserver.ensure_running()  # before Dask sets what it preloads
    with ExitStack() as stack:
        with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
            client = stack.enter_context(local_client(workers, threads=1))
        yield client


def _hide_all_but(own):
    libc = ctypes.CDLL(None, use_errno=True)
    maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    if libc.unshare(_NEW_USER_AND_MOUNTS):
        raise OSError(ctypes.get_errno(), "unshare")
    for name, content in maps.items():
        Path("/proc/self", name).write_text(content)
    if libc.mount(bytes(own), bytes(own.parent), None, _BIND, None):
        raise OSError(ctypes.get_errno(), "mount")
    tempfile.tempdir = str(own.parent)


def _work(scheduler, own, environment, options):
    async def serve():
        async with Worker(scheduler, name=own.name, nthreads=1, **_LOOPBACK, **options) as worker:
            await worker.finished()

    os.environ.update(environment)
    _hide_all_but(own)
    logging.getLogger("distributed").handlers = [logging.FileHandler(own.parent / "log")]
    asyncio.run(serve())


def can_isolate(folder):
    (own := folder / "trial").mkdir()
    return exit_code_of(_hide_all_but, own) == 0


class Isolated:
    def __init__(self, client, folder, options):
        self.client = client
        self.folder = folder  # which only the driver sees as it is
        self.processes = {}
        self._options = options
        self._numbers = itertools.count()

    def start(self):
        (own := self.folder / f"worker-{next(self._numbers)}").mkdir()
        arguments = self.client.scheduler.address, own, dict(os.environ), self._options
        self.processes[own.name] = _processes.Process(target=_work, args=arguments, daemon=True)
        self.processes[own.name].start()

    def kill(self, name):
        self.processes[name].kill()
        self.processes.pop(name).join()

    def replace_the_fullest(self):
        """Gives the number of results that went with it."""
        workers = list(self.client.cluster.scheduler.workers.values())
        living = [worker for worker in workers if worker.name in self.processes]
        fullest = max(living, key=lambda worker: worker.nbytes)
        lost = len(fullest.has_what)
        self.kill(fullest.name)
        self.start()
        return lost

    def logs(self):
        return "".join(file.read_text() for file in self.folder.glob("worker-*/log"))


@contextmanager
def isolated_workers(count, folder, **options):
    with (
        LocalCluster(n_workers=0, protocol="tcp://", silence_logs=50, **_LOOPBACK) as cluster,
        closing(Client(cluster, set_as_default=False)) as client,
    ):
        workers = Isolated(client, folder, options)
        try:
            for _ in range(count):
                workers.start()
            client.wait_for_workers(count, timeout=120)
            yield workers
        finally:
            for name in list(workers.processes):
                workers.kill(name)
