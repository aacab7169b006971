"""What a fitted model remembers of its table."""

from collections.abc import Sequence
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
from scalerfm._setup.background import centroids, stratified
from scalerfm._tables import Kind, Roles, Source, listed, open_source
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows, sample, take

_SURVEYED_ROWS = 1 << 18  # arbitrary: of the training table, from which `Schema.sample` is drawn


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
    sample: (
        Rows | None
    )  # weighted, encoded rows or centroids, without targets. None before format 4
    groups_name: str | None
    order_by: tuple[str, ...]
    weight_name: str | None  # None before format 6
    exposure: str | bool  # its column or, if it had none, whether the fit was given any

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
        exposure = table.roles.exposure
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
            sample=_sample(training, encoder, target, seed)
            if training.least_rows == 1
            else centroids(training, metric.embedding, encoder.known_noise is None, seed),
            groups_name=_column_name(table.roles.groups, "groups"),
            order_by=table.roles.order_by,
            weight_name=_column_name(table.roles.sample_weight, "sample_weight"),
            exposure=_column_name(exposure, "exposure") or exposure is not None,
        )

    @classmethod
    def shared_by(cls, outputs: Sequence[Self]) -> Self:
        """Of the features alone, with the outputs' mean metric and importances."""
        first = outputs[0]
        return replace(
            first,
            encoder=replace(first.encoder, trend=None),
            target_name=None,
            feature_matrix=np.mean([each.feature_matrix for each in outputs], 0),
            importances=np.mean([each.importances for each in outputs], 0),
            spellings={name: own for each in outputs for name, own in each.spellings.items()},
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
                "noise_variance was given, but the model was fitted without it. Pass it to fit() too."
            )
        if known is None or roles.noise_variance is not None or known.name not in source.names:
            return roles
        return replace(roles, noise_variance=known.name)

    @property
    def exposure_name(self) -> str | None:
        return self.exposure if isinstance(self.exposure, str) else None

    def with_exposure(self, roles: Roles, source: Source) -> Roles:
        """Rows have their exposure in the column of the fit, unless they are told otherwise."""
        has_column = self.exposure_name in (*source.names, *source.table.index)
        if roles.exposure is not None or not has_column:
            return roles
        return replace(roles, exposure=self.exposure_name)

    def with_weights(self, roles: Roles, source: Source) -> Roles:
        """Rows have their weights in the column of the fit, unless they are told otherwise."""
        has_column = self.weight_name in (*source.names, *source.table.index)
        if roles.sample_weight is not None or not has_column:
            return roles
        return replace(roles, sample_weight=self.weight_name)

    def _matched(self, source: Source, estimator: str) -> Source:
        """Columns go by name, or by position where one side has no names."""
        inputs = self.encoder.inputs
        if source.named and (self.named or set(inputs) <= set(source.names)):
            roles = self.target_name, self.weight_name, self.groups_name, self.exposure_name
            return source.spelt_like([*inputs, *filter(None, roles)])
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


def _sample(training: Training, encoder: Encoder, target: Target, seed: int) -> Rows:
    """Stratified by the target, so that rare rows with a large effect have their share of the weight."""
    without_coordinates = training.everything.map(lambda rows: rows.at(rows.x[:, :0]))
    surveyed = sample(without_coordinates, _SURVEYED_ROWS, seed)
    device = surveyed.device
    surveyed = moved(surveyed, HOST)
    # With known noise, the weights are precisions and not frequencies.
    frequencies = surveyed.weight.numpy() if encoder.known_noise is None else np.ones(len(surveyed))
    targets = target.restore((surveyed.y + surveyed.baseline).numpy())
    chosen, weight = map(torch.from_numpy, stratified(frequencies, targets))
    found, places = moved(take(training.everything, surveyed.position[chosen].to(device)), HOST)
    return replace(found[places], y=torch.zeros_like(weight), weight=weight)


def _column_name(given: object, role: str) -> str | None:
    """None for values, and for the column that a Dask Series has become."""
    return given if isinstance(given, str) and given != f"__{role}__" else None


def _importances(encoder: Encoder, metric: Metric) -> Array:
    """Each input column's share of the sensitivity. A pair's coordinate counts half for each."""
    importance = dict.fromkeys(encoder.inputs, 0.0)
    for (_, inputs), sensitivity in zip(encoder.outputs, metric.sensitivity.tolist(), strict=True):
        for name in inputs:
            importance[name] += max(sensitivity, 0) / len(inputs)
    total = sum(importance.values()) or 1
    return np.array([each / total for each in importance.values()])
