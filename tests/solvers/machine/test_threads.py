import builtins
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  its BLAS must be loaded before the limits are set
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from scalerfm_solvers._machine import (
    Meanwhile,
    available_threads,
    lent_threads,
    over_chunks,
    own_threads,
    plain_torch,
    taken,
    thread_count,
)

USERS = 3  # the user's setting for torch and for BLAS


def on_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def counts():
    return torch.get_num_threads(), blas_threads()


class Caller:
    """A thread of the user's that does one step at a time, so that a test decides how calls overlap."""

    def __init__(self, thread):
        self.thread = thread
        self.contexts = ExitStack()

    def do(self, function):
        return self.thread.submit(function).result()

    def enter(self, context):
        self.do(lambda: self.contexts.enter_context(context()))

    def leave(self):
        self.do(self.contexts.close)


@contextmanager
def caller():
    with ThreadPoolExecutor(1) as thread:
        user = Caller(thread)
        try:
            yield user
        finally:
            user.leave()


@pytest.fixture
def machine(monkeypatch):
    """Sixteen cores. The function that it gives confines the process to some, or to a container."""
    cgroup = {}
    exists = os.path.exists
    real_open = builtins.open

    def in_cgroup(path):
        return str(path).startswith("/sys/fs/cgroup")

    def fake_open(path, *arguments, **options):
        return (
            io.StringIO(cgroup[path]) if in_cgroup(path) else real_open(path, *arguments, **options)
        )

    def confine(affinity=16, files=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
        cgroup.update({f"/sys/fs/cgroup/{name}": text for name, text in (files or {}).items()})

    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(
        os.path, "exists", lambda path: path in cgroup if in_cgroup(path) else exists(path)
    )
    monkeypatch.setattr(builtins, "open", fake_open)
    confine()
    return confine


@pytest.fixture
def users_threads(machine):
    before = torch.get_num_threads()
    limit = on_new_thread(lambda: threadpool_limits(USERS, "blas"))
    torch.set_num_threads(USERS)
    yield
    on_new_thread(limit.restore_original_limits)
    torch.set_num_threads(before)


@pytest.mark.parametrize("first_in_leaves_first", [True, False])
def test_overlapping_calls_leave_every_thread_as_it_was(first_in_leaves_first, users_threads):
    with caller() as first, caller() as second:
        first.enter(own_threads)
        second.enter(own_threads)
        assert first.do(available_threads) == second.do(available_threads) == USERS
        assert first.do(counts) == second.do(counts) == (1, {1})

        early, late = (first, second) if first_in_leaves_first else (second, first)
        early.leave()
        assert late.do(counts) == (1, {1})
        late.leave()
        assert first.do(counts) == second.do(counts) == on_new_thread(counts) == (USERS, {USERS})
    assert counts() == (USERS, {USERS})


def test_a_thread_that_starts_during_a_call_keeps_torchs_threads(users_threads):
    meeting = threading.Barrier(5, timeout=60)

    def work(_):
        meeting.wait()
        return torch.get_num_threads()

    with own_threads(5):
        assert over_chunks(work, 5, 1) == [1] * 5
        assert on_new_thread(torch.get_num_threads) == USERS


def test_lending_threads_to_a_library_does_not_reach_another_call(users_threads):
    with caller() as lender, own_threads():
        lender.enter(own_threads)
        lender.enter(lent_threads)
        assert lender.do(torch.get_num_threads) == USERS
        assert counts() == (1, {1})
    assert counts() == on_new_thread(counts) == (USERS, {USERS})


def test_blas_is_limited_inside_the_users_own_limits_and_after_an_error(users_threads):
    torch.set_num_threads(1)
    with threadpool_limits(2, "blas"):
        with pytest.raises(ZeroDivisionError), own_threads():
            assert blas_threads() == {1}
            raise ZeroDivisionError
        assert blas_threads() == {2}
    assert blas_threads() == {USERS}


def test_overlapping_calls_keep_plain_torch_until_the_last_ends():
    def settings():
        return torch.get_default_dtype(), torch.get_float32_matmul_precision()

    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with caller() as first, caller() as second:
            first.enter(plain_torch)
            second.enter(plain_torch)
            first.leave()
            assert second.do(settings) == (torch.float32, "highest")
        assert settings() == (torch.float64, "medium")
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("confinement", "cores"),
    [
        ({}, 16),
        ({"affinity": 2}, 2),
        ({"files": {"cpu.max": "150000 100000\n"}}, 2),
        ({"files": {"cpu.max": "max 100000\n"}}, 16),
        ({"files": {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}}, 2),
        ({"files": {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}}, 16),
    ],
    ids=["free", "affinity", "v2 quota", "v2 without", "v1 quota", "v1 without"],
)
def test_threads_respect_the_affinity_and_the_quota(confinement, cores, machine, users_threads):
    machine(**confinement)
    for n_jobs, expected in {
        None: min(USERS, cores),
        -1: cores,
        -2: cores - 1,
        -99: 1,
        np.int64(20): 20,
    }.items():
        with own_threads(n_jobs):
            assert available_threads() == thread_count(None) == expected


@pytest.mark.parametrize("n_jobs", [0, 1.5, "2"])
def test_other_values_of_n_jobs_are_refused(n_jobs):
    with pytest.raises(ValueError, match=f"n_jobs={n_jobs!r} is not valid"), own_threads(n_jobs):
        pass


def test_a_job_meanwhile_borrows_threads_until_it_ends():
    has_begun, may_end = threading.Event(), threading.Event()

    def job():
        has_begun.set()
        assert may_end.wait(60)
        return available_threads(), torch.get_num_threads(), torch.is_grad_enabled()

    with own_threads(5), torch.no_grad(), Meanwhile() as meanwhile:
        result = meanwhile.submit(job, threads=3)
        assert has_begun.wait(60)
        while_it_runs = available_threads()
        may_end.set()
        assert result.result() == (3, 1, False)
        assert (while_it_runs, available_threads()) == (2, 5)


def test_threads_share_a_large_selection_of_rows():
    source = torch.randn(70_000, 3, generator=torch.Generator().manual_seed(0))
    places = torch.arange(len(source)).flip(0).repeat(2)
    with own_threads(3):
        assert torch.equal(taken(source, places), source[places])
