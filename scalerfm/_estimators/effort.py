"""What each `effort` makes of the parameters that are left at "auto"."""

from typing import Any

EFFORTS = ("fast", "balanced", "best")

# docs/benchmarks.md measures the three as wholes. No single value was tuned.
_BY_EFFORT: dict[str, tuple[Any, Any, Any]] = {
    "n_rounds": (2, 5, 8),
    "n_centres": (500, 2_000, 4_000),
    "n_neighbours": (32, 64, 96),
    "max_round_rows": (8_000, 20_000, 50_000),
    "max_global_rows": (30_000, 100_000, 300_000),
    "max_refine_rows": (100_000, 250_000, 5_000_000),
    "max_tuning_rows": (8_000, 20_000, 40_000),
    "max_calibration_rows": (20_000, 50_000, 100_000),
}


def with_effort(parameters: dict[str, Any]) -> dict[str, Any]:
    column = EFFORTS.index(parameters["effort"])
    return parameters | {name: _BY_EFFORT[name][column] for name in left_at_auto(parameters)}


def left_at_auto(parameters: dict[str, Any]) -> frozenset[str]:
    """Of those that `effort` sets."""
    given = ((name, parameters.get(name)) for name in _BY_EFFORT)
    return frozenset(name for name, value in given if isinstance(value, str) and value == "auto")
