"""What a fitted model remembers of its table."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from scalerfm._encoding import (
    AnyColumn,
    Encoder,
    Number,
    Target,
    Timestamp,
    Training,
    TrainingTable,
)
from scalerfm._metric import Metric, Solve
from scalerfm._runtime import Workspace
from scalerfm._tables import Kind, Roles, Source, listed, open_source
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows, sample

SAMPLED_ROWS = 1_024  # arbitrary: a mean over them errs by 0.03 sd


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
    spellings: dict[str, str]  # of the columns that held numbers or dates, for reading later text
    sample: Rows | None  # of the training rows, encoded and without targets. None before format 4
    groups_name: str | None
    order_by: tuple[str, ...]

    @classmethod
    def of(
        cls,
        table: TrainingTable,
        encoder: Encoder,
        target: Target,
        metric: Metric,
        training: Training,
        seed: int,
    ) -> Self:
        source = table.source
        sampled = moved(sample(training.everything, SAMPLED_ROWS, seed), HOST)
        return cls(
            encoder=encoder,
            target=target,
            target_name=table.roles.y if isinstance(table.roles.y, str) else None,
            named=source.named,
            array_columns=tuple(table.features) if source.named else source.names,
            feature_matrix=metric.matrix.numpy(),
            importances=_importances(encoder, metric),
            solves=metric.solves,
            n_rows=source.n_rows,
            mean_weight=table.mean_weight,
            spellings=table.spellings,
            sample=replace(sampled, y=torch.zeros_like(sampled.weight)),
            groups_name=table.roles.groups if isinstance(table.roles.groups, str) else None,
            order_by=table.roles.order_by,
        )

    def open(self, data: Any, estimator: str, workspace: Workspace) -> Source:
        """Later data, whose text is read by the types and the spellings of the fit."""
        source = self._matched(open_source(data, workspace), estimator)
        source.require(self.encoder.inputs, "prediction")
        kinds = {column.name: self._kind(column) for column in self.encoder.columns}
        return source.as_fitted(kinds, self.spellings)

    def with_noise(self, roles: Roles, source: Source) -> Roles:
        """Rows state their noise in the column of the fit, unless they are told otherwise."""
        known = self.encoder.known_noise
        if known is None and roles.noise_variance is not None:
            raise ValueError(
                "noise_variance was given, but the model was fitted without it. Give it to fit too."
            )
        if known is None or roles.noise_variance is not None or known.name not in source.names:
            return roles
        return replace(roles, noise_variance=known.name)

    def _matched(self, source: Source, estimator: str) -> Source:
        """Columns go by name, or by position where one side has no names."""
        inputs = self.encoder.inputs
        if source.named and (self.named or set(inputs) <= set(source.names)):
            return source.spelt_like(
                inputs if self.target_name is None else [*inputs, self.target_name]
            )
        if len(source.names) != len(self.array_columns):
            raise ValueError(
                f"X has {len(source.names)} features, but {estimator} is expecting "
                f"{len(self.array_columns)} features as input. "
                f"Give these, in order: {listed(self.array_columns)}."
            )
        return source.renamed(self.array_columns)

    def _kind(self, column: AnyColumn) -> Kind:
        if isinstance(column, Timestamp):
            return Kind.INSTANT
        if isinstance(column, Number) and column.outputs:
            return Kind.NUMBER
        return Kind.LABEL if column.name in self.spellings else Kind.TEXT


def _importances(encoder: Encoder, metric: Metric) -> Array:
    """Each input column's share of the sensitivity. A pair's coordinate counts half for each."""
    importance = dict.fromkeys(encoder.inputs, 0.0)
    for (_, inputs), sensitivity in zip(encoder.outputs, metric.sensitivity.tolist(), strict=True):
        for name in inputs:
            importance[name] += max(sensitivity, 0) / len(inputs)
    total = sum(importance.values()) or 1
    return np.array([each / total for each in importance.values()])
