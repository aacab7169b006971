"""The size of a fit, and the passes and the time that follow from it."""

import math
from dataclasses import dataclass

from scalerfm._metric import EFFORTS, ON_CENTRES, MetricOptions, ridge_solver
from scalerfm._posteriors import PosteriorOptions, exact_solver
from scalerfm._trees import most_tree_rows
from scalerfm_solvers._kernels import Rates
from scalerfm_solvers._neighbours import TritonSearcher

_DIRECTIONS = 32  # that a refined metric keeps
_STEPS = 25  # of a typical iterative solve
# One core's rates a second, which docs/scaling.md checks against measured fits.
_FLOPS = 6e10  # of dense algebra
_VALUES_READ = 1.5e7  # and encoded
_QUERIES = 9e3  # of the local GP, on 64 neighbours
_BOOSTED_VALUES = 1e6  # through every round of the trees
_TRAINING_SECONDS = 8.0  # the minibatch steps of refinement and of the spread, if "balanced"
_CARD_TRAINING_SECONDS = 1.0  # 100,000 launches, at a nominal 10 µs each
_OWN_SHARE = 0.35  # of a fit's time, that each further output adds
_SCALING = 0.8  # c cores are taken to be c to this power times as fast as one


@dataclass
class _Work:
    """Of one fit, by what limits it."""

    pairs: float  # kernel values in lazy products
    flops: float  # of dense algebra
    indexed: float = 0.0  # rows, in the index that is kept
    pooled: float = 0.0  # rows, in refinement's indexes, which a card does not need
    queries: float = 0.0


@dataclass(frozen=True)
class Workload:
    n_rows: int
    width: int  # coordinates
    metric: MetricOptions
    posterior: PosteriorOptions | None
    rates: Rates
    outputs: int = 1
    classes: int = 0
    listed: int = 0  # numbers in a row's lists, before they are projected

    @property
    def directions(self) -> int:
        return min(self.width, _DIRECTIONS)

    @property
    def n_centres(self) -> int:
        return min(self.metric.solver.n_centres, self.n_rows)

    @property
    def round_rows(self) -> int:
        return min(self.n_rows, self.metric.max_rows or self.n_rows)

    @property
    def solved_rows(self) -> int:
        """Of stage 1's largest solve. A point model ends on every row."""
        return self.n_rows if self.posterior is None else self.round_rows

    @property
    def tree_rows(self) -> int:
        """As if the trees were kept, which only the fit finds out."""
        if self.posterior is None or self.posterior.trees is None:
            return 0
        return min(self.n_rows, most_tree_rows(self.width, self.posterior.trees))

    @property
    def solver(self) -> str:
        return ridge_solver(self.metric.solver, self.solved_rows, self.rates)

    @property
    def passes(self) -> int:
        """A sample takes two, and a solve one a step."""
        reading = 6
        rounds = 2 if self.metric.max_rows else (self.metric.n_rounds + 1) * (_STEPS + 6)
        if self.posterior is None:
            return reading + rounds + _STEPS + 8
        return reading + rounds + {"vecchia": 16, "nystrom": 15, "exact": 5}[self.posterior.name]

    def seconds(self, cores: int) -> float:
        """As if several outputs shared their GP, which only the fit finds out."""
        return self._seconds(cores) * (1 + _OWN_SHARE * (self.outputs - 1))

    def _seconds(self, cores: int) -> float:
        n = self.n_rows
        work = self._work()
        speed_up = cores**_SCALING
        training = 0 if self.posterior is None else min(1, n / 10_000) * self._effort
        reading = 4 * n * (self.width + self.listed / 4 + 10) / _VALUES_READ
        to_index_a_row = (
            0.6 * self.directions * math.sqrt(n) / _FLOPS
            + 3 * (self.directions + 14) / _VALUES_READ
        )
        boosting = self.tree_rows * self.width / _BOOSTED_VALUES
        on_host = reading + boosting + work.indexed * to_index_a_row

        rates = self.rates
        if rates.searched_pairs is not None:
            searched = work.queries * min(work.indexed, TritonSearcher.exact_rows)
            on_card = (
                work.pairs / rates.pairs
                + work.flops / rates.flops
                + searched / rates.searched_pairs
            )
            return float(on_host / speed_up + on_card + training * _CARD_TRAINING_SECONDS)

        flops_a_pair = 3 * self.directions + 30
        on_host += (work.flops + work.pairs * flops_a_pair) / _FLOPS
        on_host += work.pooled * to_index_a_row + work.queries * self._query_cost / _QUERIES
        return float((on_host + training * _TRAINING_SECONDS) / speed_up)

    @property
    def _effort(self) -> float:
        """The rows that the gradient steps visit, over those of "balanced"."""
        own = EFFORTS[self.metric.effort]
        usual = EFFORTS["balanced"]
        return own.phases * own.most_visits / (usual.phases * usual.most_visits)

    @property
    def _query_cost(self) -> float:
        """Over that of 64 neighbours. The search is about linear in them, and most of the cost."""
        return 1.0 if self.posterior is None else self.posterior.n_neighbours / 64

    def _work(self) -> _Work:
        n = self.n_rows
        m = self.n_centres
        on_centres = ridge_solver(self.metric.solver, self.round_rows, self.rates) in ON_CENTRES
        pairs_a_step = self.round_rows * (m / 2 if on_centres else self.round_rows)
        effort = EFFORTS[self.metric.effort]
        likelihood = 10 * min(n, effort.likelihood_share * 1_500) ** 3
        work = _Work(pairs=(self.metric.n_rounds + 1) * _STEPS * pairs_a_step, flops=likelihood)

        if self.posterior is None:
            work.pairs += _STEPS * n * m
        elif self.posterior.name == "vecchia":
            work.pairs += 2 * n * m
            work.flops += 2 * min(n, 5 * m) * m**2
            work.indexed = n
            work.pooled = effort.phases * min(n, self.posterior.refinement.max_rows or n)
            work.queries = min(2 * n, 300_000 * self._effort)
        elif self.posterior.name == "nystrom":
            work.pairs += 10 * n * m
            work.flops += 2 * n * m**2 + 4 * min(n, 100_000) * m**2
        elif exact_solver(self.posterior, n, self.rates) == "direct":
            work.flops += 3 * n**3
        else:
            work.pairs += _STEPS * n**2
        return work
