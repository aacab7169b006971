"""One pass of a fitted model over a table, in this process or on the workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from scalerfm._encoding import AnyTarget, check_labelled, with_placeholders
from scalerfm._heads import GPHead, Head, Predicted
from scalerfm._models.doubts import Doubts
from scalerfm._models.model import Model
from scalerfm._runtime import Progress, Workspace
from scalerfm._tables import Batch, Roles, Source, read_batches
from scalerfm_solvers._kernels import SMALL_ROWS, Products
from scalerfm_solvers._machine import on_cores, warn
from scalerfm_solvers._shards import Shards

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    source: Source
    products: Products
    workspace: Workspace
    progress: Progress
    target: AnyTarget | None = None  # whose placeholders `labelled` leaves out

    def map(
        self, stage: str, columns: Sequence[str], roles: Roles, work: Callable[[Batch], T]
    ) -> Iterator[T]:
        work = self.products.with_fallback(work)
        yield from self.watch(stage, self._batches(columns, roles).map(work))

    def on_cores_if_small(
        self, model: Model[Head], predictions_a_row: int
    ) -> AbstractContextManager[None]:
        """Under "auto", a few predictions are not worth a card's launches.

        An exact posterior of many rows is, since even one variance takes a solve with all of them.
        """
        few = predictions_a_row * self.source.n_rows <= SMALL_ROWS
        exact = model.posterior_name == "exact"
        small = few and not (exact and model.schema.n_rows > SMALL_ROWS)
        return on_cores() if small and self.products.may_use_cores else nullcontext()

    def watch(self, stage: str, results: Shards[T]) -> Iterator[T]:
        with self.progress.over(stage, results, delay=1.0) as watched:
            yield from watched

    def predict(
        self,
        model: Model[Head],
        extract: Callable[[Batch, Any], T],
        roles: Roles,
        keep: Sequence[str] = (),
        predict: Callable[[Batch], tuple[Predicted, Any]] | None = None,
    ) -> "Predictions[T]":
        """What ``extract`` takes from each block's prediction. Any warning comes once, at the end.

        ``predict`` stands in for the model's own. It gives the prediction, and what ``extract`` is to
        get in its place.
        """
        products = self.products
        roles = self.with_noise(model, roles)

        source = self.source.as_written(set(keep) - set(model.columns))
        # What is kept of a feature such as $1,200 is not the bare number that the model reads.
        copies = {name: f"__kept {name}__" for name in keep if source.had_unit(name)}
        for name, copy in copies.items():
            source = source.with_written_copy(name, copy)
        columns = [*model.columns, *keep, *copies.values()]

        @products.with_fallback
        def work(batch: Batch) -> tuple[T, Doubts]:
            if predict is None:
                prediction = derived = model.predict(batch, products)
            else:
                prediction, derived = predict(batch)
            for name, copy in copies.items():
                table = batch.columns.drop_columns(name).append_column(name, batch.columns[copy])
                batch = replace(batch, columns=table)
            return extract(batch, derived), Doubts.of(prediction)

        query = replace(self, source=source)
        return Predictions(self, lambda: query._batches(columns, roles).map(work))

    def with_noise(self, model: Model[Head], roles: Roles) -> Roles:
        """With where each row states its noise and its exposure, and a warning if it should and does not."""
        roles = model.with_stated(roles, self.source)
        if model.schema.exposure and roles.exposure is None:
            warn(
                "These rows state no exposure, so each got an exposure of 1, and its prediction is a "
                "rate. Give a column name, one value a row, or exposure=1."
            )
        if (known := model.schema.encoder.known_noise) is not None and roles.noise_variance is None:
            warn(
                f"These rows state no noise_variance, so each got the fit's mean, {known.mean:.4g}. Their "
                "coverage is not guaranteed. Give it, or 0 for an exact measurement."
            )
        return roles

    def without_placeholders(self, model: Model[GPHead], roles: Roles) -> "Query":
        """Those that the model knows, and any new ones among these rows. A warning counts them."""
        batches = self._batches(model.encoder.inputs, roles).map(Batch.usable)
        targets = self._batches([], roles).map(Batch.usable)
        target = with_placeholders(model.target, model.encoder, batches, targets, seed=0)
        return replace(self, target=target)

    def labelled(
        self, stage: str, columns: Sequence[str], roles: Roles, work: Callable[[Batch], T]
    ) -> Iterator[T]:
        """As `map`, on the rows that have a target and a weight."""
        target = self.target

        def counted(batch: Batch) -> tuple[list[T], int, int]:
            usable = (batch if target is None else target.blanked(batch)).usable()
            return [work(usable)] if len(usable) else [], len(usable), int(batch.unlabelled.sum())

        used = unlabelled = 0
        for results, n_usable, n_unlabelled in self.map(stage, columns, roles, counted):
            used += n_usable
            unlabelled += n_unlabelled
            yield from results
        check_labelled(used, unlabelled)

    def _batches(self, columns: Sequence[str], roles: Roles) -> Shards[Batch]:
        stored = [name for name in columns if name not in self.source.aliases]
        self.source.require(stored, "the calibration by group")  # the features have been checked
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
