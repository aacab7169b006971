"""From an estimator's parameters to each stage's options."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from scalerfm._encoding import LEAST_ROWS, Detail, EncodingOptions, SplitOptions
from scalerfm._estimators.durations import seconds, span
from scalerfm._estimators.effort import left_at_auto
from scalerfm._estimators.validation import checked
from scalerfm._metric import MetricOptions, RefinementOptions, ScaleOptions, SolverOptions
from scalerfm._posteriors import CentroidOptions, PosteriorOptions
from scalerfm._runtime import parse_size
from scalerfm._setup import CheckpointOptions, FitOptions, SpreadOptions
from scalerfm._trees import TreeOptions

# These say where and how a fit runs, so they may change when it resumes.
_EXECUTION = (
    "backend",
    "device",
    "memory_limit",
    "client",
    "scratch_dir",
    "checkpoint_dir",
    "storage_options",
    "worker_timeout",
    "n_jobs",
    "verbose",
)
# What a point model has in place of the parameters that it lacks.
_OF_A_POINT_MODEL = {
    "likelihood": "gaussian",
    "noise": "constant",
    "calibration": None,
    "order_by": None,
    "horizon": None,
    "target_transform": None,
    "target_bounds": None,
    "max_calibration_rows": None,
    "keep_rows": True,
}
# And a classifier.
_OF_A_CLASSIFIER = _OF_A_POINT_MODEL | {
    "calibration": "scaled",
    "posterior": "vecchia",
    "variance": "auto",
    "solver": "auto",
    "preconditioner": "auto",
    "select_round": True,
    "lengthscale": "auto",
    "ridge": "auto",
    "metric_ridge": 0.01,
    "centre_gradients": False,
}
# These bound the size of a model without rows, at 150 bytes a level, 12 a mean and 28 a node: 8 MB.
_WITHOUT_ROWS = Detail(LEAST_ROWS, most_levels=10_000, most_means=80_000)
_MOST_NODES = 160_000  # for the mean, and a quarter as many again for the quantiles


def fit_options(parameters: dict[str, Any], estimator: str) -> FitOptions:
    """From `get_params`, with a number for `random_state`."""
    left_open = left_at_auto(parameters)
    parameters = checked(parameters)
    classifies = "class_weight" in parameters
    given = SimpleNamespace(**(_OF_A_CLASSIFIER if classifies else _OF_A_POINT_MODEL) | parameters)
    if classifies and not given.keep_rows:
        given.posterior = "auto"
    metric = _metric(given, left_open)
    low, high = given.target_bounds or (None, None)
    bounds = _float_or_none(low), _float_or_none(high)

    checkpoint = None
    if given.checkpoint_dir is not None:
        of_the_model = {name: value for name, value in parameters.items() if name not in _EXECUTION}
        checkpoint = CheckpointOptions(
            given.checkpoint_dir, {"estimator": estimator} | of_the_model
        )

    return FitOptions(
        encoding=EncodingOptions(
            features=given.features,
            categorical_features=given.categorical_features,
            tame_outliers=bool(given.tame_outliers),
            target_transform=given.target_transform,
            target_bounds=bounds,
            likelihood=given.likelihood,
            detail=Detail() if given.keep_rows else _WITHOUT_ROWS,
        ),
        split=replace(_split(given), spares_classes=classifies),
        metric=metric,
        posterior=_posterior(given, metric, left_open) if "posterior" in vars(given) else None,
        spread=SpreadOptions(
            given.noise == "varying", quantiles=given.calibration or "scaled", effort=given.effort
        ),
        calibration_share=0
        if given.calibration is None
        else _float_or_none(given.calibration_fraction),
        checkpoint=checkpoint,
    )


def _split(given: SimpleNamespace) -> SplitOptions:
    order_by = () if given.order_by is None else given.order_by
    return SplitOptions(
        order_by=(order_by,) if isinstance(order_by, str) else tuple(order_by),
        horizon=span(given.horizon),
        horizon_is_duration=seconds(given.horizon) is not None,
        max_tuning_rows=given.max_tuning_rows,
        max_calibration_rows=given.max_calibration_rows,
    )


def _metric(given: SimpleNamespace, left_open: frozenset[str]) -> MetricOptions:
    named = isinstance(given.feature_matrix, str)
    return MetricOptions(
        kernel=None if given.kernel == "auto" else given.kernel,
        effort=given.effort,
        form=given.feature_matrix if named and given.feature_matrix != "identity" else "fixed",
        matrix=None if named else np.asarray(given.feature_matrix, np.float64),
        n_rounds=int(given.n_rounds),
        select_round=bool(given.select_round),
        stops_early="n_rounds" in left_open,
        lengthscale=_float_or_none(given.lengthscale),
        ridge=_float_or_none(given.ridge),
        metric_ridge=float(given.metric_ridge),
        centre_gradients=bool(given.centre_gradients),
        max_rows=given.max_round_rows,
        solver=SolverOptions(
            name=given.solver,
            preconditioner=given.preconditioner,
            n_centres=int(given.n_centres),
            tolerance=float(given.tolerance),
            max_steps=int(given.max_steps),
        ),
    )


def _posterior(
    given: SimpleNamespace, metric: MetricOptions, left_open: frozenset[str]
) -> PosteriorOptions:
    n_neighbours = int(given.n_neighbours)
    refined = metric.form if given.refine else "fixed"
    return PosteriorOptions(
        name=given.posterior,
        kernel=metric.kernel,
        variance=given.variance,
        n_neighbours=n_neighbours,
        max_global_rows=given.max_global_rows,
        memory_limit=parse_size(given.memory_limit),
        solver=metric.solver,
        refinement=RefinementOptions(refined, n_neighbours, given.max_refine_rows, given.effort),
        left_open=left_open,
        trees=_trees(given),
        centroids=None if given.keep_rows else CentroidOptions(),
        scales=ScaleOptions(metric.kernel is None, refined != "fixed").at_effort(given.effort),
    )


def _trees(given: SimpleNamespace) -> TreeOptions | None:
    left_open = isinstance(given.trees, str)
    if not (left_open or given.trees):
        return None
    options = TreeOptions(always=not left_open, thorough=given.effort == "best")
    if not given.keep_rows:
        options = replace(options, least_rows=LEAST_ROWS, most_nodes=_MOST_NODES)
    # For counts they are the cheapest stage, and do the most.
    hurries = left_open and given.effort == "fast" and given.likelihood == "gaussian"
    return options.in_a_hurry() if hurries else options


def _float_or_none(value: Any) -> float | None:
    """None stands for "auto" too."""
    return None if isinstance(value, str | None) else float(value)
