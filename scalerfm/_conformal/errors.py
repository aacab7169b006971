"""A sample of the calibration rows' errors, with what tells which rows may share one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import uniform

_MOST_ROWS = 1 << 15  # arbitrary. With 16 columns they take 3 MB


@dataclass(frozen=True)
class Traits:
    """Of n rows."""

    position: Array
    group: Array  # the position, when there are no groups
    time: Array  # zero without a time axis
    numbers: dict[str, Array]  # by column, in float32, with -inf for null
    labels: dict[str, Array]  # by column, as int32 hashes

    def at(self, rows: Array) -> Self:
        return replace(
            self,
            position=self.position[rows],
            group=self.group[rows],
            time=self.time[rows],
            numbers={name: values[rows] for name, values in self.numbers.items()},
            labels={name: values[rows] for name, values in self.labels.items()},
        )

    def then(self, other: "Traits") -> "Traits":
        """With the columns that both have: cross-fitted models may choose different ones."""

        def joined(a: dict[str, Array], b: dict[str, Array]) -> dict[str, Array]:
            return {name: np.concatenate([a[name], b[name]]) for name in a if name in b}

        return Traits(
            np.concatenate([self.position, other.position]),
            np.concatenate([self.group, other.group]),
            np.concatenate([self.time, other.time]),
            joined(self.numbers, other.numbers),
            joined(self.labels, other.labels),
        )


@dataclass(frozen=True)
class Errors:
    z: Array  # the residual over the uncalibrated std
    std: Array
    traits: Traits
    # From 0 to 1: how much each z² says of the error's size, where that differs. One event in a row
    # that expected next to none has a huge z, and says little.
    reliability: Array | None = None

    @property
    def tempered(self) -> Array:
        """|z|, with z² drawn towards 1 as far as it is unreliable."""
        if self.reliability is None:
            return np.abs(self.z)
        return np.asarray(np.sqrt(1 + self.reliability * (self.z**2 - 1)))

    @property
    def std_scale(self) -> float:
        """The factor on the std that these rows ask for."""
        return float(np.sqrt(np.square(self.tempered).mean()))

    @property
    def grouped(self) -> bool:
        return not np.array_equal(self.traits.group, self.traits.position)

    @property
    def timed(self) -> bool:
        return bool(self.traits.time.any())

    def at(self, rows: Array) -> "Errors":
        reliability = None if self.reliability is None else self.reliability[rows]
        return Errors(self.z[rows], self.std[rows], self.traits.at(rows), reliability)

    def then(self, other: "Errors") -> "Errors":
        z = np.concatenate([self.z, other.z])
        std = np.concatenate([self.std, other.std])
        reliability = None
        if self.reliability is not None:
            reliability = np.r_[self.reliability, other.reliability]
        return Errors(z, std, self.traits.then(other.traits), reliability)

    def sampled_with(self, other: "Errors | None") -> "Errors":
        """In a random order, which does not depend on how the rows came in blocks."""
        both = self if other is None else self.then(other)
        return both.at(uniform(both.traits.position, seed=0).argsort()[:_MOST_ROWS])
