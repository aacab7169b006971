"""One pass of a fitted model over a table, in this process or on the workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from scalerfm._encoding import check_labelled
from scalerfm._predict.doubts import Doubts
from scalerfm._predict.model import Model
from scalerfm._predict.prediction import Prediction
from scalerfm._runtime import Progress, Workspace
from scalerfm._tables import Batch, Roles, Source, read_batches
from scalerfm_solvers._kernels import Products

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
        self.source.require(columns, "the calibration by group")  # the features have been checked
        batches = read_batches(self.source, columns, roles, self.workspace.runner)
        with self.progress.over(stage, batches, delay=1.0) as watched:
            yield from watched.map(work)

    def predict(
        self,
        model: Model,
        extract: Callable[[Batch, Prediction], T],
        roles: Roles,
        keep: Sequence[str] = (),
    ) -> Iterator[T]:
        """What ``extract`` takes from each block's prediction. Any warning comes once, at the end."""
        products = self.products

        def work(batch: Batch) -> tuple[T, Doubts]:
            prediction = model.predict(batch, products)
            return extract(batch, prediction), Doubts.of(prediction)

        only_copied = set(keep) - set(model.columns)
        query = replace(self, source=self.source.as_written(only_copied))
        all_doubts = Doubts()
        for result, doubts in query.map("Predicting", [*model.columns, *keep], roles, work):
            all_doubts += doubts
            yield result
        all_doubts.warn()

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
