"""Whether a fit has trees, when they train, and on how many samples of a long table."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._runtime import Context
from scalerfm._trees.boosting import Examples, Stopping, boost_mean, rmse, threads_to_lend
from scalerfm._trees.forest import Forest
from scalerfm._trees.mean import TreeMean
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.samples import Samples
from scalerfm_solvers._machine import HOST, Meanwhile, available_threads, moved
from scalerfm_solvers._shards import Rows

# From the errors of the GP alone on the first tuning rows, on the host.
TreesIfPromising: TypeAlias = Callable[[Tensor], TreeMean | None]


@contextmanager
def training_trees(
    training: Training, options: TreeOptions | None, context: Context, first_rmse: float = 0.0
) -> Iterator[TreesIfPromising]:
    """Trees for one fit, if a pilot shows promise: a small booster whose error is near the GP's.

    Beside a card, or with a thread to spare, the pilot trains at once. So do the folds, if it shows
    promise against ``first_rmse``, which is a rougher GP's on the tuning rows. The result is the same.
    """
    if options is None or not options.can_be_weighed(training):
        yield lambda _: None
        return
    tuning = moved(training.tuning, HOST)
    window = None if training.horizon is None else training.horizon.span
    sampled = partial(Samples.of, training.shards, tuning.x.shape[1], options, context)

    def afterwards(gp_errors: Tensor) -> TreeMean | None:
        samples = sampled()
        trainer = _Trainer(samples.first, tuning, window, options, samples.seed)
        trees = context.runner.call(partial(trainer.if_promising, gp_errors))
        return trees and trainer.on_later_samples(trees, samples, context)

    beside_a_card = not (context.products.on_host or context.runner.remote)
    if not (beside_a_card or context.can_overlap_stages):
        yield afterwards
        return

    abandoned = threading.Event()
    samples = sampled()
    trainer = _Trainer(samples.first, tuning, window, options, samples.seed, abandoned)
    lent = None if beside_a_card else threads_to_lend(options.n_folds(len(samples.first)))
    # Threads that a card does not need are free. On the host, a false start slows the GP.
    expected_rmse = first_rmse if beside_a_card else options.refined_share * first_rmse

    def if_promising_already() -> TreeMean | None:
        promising = trainer.shows_promise(pilot.result(), expected_rmse)
        return trainer.fit() if promising and not abandoned.is_set() else None

    def decide(gp_errors: Tensor) -> TreeMean | None:
        if not trainer.is_kept(pilot.result(), gp_errors):
            abandoned.set()
            return None
        trees = (early and early.result()) or trainer.fit()
        return trainer.on_later_samples(trees, samples, context)

    with Meanwhile() as meanwhile:
        try:
            pilot = meanwhile.submit(trainer.pilot, None if beside_a_card else 1)
            early = None if lent == 0 else meanwhile.submit(if_promising_already, lent)
            yield decide
        finally:
            abandoned.set()


@dataclass(frozen=True)
class _Trainer:
    """Its rows are on the host, so it can go to a worker."""

    first: Rows  # sample
    tuning: Rows
    window: float | None
    options: TreeOptions
    seed: int
    abandoned: threading.Event | None = None

    def if_promising(self, gp_errors: Tensor) -> TreeMean | None:
        return self.fit() if self.is_kept(self.pilot(), gp_errors) else None

    def pilot(self) -> Forest | None:
        """None if the trees are wanted whatever it would show."""
        if self.options.always:
            return None
        examples = Examples.of(self.first[: self.options.pilot_rows])
        quick = TreeOptions(always=False, thorough=False)
        stopping = Stopping(self._judges, quick.pilot_rounds, self.abandoned)
        return boost_mean(examples, stopping, quick, self.seed, available_threads())

    def is_kept(self, pilot: Forest | None, gp_errors: Tensor) -> bool:
        weights = self._judges.weight
        squares = gp_errors[: len(weights)].square()
        return self.shows_promise(pilot, np.sqrt(np.average(squares, weights=weights)))

    def shows_promise(self, pilot: Forest | None, gp_rmse: float) -> bool:
        options = self.options
        saw_most = len(self.first) <= 2 * options.pilot_rows
        allowed = options.promise if saw_most else options.promise_of_a_sample
        return pilot is None or bool(rmse(pilot, self._judges) < allowed * gp_rmse)

    def fit(self) -> TreeMean:
        stopping = self._stopping
        return TreeMean.fit(self.first, self.tuning, self.window, stopping, self.options, self.seed)

    def on_later_samples(self, trees: TreeMean, samples: Samples, context: Context) -> TreeMean:
        """For as long as each lowers the tuning rows' error by enough. A thorough fit tries them all."""
        options = self.options
        if not options.goes_on(len(self.first), samples.rows_left()):
            return trees
        tuning = Examples.of(self.tuning)
        error = rmse(trees.forest, tuning)
        for later in samples.later():
            rows = later, self.first, self.tuning
            longer = context.runner.call(
                partial(trees.continued, *rows, self._stopping, options, self.seed)
            )
            del rows, later  # before the next sample needs the memory
            error_before, error_after = error, rmse(longer.forest, tuning)
            if error_after < error_before:
                trees, error = longer, error_after
            if not options.thorough and error_after > (1 - options.least_gain) * error_before:
                break
        return trees

    @property
    def _judges(self) -> Examples:
        return Examples.of(self.tuning[: self.options.pilot_judges])

    @property
    def _stopping(self) -> Stopping:
        watched = Examples.of(self.tuning[: self.options.stopping_rows])
        return Stopping(watched, abandoned=self.abandoned)
