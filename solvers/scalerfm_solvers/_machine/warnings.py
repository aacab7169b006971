"""Warnings that point at the caller's own line, and that can travel back from a worker."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Notice = tuple[str, type[Warning]]

# Prefixes of modules. A frame of contextlib lies between a `with` and the generator that it runs.
_NOT_THE_CALLER = ("scalerfm", "contextlib")

_held: ContextVar[list[Notice] | None] = ContextVar("held warnings", default=None)
_given: ContextVar[set[Notice] | None] = ContextVar("given warnings", default=None)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line outside these packages, unless `held_warnings` is collecting."""
    if (given := _given.get()) is not None:
        if (message, category) in given:
            return
        given.add((message, category))
    if (held := _held.get()) is not None:
        held.append((message, category))
        return
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Drop repeats, which come from several workers, or from work that is done a second time."""
    token = _given.set(set())
    try:
        yield
    finally:
        _given.reset(token)


@contextmanager
def held_warnings() -> Iterator[list[Notice]]:
    """Collect this call's warnings. `warnings.catch_warnings` would take those of every thread."""
    held: list[Notice] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
