"""Trying a model on the calibration rows of its split."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from scalerfm._encoding import Split, TrainingTable
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._shards import BLOCK_ROWS, Shards, uniform

_SPARSE_SHARE = 1 / 12  # arbitrary: fewer rows of a block than this cannot keep the threads busy


class _Fitted(Protocol):
    """A model, or one of its heads."""

    @property
    def kernel(self) -> str: ...

    @property
    def posterior_name(self) -> str | None: ...


M = TypeVar("M", bound=_Fitted, covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class HeldOut(Generic[M]):
    table: TrainingTable
    split: Split
    model: M
    batches: Shards[Batch]  # of the calibration rows
    n_rows: int  # about
    context: Context  # with the model's own kernel

    @classmethod
    def of(cls, table: TrainingTable, split: Split, model: Any, context: Context) -> Self:
        """A window in time may hold more rows than the cap, and is then sampled."""
        n_rows = table.splitter.calibration_rows(split)
        cap = table.splitter.options.max_calibration_rows
        share = min(cap / n_rows, 1) if cap and split.by_time else 1.0
        seed = context.seed("window")

        def calibration_rows(batch: Batch) -> Batch:
            return batch.where(split.calibrates(batch) & (uniform(batch.position, seed) < share))

        batches = table.batches.map_on_threads(calibration_rows).cache()
        return cls(
            table, split, model, batches, round(share * n_rows), context.with_kernel(model.kernel)
        )

    def sampled(self, share: float) -> Self:
        seed = self.context.seed("held-out sample")
        batches = self.batches.map(lambda batch: batch.where(uniform(batch.position, seed) < share))
        return replace(self, batches=batches, n_rows=round(min(share, 1) * self.n_rows))

    def scores(self, score: Callable[[Batch], T], stage: str = "Calibrating") -> Iterator[T]:
        products = self.context.products
        share = self.table.splitter.calibration_rows(self.split) / self.table.n_rows
        sparse = (
            share < _SPARSE_SHARE and self.model.posterior_name == "vecchia" and products.on_host
        )

        def score_any(batch: Batch) -> T | None:
            return score(batch) if len(batch) else None

        with self.context.progress.over(stage, self.batches) as batches:
            if not products.on_host and not batches.runner.remote:
                yield from filter(None, map(score_any, joined_batches(batches)))
                return
            scored = batches.map_on_threads(score_any) if sparse else batches.map(score_any)
            yield from filter(None, scored)


def joined_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Up to a block's rows at a time, since a batch costs the same calls and launches at any size."""
    group: list[Batch] = []
    for batch in batches:
        full = sum(map(len, group)) + len(batch) > BLOCK_ROWS
        if group and (full or _types(batch) != _types(group[0])):
            yield _concatenated(group)
            group = []
        group.append(batch)
    yield _concatenated(group)


def _types(batch: Batch) -> tuple[pa.Schema, pa.DataType | None]:
    return batch.columns.schema, None if batch.by is None else batch.by.type


def _concatenated(batches: list[Batch]) -> Batch:
    def joined(name: str) -> Any:
        first, *_ = parts = [getattr(batch, name) for batch in batches]
        if first is None:
            return None
        if isinstance(first, np.ndarray):
            return np.concatenate(parts)
        if isinstance(first, pa.Table):
            return pa.concat_tables(parts)
        return pa.concat_tables(pa.table([part], [name]) for part in parts)[name]

    return Batch(*(joined(field.name) for field in fields(Batch)))
