"""Running many small fits side by side."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from scalerfm._runtime.context import Context
from scalerfm_solvers._machine import map_together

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
    on_own_cores = not context.runner.remote and context.products.on_host
    at_once = context.runner.blocks_at_once if on_own_cores and side_by_side else 1
    results: list[T] = []
    if not tasks:
        return results
    with context.progress.stage(stage, len(tasks)) as advance:
        for result in map_together(fit, tasks, at_once):
            results.append(result)
            advance(1)
    return results
