"""What a stage needs besides its rows and its options."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self, TypeVar

import torch

from scalerfm._runtime.progress import Progress
from scalerfm_solvers._kernels import HOST_RATES, SMALL_ROWS, Products, Rates, device_rates
from scalerfm_solvers._machine import available_threads, forget_failure, or_on_cores
from scalerfm_solvers._shards import IN_MEMORY, Runner

T = TypeVar("T")

_SILENT = Progress(verbose=0)


class Resume(Protocol):
    """Gives a stage's result: the one that an earlier run saved, or else a new one."""

    def __call__(self, stage: str, compute: Callable[[], T]) -> T: ...


def _afresh(stage: str, compute: Callable[[], T]) -> T:
    return compute()


@dataclass(frozen=True)
class Context:
    """Where and how the stages run. ``Context(Products("laplace"))`` serves to call one alone."""

    products: Products
    random_state: int = 0
    progress: Progress = _SILENT
    runner: Runner = IN_MEMORY
    rates: Rates = HOST_RATES  # of the device that does the work, which may be a worker's
    resume: Resume = _afresh

    def running_on(self, runner: Runner) -> Self:
        """Fails now if a device or the back end cannot be used there."""
        rates = runner.call(partial(self.products.with_fallback(device_rates), self.products))
        return replace(self, runner=runner, rates=rates)

    def for_a_fit(self, runner: Runner, n_rows: int) -> Self:
        """As `running_on`. Under "auto", a small table stays on the cores, and another tries the card."""
        if not self.products.may_use_cores:
            return self.running_on(runner)
        if n_rows <= SMALL_ROWS:
            return self._on_cores().running_on(runner)
        forget_failure()
        return self.running_on(runner)

    def with_fallback(self, work: Callable[[Self], T]) -> T:
        """Under "auto", work whose card fails, here or on a worker, starts again on the cores."""
        if not self.products.may_use_cores:
            return work(self)
        return or_on_cores(partial(work, self), again=partial(work, self._on_cores()))

    def _on_cores(self) -> Self:
        products = replace(self.products, device_names=("cpu",))
        return replace(self, products=products, rates=HOST_RATES)

    @property
    def on_own_cores(self) -> bool:
        """Whether the work runs neither on a card nor on workers."""
        return self.products.on_host and not self.runner.remote

    @property
    def can_overlap_stages(self) -> bool:
        """Whether this process has a thread and the memory for a second stage."""
        has_room = self.runner.in_memory and self.runner.blocks_at_once > 1
        return self.on_own_cores and has_room and available_threads() > 1

    def with_kernel(self, kernel: str) -> Self:
        return replace(self, products=replace(self.products, kernel=kernel))

    def silent(self) -> Self:
        return replace(self, progress=_SILENT)

    def aside(self) -> Self:
        """For work that shows no progress and leaves no checkpoint."""
        return replace(self.silent(), resume=_afresh)

    def on_a_worker(self, work: Callable[[Self], T]) -> T:
        """Run a stage that needs only a sample on one worker, whose hardware the driver may lack."""
        if not self.runner.remote:
            return work(self)
        return self.runner.call(partial(work, self.aside()))

    def seed(self, purpose: str) -> int:
        """A seed for each purpose, so that no two random choices are correlated through the hash.

        Renaming a purpose changes every seeded model.
        """
        return self.random_state << 32 | zlib.crc32(purpose.encode())

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.random_state ^ zlib.crc32(purpose.encode()))
