"""Which of a table's columns are the inputs."""

from typing import Any

import numpy as np

from scalerfm._tables import Kind, Roles, Source

_MOST_FEATURES = 5_000  # arbitrary


def choose_features(
    source: Source,
    roles: Roles,
    features: Any,
    categorical: Any,
) -> tuple[list[str], list[str]]:
    """The names of the features, and of the columns that were declared to hold codes."""
    if features is None:
        features = [name for name in source.names if name not in roles.names]
    names = _names(source, features, "features")
    if not names:
        raise ValueError(
            f"Found 0 feature(s) (shape=({source.n_rows}, 0)) while a minimum of 1 is required. "
            "Give a column other than the target."
        )
    if len(names) > _MOST_FEATURES:
        raise ValueError(
            f"There are {len(names):,} features, and the limit is {_MOST_FEATURES:,}. Choose some with `features`."
        )
    for target in filter(names.__contains__, roles.target_names):
        raise ValueError(f"The target {target!r} is among the features. Remove it from `features`.")
    undeclared = categorical is None or (isinstance(categorical, str) and categorical == "auto")
    return names, [] if undeclared else _names(source, categorical, "categorical_features")


def expecting_features(
    source: Source,
    roles: Roles,
    features: list[str],
    categorical: list[str],
) -> Source:
    """The source, ready to read its text. A column's role comes first, then its declaration."""
    return roles.expected_of(source).with_labels(categorical).expecting(Kind.ANY, features)


def _names(source: Source, given: Any, parameter: str) -> list[str]:
    """Column names, from names or from positions."""
    names = []
    width = len(source.names)
    for item in [given] if isinstance(given, str) else given:
        if isinstance(item, str):
            names.append(str(item))
        elif (
            isinstance(item, int | np.integer) and not isinstance(item, bool) and 0 <= item < width
        ):
            names.append(source.names[item])
        else:
            raise ValueError(
                f"{parameter} holds {item!r}. Give column names, or positions from 0 to {width - 1}."
            )
    source.require(names, parameter)
    return list(dict.fromkeys(names))
