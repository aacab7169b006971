"""Adapting a head's calibration to the outcomes of its own predictions."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from scalerfm._conformal import Adaptation, Outcomes, RunningCoverage, Scored
from scalerfm._heads import GPHead
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array

G = TypeVar("G", bound=GPHead)


class Judgement(NamedTuple):
    """Sums over one block of observed rows."""

    outcomes: Outcomes
    rows: int
    weight: float
    covered: float  # the weight of those that their 95% interval or set held


def judge(
    before: GPHead,
    after: GPHead,
    is_stranger: Callable[[Batch], Array],
    products: Products,
    batch: Batch,
) -> Judgement:
    """The rows were predicted ``before`` any jump that they show. Their scores are for ``after`` it.

    A stranger's level is about to get a place of its own, so its error says nothing of later rows.
    """
    calibration = before.calibration
    assert calibration is not None
    scored, place, covered = before.verdict(batch, products)
    telling = ~is_stranger(batch)

    def outcomes_of(scored: Scored) -> Outcomes:
        own = Scored(scored.score[telling], scored.z[telling], np.empty(0), weight=weight)
        return _adaptation(before).outcomes(own, calibration, place[telling])

    weight = batch.weight[telling]
    outcomes = outcomes_of(scored)
    if after is not before:
        outcomes = replace(outcomes_of(after.score(batch, products)), misses=outcomes.misses)
    return Judgement(outcomes, len(batch), float(batch.weight.sum()), float(batch.weight @ covered))


def adapted(head: G, judgements: Iterable[Judgement]) -> G:
    """With the calibration and the running coverage that follow from the blocks of one call."""
    assert head.calibration is not None
    outcomes, rows, weight, covered = (
        sum(rest, first) for first, *rest in zip(*judgements, strict=True)
    )
    if not rows:
        return head
    running = (head.running_coverage or RunningCoverage()).after(rows, covered / weight)
    if not outcomes.rows:
        return replace(head, running_coverage=running)
    adaptation = _adaptation(head).after(outcomes)
    return replace(
        head,
        calibration=adaptation.applied_to(head.calibration),
        adaptation=adaptation,
        running_coverage=running,
        unwidened=(),
    )


def _adaptation(head: GPHead) -> Adaptation:
    assert head.calibration is not None
    return head.adaptation or Adaptation.of(head.calibration, head.two_sided)
