"""Gradient boosting, by LightGBM (Ke et al., 2017), on the host."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from scalerfm._trees.bins import Bins
from scalerfm._trees.forest import Forest
from scalerfm._trees.library import import_lightgbm
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.quantile_leaves import with_averaged_leaves
from scalerfm_solvers._machine import Array, available_threads, has_every_core, over_chunks
from scalerfm_solvers._shards import Rows

T = TypeVar("T")
A = TypeVar("A")

# Common settings for a booster, and not tuned.
_SHARED = {
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "bin_construct_sample_cnt": 50_000,  # 200 rows a bin
    "max_depth": 10,  # which bounds the steps of a prediction
    "deterministic": True,  # with the next, whatever the number of threads
    "force_col_wise": True,
    "verbose": -1,
}


class Examples(NamedTuple):
    x: Array
    y: Array
    weight: Array

    @classmethod
    def of(cls, rows: Rows) -> Self:
        return cls(*(each.cpu().numpy() for each in (features_of(rows), rows.y, rows.weight)))

    def at(self, rows: Array | slice) -> "Examples":
        return Examples(*(each[rows] for each in self))


def features_of(rows: Rows) -> Tensor:
    """The coordinates, and the level of each large category, as its rank by frequency.

    A tree can then single out any level. On taxi trips that lowers the trees' RMSE by 2.2%, against
    2.6% for LightGBM's own splits on sets of levels.
    """
    x = rows.x.float()
    return torch.cat([x, rows.levels.float()], 1) if rows.levels.shape[1] else x


class Stopping(NamedTuple):
    tuning: Examples | None  # that end the training, if there are any
    rounds: int | None = None
    abandoned: threading.Event | None = None


def boost_mean(
    examples: Examples, stopping: Stopping, options: TreeOptions, seed: int, threads: int
) -> Forest:
    """More rows make each tree surer, so a long table takes fewer, longer steps on all its rows.

    Its trees also grow with the rows, and are fewer again. A round passes over the rows once
    for each level of its tree, so the same leaves cost less in large trees.
    """
    parameters: dict[str, Any] = {"objective": "l2", "lambda_l2": 2}
    if (length := len(examples.y) / options.long_rows) < 1:
        parameters |= {"learning_rate": 0.08, "num_leaves": 24, "feature_fraction_bynode": 0.7}
    else:
        stride = min(length ** (1 / 3), options.longest_stride)
        leaves = np.clip(len(examples.y) // options.leaf_rows, *options.long_leaves)
        growth = leaves / options.long_leaves[0]
        parameters |= {
            "learning_rate": 0.12 * stride,
            "num_leaves": int(leaves),
            "max_depth": 10 + round(3 * math.log2(growth)),
            "lambda_l2": 2 * growth**3,  # since a deep tree has some leaves of few rows
            "feature_fraction": 0.6,
            "bagging_freq": 0,
        }
        rounds = options.most_rounds / stride / growth**0.8  # the error is then no higher
        options = replace(options, most_rounds=math.ceil(rounds))
    return _boost(parameters, examples, stopping, options, seed, threads)[0]


def boost_classes(
    n_classes: int,
    examples: Examples,
    stopping: Stopping,
    options: TreeOptions,
    seed: int,
    threads: int,
) -> list[Forest]:
    """Logits. A rare class has tiny curvatures, so Newton's steps are bounded.

    A round grows a tree for each class, so a long table of many classes takes fewer, longer steps.
    """
    long = len(examples.y) >= options.long_rows
    long_rate = 0.12 if n_classes <= options.few_classes else 0.25
    objective = {"objective": "multiclass", "num_class": n_classes}
    parameters = ({"objective": "binary"} if n_classes == 2 else objective) | {
        "learning_rate": long_rate if long else 0.08,
        "num_leaves": 96 if long else 31,
        "feature_fraction_bynode": 0.7,
        "lambda_l2": 1,
        "max_delta_step": 3,
    }
    return _boost(parameters, examples, stopping, options, seed, threads)


def boost_quantile(
    level: float,
    examples: Examples,
    tuning: Examples,
    options: TreeOptions,
    seed: int,
    threads: int,
) -> Forest:
    """A leaf needs a few rows beyond the quantile, so leaves are large.

    Only a share of the result is used, so the steps are twice as long as a short table's for the
    mean, and half as many. On a long table they are longer and fewer again.
    """
    is_long = len(examples.y) >= options.long_rows
    stride = 4 if is_long else 2
    rate = 0.08 * stride
    parameters = {
        "objective": "quantile",
        "alpha": level,
        "learning_rate": rate,
        "num_leaves": 31 if is_long else 12,
        "min_data_in_leaf": 80,
        "feature_fraction": 0.5,
        "bin_construct_sample_cnt": 10_000,  # or finding the bins would take as long as the trees
    }
    options = replace(
        options, most_rounds=options.most_rounds // stride, patience=options.patience // 2
    )
    (forest,) = _boost(parameters, examples, Stopping(tuning), options, seed, threads)
    if options.least_rows == 1:
        return forest
    rate /= options.slowness
    return with_averaged_leaves(forest, examples.x, examples.y, level, rate, options.least_rows)


def side_by_side(boost: Callable[[A, int], T], tasks: Sequence[A]) -> list[T]:
    """``boost(task, threads)`` for each. Several boosters share the cores better than one does."""
    threads = max(1, available_threads() // len(tasks))
    return over_chunks(lambda place: boost(tasks[place.start], threads), len(tasks), 1)


def threads_to_lend(n_boosters: int) -> int:
    """For boosters that train beside another stage, or 0 if its thread would cost them over a quarter.

    A booster of several threads waits at every split for the slowest, so only one of a single
    thread may share its core with that stage.
    """
    threads = available_threads()
    if threads <= n_boosters and has_every_core():
        return threads
    each = (threads - 1) // n_boosters
    return each * n_boosters if each >= 0.75 * (threads // n_boosters) else 0


def _boost(
    parameters: dict[str, Any],
    examples: Examples,
    stopping: Stopping,
    options: TreeOptions,
    seed: int,
    threads: int,
) -> list[Forest]:
    """One for each output."""
    if options.least_rows == 1:
        return Forest.of_outputs(_booster(parameters, examples, stopping, options, seed, threads))
    bins = Bins.of(examples.x, options.least_rows)
    examples = examples._replace(x=bins(examples.x))
    if (tuning := stopping.tuning) is not None:
        stopping = stopping._replace(tuning=tuning._replace(x=bins(tuning.x)))
    booster = _booster(parameters, examples, stopping, options, seed, threads)
    return list(map(bins.restored, Forest.of_outputs(booster, options.least_rows)))


def _booster(
    parameters: dict[str, Any],
    examples: Examples,
    stopping: Stopping,
    options: TreeOptions,
    seed: int,
    threads: int,
) -> Any:
    lightgbm = import_lightgbm()
    slowness = options.slowness
    parameters = _SHARED | parameters | {"seed": seed % 2**31, "num_threads": threads}
    parameters["learning_rate"] *= options.pace / slowness

    def stop_if_abandoned(state: Any) -> None:
        if stopping.abandoned is not None and stopping.abandoned.is_set():
            raise lightgbm.EarlyStopException(state.iteration, [])

    data = lightgbm.Dataset(examples.x, examples.y, weight=examples.weight)
    callbacks: list[Any] = [stop_if_abandoned]
    watched = []
    if (tuning := stopping.tuning) is not None:
        watched = [data.create_valid(tuning.x, tuning.y, weight=tuning.weight)]
        callbacks.append(lightgbm.early_stopping(slowness * options.patience, verbose=False))
    rounds = stopping.rounds or slowness * options.most_rounds
    if options.most_nodes is not None:
        most_leaves = options.most_nodes // (2 * parameters.get("num_class", 1))
        leaves = int(np.clip(most_leaves // options.least_rounds, 2, parameters["num_leaves"]))
        parameters["num_leaves"] = leaves
        rounds = max(min(rounds, most_leaves // leaves), 1)
    # Otherwise LightGBM would write the trees as text and read them back, only to free its data.
    return lightgbm.train(
        parameters, data, rounds, watched, callbacks=callbacks, keep_training_booster=True
    )


def rmse(forest: Forest, examples: Examples) -> float:
    return float(
        np.sqrt(np.average((forest(examples.x) - examples.y) ** 2, weights=examples.weight))
    )
