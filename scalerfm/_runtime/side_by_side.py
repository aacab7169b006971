"""Running many small fits side by side."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from scalerfm._runtime.context import Context
from scalerfm_solvers._machine import over_chunks

A = TypeVar("A")
T = TypeVar("T")


def small_fits(
    stage: str,
    fit: Callable[[A], T],
    tasks: Sequence[A],
    context: Context,
    side_by_side: bool = True,
) -> list[T]:
    """``fit`` of each task. One such fit cannot keep several threads busy, so each thread takes a whole one."""
    if not tasks:
        return []
    at_once = context.runner.blocks_at_once if context.on_own_cores and side_by_side else 1
    with context.progress.stage(stage, len(tasks)) as advance:

        def fit_one(place: slice) -> T:
            result = fit(tasks[place.start])
            advance(1)
            return result

        return over_chunks(fit_one, len(tasks), 1, at_once)
