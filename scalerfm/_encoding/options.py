"""What the user says of the table's columns, and the numbers by which long lists are encoded."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DirectionOptions:
    """The network that finds a long list's useful directions. Only its leading gradients are kept."""

    most_rows: int = 100_000  # in its sample,
    most_values: int = 1 << 26  # which takes at most 270 MB
    least_rows: int = 200  # a tenth of fewer could not choose a step
    watched_share: float = 0.1  # of the sample, which chooses the step to keep
    units: int = 64  # eight times the directions that are kept
    steps: int = 1_500  # four passes over the largest sample,
    batch: int = 256  # in batches of this many rows
    checks: int = 30  # of the watched rows' loss, since a short sample is overfitted early
    rate: float = 0.01  # Adam's, for inputs of unit length
    decay: float = 20.0  # on the weights, over the sample's rows, so that it fades as they grow
    leading: int = 8  # directions that are kept, beside the principal ones
    most_stretch: float = 30  # of a direction with little variance, whose noise is stretched too


@dataclass(frozen=True)
class Detail:
    """How much of the table an encoding may remember. By default, all that helps."""

    least_rows: int = 1  # behind each level, and each number that is stored
    most_levels: int | None = None  # of all the categories together
    most_means: int | None = None  # target means, of all the levels and their pairs together


@dataclass(frozen=True)
class EncodingOptions:
    features: Sequence[str | int] | None
    categorical_features: str | Sequence[str | int] | None
    tame_outliers: bool
    target_transform: str | None
    target_bounds: tuple[float | None, float | None]
    directions: DirectionOptions = DirectionOptions()
    likelihood: str = "gaussian"
    detail: Detail = Detail()
