"""What the user says of the table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class EncodingOptions:
    features: Sequence[str | int] | None
    categorical_features: str | Sequence[str | int] | None
    tame_outliers: bool
    target_transform: str | None
    target_bounds: tuple[float | None, float | None]
