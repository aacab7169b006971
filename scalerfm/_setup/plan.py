"""What "auto" means for a table of a given size."""

from dataclasses import dataclass, replace
from typing import Self

from scalerfm._encoding import LEAST_ROWS, SeveralTargets, Split, TrainingTable
from scalerfm._posteriors import PosteriorOptions
from scalerfm._setup.options import FitOptions

_LEAST_ROWS_TO_AVERAGE = 5 * LEAST_ROWS  # which leaves each fold's model a few centroids


@dataclass(frozen=True)
class Plan:
    posterior: PosteriorOptions | None  # whose name is never "auto"
    split: Split
    calibrates: bool
    folds: list[Split]  # for cross-fitting, and otherwise empty

    @classmethod
    def of(cls, table: TrainingTable, options: FitOptions) -> Self:
        small = table.n_rows <= options.split.cross_fitted_rows
        posterior = options.posterior
        if posterior and posterior.trees and table.n_rows < posterior.trees.least_table_rows:
            posterior = replace(posterior, trees=None)
        if posterior is not None and posterior.centroids is not None:
            posterior = _without_rows(posterior, table)
        elif posterior is not None and posterior.name == "auto":
            posterior = replace(posterior, name="exact" if small else "vecchia")
        elif posterior is not None and posterior.name != "vecchia":
            posterior = replace(posterior, trees=None)  # whoever names it wants the textbook's GP

        splitter = table.splitter
        tune = _has_choices(options, posterior)
        share = options.calibration_share
        if share is None and small and not table.roles.order_by:
            return cls(
                posterior,
                splitter.hold_out(0, tune),
                True,
                splitter.folds(options.split.folds, tune),
            )
        if share is None:
            share = options.split.calibration_share
        return cls(posterior, splitter.hold_out(share, tune), share > 0, [])

    @property
    def posterior_name(self) -> str | None:
        return None if self.posterior is None else self.posterior.name


def _without_rows(posterior: PosteriorOptions, table: TrainingTable) -> PosteriorOptions:
    """Several outputs share the trees' nodes."""
    if table.n_rows < _LEAST_ROWS_TO_AVERAGE:
        raise ValueError(
            f"keep_rows=False needs {_LEAST_ROWS_TO_AVERAGE} rows or more, since it stores only averages "
            f"of {LEAST_ROWS}, and the table has {table.n_rows}. Give more rows, or set keep_rows=True."
        )
    trees = posterior.trees if posterior.name == "auto" else None
    n_outputs = len(table.target.names) if isinstance(table.target, SeveralTargets) else 1
    return replace(posterior, name="nystrom", trees=trees and trees.shared_by(n_outputs))


def _has_choices(options: FitOptions, posterior: PosteriorOptions | None) -> bool:
    """Whether any stage would use tuning rows."""
    selects_round = options.metric.form != "fixed" and options.metric.select_round
    if posterior is None:
        return selects_round
    refines = posterior.refinement.form != "fixed"
    blends = posterior.name == "vecchia" or (posterior.trees is not None and posterior.trees.always)
    return selects_round or refines or blends or options.spread.learns
