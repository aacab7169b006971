"""Trees as a prior mean for the local GP.

The GP needs the trees' residuals at a query's neighbours, and a tree's residual on its own training
row is too small. So there is a booster for each fold. A row's value comes from the one that did not
see it, and a new row's from their average. Folds keep groups and repeats together or, with a time
axis, are interleaved windows of one horizon.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._runtime import Context
from scalerfm._trees.boosting import (
    Examples,
    Stopping,
    boost_mean,
    features_of,
    rmse,
    side_by_side,
)
from scalerfm._trees.forest import Forest
from scalerfm._trees.lookup import Lookup
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.redundant import redundant_indicators
from scalerfm_solvers._machine import HOST, Array, Transient, as_array, moved
from scalerfm_solvers._shards import Rows, Shards, sample, uniform

_EARLY_TUNING_ROWS = 8_192  # that stop a pilot which starts before the GP has its errors


@dataclass(frozen=True)
class TreeMean(Transient):
    forest: Forest  # the average of the folds' boosters
    identities: Tensor  # sorted, of the sampled rows
    out_of_fold: Tensor  # the value at each
    window: float | None  # of a fold in time
    rounds: int  # of one booster

    @classmethod
    def fit(
        cls,
        rows: Rows,
        tuning: Rows,
        window: float | None,
        stopping: Stopping,
        options: TreeOptions,
        seed: int,
    ) -> Self:
        """On the host. The tuning rows get values too, from all the boosters."""
        examples = Examples.of(rows)
        folds = folds_of(rows, window, options, seed)
        numbers = np.unique(folds).tolist()

        def boost(fold: int, threads: int) -> Forest:
            others = examples.at(folds != fold) if len(numbers) > 1 else examples
            return boost_mean(others, stopping, options, seed + fold, threads)

        boosters = side_by_side(boost, numbers)
        forest = Forest.joined(boosters, weight=1 / len(boosters))
        values = np.empty(len(rows))
        for fold, booster in zip(numbers, boosters, strict=True):
            values[folds == fold] = booster(examples.x[folds == fold])
        values = np.r_[values, forest(features_of(tuning).numpy())]
        identities, first = np.unique(
            torch.cat([rows.identity, tuning.identity]), return_index=True
        )
        rounds = len(forest) // len(boosters)
        return cls(
            forest, torch.from_numpy(identities), torch.from_numpy(values[first]), window, rounds
        )

    def refit(
        self, shards: Shards[Rows], width: int, options: TreeOptions, context: Context
    ) -> Self:
        """On other rows, for as many rounds."""
        rows = _sample(shards, width, options, context)
        stopping = Stopping(None, self.rounds)
        fit = partial(
            self.fit, rows, rows[:0], self.window, stopping, options, context.seed("trees")
        )
        return context.on_a_worker(lambda _: fit())

    def predict(self, rows: Rows) -> Tensor:
        return self.forest.at(features_of(rows))

    def leave_one_out(self, rows: Rows) -> Tensor:
        return self.out_of_fold_at(rows.identity, otherwise=self.predict(rows))

    def out_of_fold_at(self, identity: Tensor, otherwise: Tensor) -> Tensor:
        """The value at each row of the sample, and ``otherwise`` at any other."""
        own = self.on(identity.device)
        if identity.is_cpu:
            places = torch.from_numpy(own._lookup.places(as_array(identity)))
        else:
            places = torch.searchsorted(own.identities, identity.contiguous())
            places = places.clamp_max_(len(own.identities) - 1)
        is_sampled = own.identities.take(places) == identity
        return torch.where(is_sampled, own.out_of_fold.take(places), otherwise)

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup.of(self.identities.numpy())


# From the errors of the GP alone on the first tuning rows, on the host.
TreesIfPromising: TypeAlias = Callable[[Tensor], TreeMean | None]


@dataclass(frozen=True)
class TreeTraining:
    """Trees for one fit, if a pilot shows promise: a small booster whose error is near the GP's."""

    rows: Rows
    tuning: Rows
    window: float | None
    options: TreeOptions
    seed: int
    abandoned: threading.Event | None = None

    @classmethod
    @contextmanager
    def begin(
        cls,
        training: Training,
        options: TreeOptions | None,
        context: Context,
        first_rmse: float = 0.0,
    ) -> Iterator[TreesIfPromising]:
        """Beside a card, the pilot trains at once, and no fold does until the pilot shows promise.

        ``first_rmse`` is a rougher GP's on the tuning rows. If the pilot shows promise against that,
        the folds train while the card works. Whether they are kept is decided as on the host.
        """
        if options is None or not options.can_be_weighed(training):
            yield lambda _: None
            return

        def sampled() -> "TreeTraining":
            rows = _sample(training.shards, training.tuning.x.shape[1], options, context)
            window = None if training.horizon is None else training.horizon.span
            return cls(rows, moved(training.tuning, HOST), window, options, context.seed("trees"))

        def afterwards(gp_errors: Tensor) -> TreeMean | None:
            own = sampled()
            return context.on_a_worker(lambda _: own._if_promising(gp_errors))

        if context.products.on_host or context.runner.remote:
            yield afterwards
            return
        abandoned = threading.Event()
        with ThreadPoolExecutor(1) as beside:
            try:
                yield replace(sampled(), abandoned=abandoned)._start(beside, first_rmse)
            finally:
                abandoned.set()

    def _if_promising(self, gp_errors: Tensor) -> TreeMean | None:
        pilot = self._pilot(len(gp_errors))
        return self._fit() if self._is_kept(pilot, gp_errors) else None

    def _start(self, beside: ThreadPoolExecutor, first_rmse: float) -> TreesIfPromising:
        pilot = beside.submit(copy_context().run, self._pilot, _EARLY_TUNING_ROWS)

        def if_promising_already() -> TreeMean | None:
            promising = self._shows_promise(pilot.result(), _EARLY_TUNING_ROWS, first_rmse)
            assert self.abandoned is not None
            return self._fit() if promising and not self.abandoned.is_set() else None

        early = beside.submit(copy_context().run, if_promising_already)

        def decide(gp_errors: Tensor) -> TreeMean | None:
            if not self._is_kept(pilot.result(), gp_errors):
                return None
            return early.result() or self._fit()

        return decide

    def _pilot(self, n_tuning: int) -> Forest | None:
        """None if the trees are wanted whatever it would show."""
        if self.options.always:
            return None
        examples = Examples.of(self.rows[: self.options.pilot_rows])
        quick = TreeOptions(always=False, thorough=False)
        stopping = Stopping(Examples.of(self.tuning[:n_tuning]), quick.pilot_rounds, self.abandoned)
        (pilot,) = side_by_side(
            lambda _, threads: boost_mean(examples, stopping, quick, self.seed, threads), [0]
        )
        return pilot

    def _is_kept(self, pilot: Forest | None, gp_errors: Tensor) -> bool:
        if pilot is None:
            return True
        weights = self.tuning.weight[: len(gp_errors)].numpy()
        gp_rmse = np.sqrt(np.average(gp_errors.square(), weights=weights))
        return self._shows_promise(pilot, len(gp_errors), gp_rmse)

    def _shows_promise(self, pilot: Forest | None, n_tuning: int, gp_rmse: float) -> bool:
        if pilot is None:
            return True
        options = self.options
        saw_most = len(self.rows) <= 2 * options.pilot_rows
        allowed = options.promise if saw_most else options.promise_of_a_sample
        return bool(rmse(pilot, Examples.of(self.tuning[:n_tuning])) < allowed * gp_rmse)

    def _fit(self) -> TreeMean:
        stopping = Stopping(
            Examples.of(self.tuning[: self.options.stopping_rows]), abandoned=self.abandoned
        )
        return TreeMean.fit(self.rows, self.tuning, self.window, stopping, self.options, self.seed)


def most_tree_rows(width: int, options: TreeOptions) -> int:
    count = min(options.most_rows, options.most_values // max(width, 1))
    return 3 * count if options.thorough else count


def _sample(shards: Shards[Rows], width: int, options: TreeOptions, context: Context) -> Rows:
    """With the trees' features for x. On a long table, redundant ones are zeroed, and then cost nothing."""
    rows = moved(sample(shards, most_tree_rows(width, options), context.seed("trees")), HOST)
    redundant = []
    if len(rows) > options.long_rows:
        redundant = redundant_indicators(rows.x.numpy(), rows.levels.numpy())
    features = features_of(rows)
    features[:, redundant] = 0
    return rows.at(features)


def folds_of(rows: Rows, window: float | None, options: TreeOptions, seed: int) -> Array:
    count = options.folds if len(rows) <= options.long_rows else options.folds // 2
    if not window:
        return (uniform(rows.group.numpy(), seed + 1) * count).astype(np.int64)
    age = (rows.time.max() - rows.time).numpy()
    return np.asarray(age // min(window, age.max() / (2 * count) or 1) % count, np.int64)
