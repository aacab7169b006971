"""Trees that give each class a logit.

They are weighed on the tuning rows, and the GP needs no residuals of theirs. So unlike `TreeMean`
they have no folds: two boosters with different seeds each train on the whole sample.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from scipy.special import log_softmax
from torch import Tensor

from scalerfm._encoding import Strata, Training
from scalerfm._runtime import Context
from scalerfm._trees.boosting import (
    Examples,
    Stopping,
    boost_classes,
    features_of,
    side_by_side,
)
from scalerfm._trees.forest import Forest
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.samples import most_tree_rows
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, Shards


@dataclass(frozen=True)
class ClassTrees:
    forests: tuple[Forest, ...]  # one a class, or one for the second of two
    rounds: int  # of one booster

    @classmethod
    def if_promising(
        cls, training: Training, gp_loss: float, options: TreeOptions | None, context: Context
    ) -> "ClassTrees | None":
        """``gp_loss`` is the log loss without them, on the tuning rows."""
        assert training.strata is not None
        n_classes = len(training.strata)
        if options is None or not options.can_be_weighed(training):
            return None
        if n_classes > options.most_classes and not options.always:
            return None
        rows = _sample(
            training.shards, training.strata, training.tuning.x.shape[1], options, context
        )
        tuning = moved(training.tuning, HOST)
        fit = partial(cls._fit, n_classes, options, context.seed("trees"))

        def work(_: Context) -> "ClassTrees | None":
            watched = Examples.of(tuning)
            if not options.always:
                stopping = Stopping(watched, options.class_pilot_rounds)
                pilot = fit(rows[: options.pilot_rows], stopping, boosters=1)
                saw_most = len(rows) <= 2 * options.pilot_rows
                if saw_most and pilot._log_loss(tuning) > options.promise_for_classes * gp_loss:
                    return None
            return fit(rows, Stopping(watched), options.class_boosters)

        return context.on_a_worker(work)

    def refit(
        self,
        shards: Shards[Rows],
        strata: Strata,
        width: int,
        options: TreeOptions,
        context: Context,
    ) -> Self:
        """On other rows, for as many rounds."""
        rows = _sample(shards, strata, width, options, context)
        fit = partial(self._fit, len(strata), options, context.seed("trees"), rows)
        return context.on_a_worker(
            lambda _: fit(Stopping(None, self.rounds), options.class_boosters)
        )

    @classmethod
    def _fit(
        cls,
        n_classes: int,
        options: TreeOptions,
        seed: int,
        rows: Rows,
        stopping: Stopping,
        boosters: int,
    ) -> Self:
        examples = Examples.of(rows)
        options = options.shared_by(boosters)

        def boost(number: int, threads: int) -> list[Forest]:
            return boost_classes(n_classes, examples, stopping, options, seed + number, threads)

        by_class = zip(*side_by_side(boost, range(boosters)), strict=True)
        forests = tuple(Forest.joined(list(own), weight=1 / boosters) for own in by_class)
        return cls(forests, max(len(forests[0]) // boosters, 1))

    def log_probabilities(self, rows: Rows) -> Tensor:
        """(n, classes)."""
        features = features_of(rows)
        logits = [forest.at(features) for forest in self.forests]
        if len(logits) == 1:
            logits.insert(0, torch.zeros_like(logits[0]))
        stacked = torch.stack(logits, 1)
        if rows.device != HOST:
            return stacked.log_softmax(1)
        return torch.from_numpy(log_softmax(stacked.numpy(), 1))  # torch's rounds differently

    def _log_loss(self, rows: Rows) -> float:
        losses = -self.log_probabilities(rows).gather(1, rows.y.long()[:, None])[:, 0]
        return float(losses @ rows.weight / rows.weight.sum())


def _sample(
    shards: Shards[Rows], strata: Strata, width: int, options: TreeOptions, context: Context
) -> Rows:
    share = options.class_share * min(1, options.few_classes / len(strata))
    count = share * most_tree_rows(width, options)
    return moved(strata.sample(shards, round(count), context.seed("trees")), HOST)
