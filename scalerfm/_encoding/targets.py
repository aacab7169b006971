"""Targets that are not one number. They answer as `Target` does wherever rows are encoded."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from scalerfm._encoding.counts import CountTarget
from scalerfm._encoding.target import Target
from scalerfm._encoding.unscaled import UnscaledTarget
from scalerfm._tables import Batch, Classes
from scalerfm_solvers._machine import Array

_MOST_RESPONSES = 8  # arbitrary: each adds a coordinate for every large category


@dataclass(frozen=True)
class SeveralTargets:
    """y is (n, t), and each output has its own scale and fences."""

    names: tuple[str, ...]
    outputs: tuple[Target, ...]

    def check(self, batch: Batch) -> Batch:
        for place, target in enumerate(self.outputs):
            target.check(batch.output(place))
        return batch

    def blanked(self, batch: Batch) -> Batch:
        outputs = enumerate(self.outputs)
        ys = [target.blanked(batch.output(place)).y for place, target in outputs]
        return replace(batch, y=np.stack(ys, 1))

    def plausible(self, batch: Batch) -> Batch:
        """An absurd output counts as missing, so that the row still teaches the others."""
        absurd = [target.absurd(y) for target, y in zip(self.outputs, batch.y.T, strict=True)]
        return replace(batch, y=np.where(np.stack(absurd, 1), np.nan, batch.y)).usable()

    def standardise(self, y: Array) -> Array:
        pairs = zip(self.outputs, y.T, strict=True)
        return np.stack([target.standardise(own) for target, own in pairs], 1)

    @property
    def response_names(self) -> tuple[str, ...]:
        return self.names[:_MOST_RESPONSES]

    def responses(self, standardised: Batch) -> Batch:
        return standardised


@dataclass(frozen=True)
class ClassTarget(UnscaledTarget):
    """y is the place of each row's class."""

    classes: Classes

    def check(self, batch: Batch) -> Batch:
        return batch

    @property
    def response_names(self) -> tuple[str, ...]:
        return tuple(
            f"class {self.classes.labels[place]}" for place in self._ranked[:_MOST_RESPONSES]
        )

    def responses(self, batch: Batch) -> Batch:
        """The standardised indicators of the classes, commonest first. The last one is implied."""
        shares = np.array(self.classes.counts)[self._ranked] / sum(self.classes.counts)
        indicators = batch.y[:, None] == self._ranked
        return replace(batch, y=(indicators - shares) / np.sqrt(shares * (1 - shares)))

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.array(self.classes.values).type

    @property
    def _ranked(self) -> Array:
        return np.argsort(-np.array(self.classes.counts), kind="stable")[:-1][: 8 * _MOST_RESPONSES]


AnyTarget = Target | SeveralTargets | ClassTarget | CountTarget
