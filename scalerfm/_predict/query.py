"""One pass of a fitted model over a table, in this process or on the workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from scalerfm._encoding import check_labelled
from scalerfm._predict.model import Model, Prediction
from scalerfm._runtime import ExtrapolationWarning, Progress, Workspace
from scalerfm._tables import Batch, Roles, Source, read_batches
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import warn

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    source: Source
    products: Products
    workspace: Workspace
    progress: Progress

    def map(self, stage: str, columns: Sequence[str], roles: Roles, work: Callable[[Batch], T]) -> Iterator[T]:
        self.source.require(columns, "the calibration by group")  # the features have been checked
        batches = read_batches(self.source, columns, roles, self.workspace.runner)
        with self.progress.over(stage, batches, delay=1.0) as watched:
            yield from watched.map(work)

    def predict(
        self, model: Model, extract: Callable[[Batch, Prediction], T], roles: Roles, keep: Sequence[str] = ()
    ) -> Iterator[T]:
        """What ``extract`` takes from each block's prediction. Warns if much of the table is far out."""
        products, beyond = self.products, 0

        def work(batch: Batch) -> tuple[T, int]:
            prediction = model.predict(batch, products)
            return extract(batch, prediction), int(prediction.extrapolating.sum())

        copied = replace(self, source=self.source.as_written(set(keep) - set(model.columns)))
        for result, count in copied.map("Predicting", [*model.columns, *keep], roles, work):
            beyond += count
            yield result
        if beyond >= max(20, self.source.n_rows / 5):
            # The text is constant so that Python shows it once.
            warn(
                "Over a fifth of these rows lie further out than the calibration rows did, so their coverage is not "
                "guaranteed. Call calibrate() on rows like them or, if they come later in time, fit with order_by.",
                ExtrapolationWarning,
            )

    def labelled(self, stage: str, columns: Sequence[str], roles: Roles, work: Callable[[Batch], T]) -> Iterator[T]:
        """As `map`, on the rows that have a target."""

        def counted(batch: Batch) -> list[tuple[T, int]]:
            return [(work(usable), len(usable))] if len(usable := batch.usable()) else []

        used = 0
        for results in self.map(stage, columns, roles, counted):
            for result, count in results:
                used += count
                yield result
        check_labelled(used, self.source.n_rows - used)
