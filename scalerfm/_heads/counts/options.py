"""The numbers that decide the quality and the cost of a fit to counts."""

from dataclasses import dataclass, field
from typing import Self

from scalerfm._trees import RateTreeOptions


@dataclass(frozen=True)
class CountOptions:
    trees: RateTreeOptions = field(default_factory=RateTreeOptions)
    # Of the first rate. Each member sees all the folds but one, so many folds waste fewer rows. They
    # cost as much as one fit fewer than their number.
    folds: int = 5
    folds_of_a_long_table: int = 3
    long_rows: int = 100_000
    # Of the trees' gain in deviance. On a long table, a line with less is not worth boosting again.
    promising_line: float = 0.8
    # In the trees' sample. Among rare events, more zeros than this add under a tenth to what is known.
    zeros_an_event: int = 12
    # The first rate's error, as a variance of the log: it is taken to be 20% off.
    doubt: float = 0.04
    # The variance of the log rate over that of one row's noise. Below it, a row's neighbours hold too
    # few events to say much, and a sample of rows too few to choose a kernel.
    least_signal: float = 1.0
    teaching_rows: int = 1_200  # from which the metric is then learned, by direct solves
    pools: int = 512  # that then choose the kernel, at the cost of their cube
    pooled_rows: int = 1 << 18
    most_variance: float = 2.0  # of that GP's function, over the first rate's and its doubt
    centre_work: float = 3e10  # rows times centres squared: a few seconds
    judged_rows: int = 30_000  # that fit the stack and the dispersion
    balancing_rows: int = 8_192  # that compare two rates' totals, to about 0.1%

    @classmethod
    def at(cls, effort: str) -> Self:
        if effort == "fast":
            return cls(RateTreeOptions(learning_rate=0.3, patience=15), folds=3, judged_rows=8_000)
        if effort == "best":
            trees = RateTreeOptions(learning_rate=0.08, most_rounds=1_500, patience=60)
            return cls(
                trees, folds_of_a_long_table=5, zeros_an_event=30, pools=1_024, centre_work=3e11
            )
        return cls()
