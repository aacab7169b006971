"""Progress bars, one for each stage, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from tqdm import tqdm

from scalerfm_solvers._machine import watching_compiler
from scalerfm_solvers._shards import Shards

_FORMAT = "{desc:<22}{percentage:3.0f}% |{bar:30}| {elapsed} elapsed, {remaining} left{postfix}"
_WAITING = "Waiting for the cluster to start a worker: {elapsed} elapsed"
_COMPILING = "compiling, which only a first run does"

B = TypeVar("B")


@dataclass(frozen=True)
class Progress:
    verbose: int | None  # None: only where a person is watching

    @contextmanager
    def stage(
        self, name: str, total: float, delay: float = 0.0
    ) -> Iterator[Callable[[float], object]]:
        """Yield a function that advances the bar. The bar appears after ``delay`` seconds."""
        if not self._shown:
            yield lambda _: None
            return
        with (
            tqdm(total=total, desc=name, bar_format=_FORMAT, delay=delay, smoothing=0) as bar,
            watching_compiler(partial(_show_compiling, bar)),
        ):
            yield lambda amount: bar.update(min(amount, total - bar.n))
            bar.update(total - bar.n)

    @contextmanager
    def over(
        self, name: str, shards: Shards[B], passes: float = 1.0, delay: float = 0.0
    ) -> Iterator[Shards[B]]:
        """Yield the shards, of which each finished block advances the bar. The stage lasts as long as ``passes``."""
        with self.stage(name, passes * shards.n_blocks, delay) as advance:
            yield replace(shards, advance=advance)

    @contextmanager
    def waiting(self) -> Iterator[Callable[[], object]]:
        """Say that the cluster has no workers. Yield a function that brings the time up to date."""
        if not self._shown:
            yield lambda: None
            return
        with tqdm(bar_format=_WAITING) as line:
            yield line.refresh

    @property
    def _shown(self) -> bool:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return bool(watched if self.verbose is None else self.verbose)


def _show_compiling(bar: tqdm, compiling: bool) -> None:
    bar.delay = 0  # a bar that has appeared must also be closed
    bar.set_postfix_str(_COMPILING if compiling else "")
