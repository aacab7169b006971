"""The first look at a table: the scale of its target, and how to encode each column."""

from typing import NamedTuple, Self

from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.splits import Split
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.target import Target
from scalerfm._runtime import Context


class Survey(NamedTuple):
    target: Target
    encoder: Encoder  # as yet without target means

    @classmethod
    def of(cls, table: TrainingTable, split: Split, context: Context) -> Self:
        """From the rows that do not calibrate."""
        targets = table.targets.map(split.without_calibration_rows)
        target = table.target
        if table.options.tame_outliers:
            n_rows = table.n_rows - table.splitter.calibration_rows(split)
            target = target.fenced(targets, n_rows, context.seed("scales"))
        return cls(target.fit(targets), table.fit_encoder(split, context))
