"""One pass of a fitted model over a table, in this process or on the workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from scalerfm._encoding import check_labelled
from scalerfm._predict.doubts import Doubts
from scalerfm._predict.kinds import Sketched
from scalerfm._runtime import Progress, Workspace
from scalerfm._tables import Batch, Roles, Source, read_batches
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import warn
from scalerfm_solvers._shards import Shards

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    source: Source
    products: Products
    workspace: Workspace
    progress: Progress

    def map(
        self, stage: str, columns: Sequence[str], roles: Roles, work: Callable[[Batch], T]
    ) -> Iterator[T]:
        yield from self.watch(stage, self._batches(columns, roles).map(work))

    def watch(self, stage: str, results: Shards[T]) -> Iterator[T]:
        with self.progress.over(stage, results, delay=1.0) as watched:
            yield from watched

    def predict(
        self,
        model: Sketched,
        extract: Callable[[Batch, Any], T],
        roles: Roles,
        keep: Sequence[str] = (),
    ) -> "Predictions[T]":
        """What ``extract`` takes from each block's prediction. Any warning comes once, at the end."""
        products = self.products
        roles = self.with_noise(model, roles)

        def work(batch: Batch) -> tuple[T, Doubts]:
            prediction = model.predict(batch, products)
            return extract(batch, prediction), Doubts.of(prediction)

        only_copied = set(keep) - set(model.columns)
        query = replace(self, source=self.source.as_written(only_copied))
        return Predictions(self, lambda: query._batches([*model.columns, *keep], roles).map(work))

    def with_noise(self, model: Sketched, roles: Roles) -> Roles:
        roles = model.schema.with_noise(roles, self.source)
        if (known := model.schema.encoder.known_noise) is not None and roles.noise_variance is None:
            warn(
                f"These rows state no noise_variance, so each got the fit's mean, {known.mean:.4g}. Their "
                "coverage is not guaranteed. Give it, or 0 for an exact measurement."
            )
        return roles

    def labelled(
        self, stage: str, columns: Sequence[str], roles: Roles, work: Callable[[Batch], T]
    ) -> Iterator[T]:
        """As `map`, on the rows that have a target."""

        def counted(batch: Batch) -> list[tuple[T, int]]:
            usable = batch.usable()
            return [(work(usable), len(usable))] if len(usable) else []

        used = 0
        for results in self.map(stage, columns, roles, counted):
            for result, count in results:
                used += count
                yield result
        check_labelled(used, self.source.n_rows - used)

    def _batches(self, columns: Sequence[str], roles: Roles) -> Shards[Batch]:
        self.source.require(columns, "the calibration by group")  # the features have been checked
        return read_batches(self.source, columns, roles, self.workspace.runner)


class Predictions(Iterator[T]):
    """A result for each block. They are either brought here in order, or consumed by the workers."""

    def __init__(self, query: Query, results: Callable[[], Shards[tuple[T, Doubts]]]) -> None:
        self.workspace = query.workspace
        self._query = query
        self._results = results
        self._here = _predicted(query, results)

    def __next__(self) -> T:
        return next(self._here)

    def consume_on_workers(self, consume: Callable[[int, Iterator[T]], None]) -> None:
        """Each task calls it with its number and its results, and may do so more than once."""

        def task(number: int, results: Iterator[tuple[T, Doubts]]) -> Doubts:
            doubts: list[Doubts] = []
            consume(number, _setting_aside(doubts, results))
            return sum(doubts, Doubts())

        sum(self._query.watch("Predicting", self._results().map_parts(task)), Doubts()).warn()


def _predicted(query: Query, results: Callable[[], Shards[tuple[T, Doubts]]]) -> Iterator[T]:
    all_doubts = Doubts()
    for result, doubts in query.watch("Predicting", results()):
        all_doubts += doubts
        yield result
    all_doubts.warn()


def _setting_aside(doubts: list[Doubts], results: Iterator[tuple[T, Doubts]]) -> Iterator[T]:
    for result, own in results:
        doubts.append(own)
        yield result
