"""What each parameter may be."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scalerfm._encoding import LIKELIHOODS, TRANSFORMS
from scalerfm._estimators.class_weights import is_class_weight
from scalerfm._estimators.durations import span
from scalerfm._estimators.effort import EFFORTS, with_effort
from scalerfm._metric import check_matrix
from scalerfm._runtime import parse_size
from scalerfm_solvers._kernels import BACKENDS, KERNELS
from scalerfm_solvers._linear import PRECONDITIONERS


class _Rule(NamedTuple):
    holds: Callable[[Any], bool]
    expected: str


def _is_count(value: Any, least: int) -> bool:
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )


def _is_positive(value: Any, below: float = math.inf) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < below


def _is_zero(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value == 0


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _are_bounds(bounds: Any) -> bool:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        return False
    low = -math.inf if bounds[0] is None else bounds[0]
    high = math.inf if bounds[1] is None else bounds[1]
    return (
        isinstance(low, numbers.Real)
        and isinstance(high, numbers.Real)
        and float(low) < float(high)
    )


def _one_of(*choices: str | None) -> _Rule:
    return _Rule(
        lambda value: isinstance(value, str | None) and value in choices, f"one of {choices}"
    )


def _count(least: int) -> _Rule:
    return _Rule(lambda value: _is_count(value, least), f"a whole number, {least} or more")


def _at_most(most: int) -> _Rule:
    return _Rule(lambda value: value <= most, f"at most {most:,}")


_FLAG = _Rule(lambda value: isinstance(value, bool | np.bool_), "True or False")
_FOLDER = _Rule(
    lambda value: isinstance(value, str | os.PathLike | None), "None or a folder's path"
)
_CAP = _Rule(
    lambda value: value is None or _is_count(value, 1),
    "a positive whole number, or None for no cap",
)
_AUTO_OR_POSITIVE = _Rule(
    lambda value: _is_auto(value) or _is_positive(value), "'auto' or a positive number"
)
_SHARE = _Rule(
    lambda value: _is_auto(value) or _is_zero(value) or _is_positive(value, below=1),
    "'auto', or at least 0 and below 1",
)
_BOUNDS = _Rule(
    lambda value: value is None or _are_bounds(value),
    "None or (low, high), where either may be None",
)
_HORIZON = _Rule(
    lambda value: value is None or _is_positive(span(value)),
    "a positive number or timedelta, or text such as '12h' or '7d'. Write months and years in days",
)
_EFFORT = _one_of(*EFFORTS)
_MATRIX_NAME = _one_of("full", "diagonal", "identity")

_RULES = {
    "tame_outliers": [_FLAG],
    "class_weight": [
        _Rule(is_class_weight, "None, 'balanced', or a dict from labels to positive weights")
    ],
    "trees": [_Rule(lambda value: _is_auto(value) or _FLAG.holds(value), "'auto', True or False")],
    "likelihood": [_one_of(*LIKELIHOODS)],
    "kernel": [_one_of("auto", *KERNELS)],
    "solver": [_one_of("auto", "direct", "nystrom", "cg", "eigenpro", "falkon")],
    "preconditioner": [_one_of("auto", *PRECONDITIONERS)],
    "posterior": [_one_of("auto", "exact", "nystrom", "vecchia")],
    "variance": [_one_of("auto", "solve", "bound")],
    "refine": [_FLAG],
    "keep_rows": [_FLAG],
    "noise": [_one_of("varying", "constant")],
    "calibration": [_one_of("sharp", "sharp-gp", "scaled", "residual", None)],
    "calibration_fraction": [_SHARE],
    "horizon": [_HORIZON],
    "target_transform": [_one_of(*TRANSFORMS)],
    "target_bounds": [_BOUNDS],
    "n_rounds": [_count(0)],
    "select_round": [_FLAG],
    "lengthscale": [_AUTO_OR_POSITIVE],
    "ridge": [_AUTO_OR_POSITIVE],
    "metric_ridge": [_Rule(lambda value: _is_zero(value) or _is_positive(value), "0 or more")],
    "centre_gradients": [_FLAG],
    "n_centres": [_count(1), _at_most(50_000)],  # whose matrices take 160 GB
    "n_neighbours": [_count(1), _at_most(1_024)],  # at 4,096 times the default's cost
    "tolerance": [_Rule(lambda value: _is_positive(value, below=1), "a number between 0 and 1")],
    "max_steps": [_count(1)],
    "max_round_rows": [_CAP],
    "max_global_rows": [_CAP],
    "max_refine_rows": [_CAP],
    "max_tuning_rows": [_CAP],
    "max_calibration_rows": [_CAP],
    "backend": [_one_of(*BACKENDS)],
    "scratch_dir": [_FOLDER],
    "checkpoint_dir": [_FOLDER],
}
_UNSET = _Rule(lambda value: value is None, "None")
_FOR_COUNTS = {
    "target_transform": _UNSET,
    "target_bounds": _UNSET,
    "noise": _Rule(lambda value: value == "varying", "'varying'"),
    "calibration": _one_of("sharp", None),
}


def worker_seconds(timeout: Any) -> float:
    """From `worker_timeout`."""
    seconds = math.inf if timeout is None else span(timeout)
    if seconds is None or not seconds >= 0 or isinstance(timeout, bool):
        expected = "seconds, a timedelta, text such as '10m' or '2h', or None to wait for ever"
        raise ValueError(f"worker_timeout={timeout!r} is not valid. It must be {expected}.")
    return seconds


def checked(parameters: dict[str, Any]) -> dict[str, Any]:
    """With the effort's values filled in. Columns and devices are checked where they are known."""

    def refuse(name: str, expected: str) -> ValueError:
        return ValueError(f"{name}={parameters[name]!r} is not valid. It must be {expected}.")

    if not _EFFORT.holds(parameters["effort"]):
        raise refuse("effort", _EFFORT.expected)
    parameters = with_effort(parameters)
    for name, value in parameters.items():
        for rule in _RULES.get(name, []):
            if not rule.holds(value):
                raise refuse(name, rule.expected)

    matrix = parameters["feature_matrix"]
    if not isinstance(matrix, str | None):
        check_matrix(matrix)
    elif not _MATRIX_NAME.holds(matrix):
        raise refuse("feature_matrix", _MATRIX_NAME.expected)
    parse_size(parameters["memory_limit"])

    if parameters.get("variance", "auto") != "auto" and parameters["posterior"] != "exact":
        raise refuse("variance", "'auto', unless posterior='exact'")
    if parameters.get("trees") is True and parameters.get("posterior") in ("exact", "nystrom"):
        raise refuse("trees", "'auto' or False, unless the posterior is 'auto' or 'vecchia'")
    if (likelihood := parameters.get("likelihood", "gaussian")) != "gaussian":
        for name, rule in _FOR_COUNTS.items():
            if not rule.holds(parameters[name]):
                reason = "which has its own log link and distribution"
                raise refuse(name, f"{rule.expected} under likelihood={likelihood!r}, {reason}")
    if not parameters.get("keep_rows", True):
        if parameters.get("posterior") in ("exact", "vecchia"):
            raise refuse(
                "posterior", "'auto' or 'nystrom' if keep_rows=False: the others hold rows"
            )
        if parameters.get("calibration") == "sharp-gp":
            raise refuse(
                "calibration", "another if keep_rows=False, since it needs each row's neighbours"
            )
    if parameters.get("horizon") is not None and (
        parameters["order_by"] is None or not len(parameters["order_by"])
    ):
        raise refuse("horizon", "None, unless order_by names the time")
    return parameters
