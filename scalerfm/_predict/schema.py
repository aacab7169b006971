"""What a fitted model remembers of its table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from scalerfm._encoding import Category, Encoder, Target, TrainingTable
from scalerfm._metric import Metric, Solve
from scalerfm._runtime import Workspace
from scalerfm._tables import Source, listed, open_source
from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class Schema:
    encoder: Encoder
    target: Target
    target_name: str | None
    named: bool  # whether the training data had column names
    array_columns: tuple[str, ...]  # what the columns of an array are taken to be
    feature_matrix: Array
    importances: Array  # of each input column
    solves: tuple[Solve, ...]  # of the rounds
    n_rows: int  # the position at which added rows begin
    mean_weight: float

    @classmethod
    def of(cls, job: TrainingTable, encoder: Encoder, target: Target, metric: Metric) -> Self:
        importance = dict.fromkeys(encoder.inputs, 0.0)
        for (_, inputs), sensitivity in zip(encoder.outputs, metric.sensitivity.tolist(), strict=True):
            for name in inputs:
                importance[name] += max(sensitivity, 0) / len(inputs)
        shares = np.array(list(importance.values())) / (sum(importance.values()) or 1)
        source, target_name = job.source, job.roles.y if isinstance(job.roles.y, str) else None
        columns = tuple(job.features) if source.named else source.names
        learned = metric.matrix.numpy(), shares, metric.solves
        return cls(encoder, target, target_name, source.named, columns, *learned, source.n_rows, job.mean_weight)

    def open(self, data: Any, estimator: str, workspace: Workspace) -> Source:
        """Match columns by name, or by position where one side has no names."""
        source = open_source(data, workspace)
        if not source.named or not (self.named or set(self.encoder.inputs) <= set(source.names)):
            if len(source.names) != len(self.array_columns):
                raise ValueError(
                    f"X has {len(source.names)} features, but {estimator} is expecting {len(self.array_columns)} "
                    f"features as input. Give these, in order: {listed(self.array_columns)}."
                )
            source = source.renamed(self.array_columns)
        if source.n_rows == 0:
            raise ValueError("The data has no rows. Check the table, and any filter on it.")
        source.require(self.encoder.inputs, "prediction")
        return source.with_labels([column.name for column in self.encoder.columns if isinstance(column, Category)])
