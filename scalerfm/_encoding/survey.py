"""The first looks at a table: how to encode each column, the target's scale, and its rows' kinds."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from scalerfm._encoding.counts import CountTarget
from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.extremes import with_masses
from scalerfm._encoding.missing import lacking
from scalerfm._encoding.outliers import with_fences
from scalerfm._encoding.sketch import Sketch, row_keys
from scalerfm._encoding.splits import Split
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.target import Target
from scalerfm._encoding.targets import AnyTarget, ClassTarget
from scalerfm._encoding.vector import Vector
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array


class Survey(NamedTuple):
    encoder: Encoder  # as yet without target means
    sketch: Sketch
    lacking: Array  # for each column, the rows that lack a value which the encoder knows

    @classmethod
    def of(cls, table: TrainingTable, split: Split, context: Context) -> Self:
        """Two passes. The encoder is fitted without the calibration rows."""
        encoder = table.fit_encoder(split, context)

        def inspect(batch: Batch) -> tuple[Sketch, Array]:
            for column in encoder.columns:
                if isinstance(column, Vector) and column.outputs:
                    column.read(batch)  # so that a bad row stops the fit now
            counts = [lacking(column, batch).sum() for column in encoder.columns]
            return Sketch.of(row_keys(encoder, batch)), np.array(counts)

        sketch, counts = table.batches.reduce_on_threads(
            inspect, lambda a, b: (a[0] + b[0], a[1] + b[1])
        )
        return cls(encoder, sketch, counts)


def fit_target(table: TrainingTable, split: Split, encoder: Encoder, context: Context) -> AnyTarget:
    """Its fences and its scale, from the rows that do not calibrate."""
    target = table.target
    if isinstance(target, ClassTarget):
        return target
    if isinstance(target, CountTarget):
        return target.fit(table.targets.map(split.without_calibration_rows))
    if isinstance(target, Target):
        return _fitted(target, table, split, encoder, context)
    outputs = []
    for place, name in enumerate(target.names):
        own = table.having(place)
        if not own.targets.map(split.without_calibration_rows).reduce(len):
            raise ValueError(f"Too few rows have a value for the output {name!r}. Leave it out.")
        outputs.append(_fitted(target.outputs[place], own, split, encoder, context))
    return replace(target, outputs=tuple(outputs))


def _fitted(
    target: Target, table: TrainingTable, split: Split, encoder: Encoder, context: Context
) -> Target:
    targets = table.targets.map(split.without_calibration_rows)
    if table.options.tame_outliers:
        seed = context.seed("scales")
        n_rows = table.n_rows - table.splitter.calibration_rows(split)
        batches = table.batches.map(split.without_calibration_rows)
        target = with_fences(target, encoder, batches, targets, n_rows, seed)
    target = with_masses(target.fit(targets), targets)
    return target if table.options.detail.least_rows == 1 else target.with_round_fences()
