"""Hiding each column in held-out rows, to learn what it costs a row to lack it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from scalerfm._encoding import Category, hidden
from scalerfm._heads.held_out import HeldOut, joined_batches
from scalerfm._noise import Trial, UnseenValues
from scalerfm._quantiles import Symmetric
from scalerfm._runtime import Context
from scalerfm._setup import Schema, Setup
from scalerfm._tables import Batch
from scalerfm_solvers._shards import Rows, uniform

if TYPE_CHECKING:
    from scalerfm._heads.regression.head import RegressionHead

# All arbitrary.
_MOST_COLUMNS = 32  # that are tried. The others count by their importance
_QUERIES = 4_096  # for all columns together, unless that leaves each fewer than
_LEAST_ROWS = 200  # whose 95% coverage has a standard error of 0.015
_MOST_ROWS = 512  # for each column


def fit_unseen_values(
    schema: Schema, trials: Sequence[HeldOut["RegressionHead"]], setup: Setup
) -> UnseenValues | None:
    """Common nulls have been learned like any other value, and may mean something. They are left."""
    familiar = setup.familiar_nulls
    columns = schema.encoder.columns
    used = {name for _, names in schema.encoder.outputs for name in names}
    places = [
        place
        for place in np.argsort(-schema.importances, kind="stable")
        if columns[place].name in used
        and (isinstance(columns[place], Category) or not familiar[place])
    ]
    if not places:
        return None

    tried = places[:_MOST_COLUMNS]
    n_rows = np.clip(_QUERIES // len(tried), _LEAST_ROWS, _MOST_ROWS)
    parts = [_trial(held_out, tried, math.ceil(n_rows / len(trials))) for held_out in trials]
    trial = Trial(*map(np.concatenate, zip(*parts, strict=True)))
    if not len(trial.errors):
        return None
    names = tuple(columns[place].name for place in places)
    return UnseenValues.fit(
        names,
        schema.importances[places],
        familiar[places],
        trial,
        setup.plan.calibrates,
        setup.options.encoding.detail.least_rows,
    )


def _trial(held_out: HeldOut["RegressionHead"], places: list[int], n_rows: int) -> Trial:
    context = held_out.context
    model = held_out.model
    encoder = model.schema.encoder
    target = model.schema.target
    share = n_rows / held_out.n_rows
    seed = context.seed("hiding")

    def sampled(batch: Batch) -> Batch:
        return target.plausible(batch.where(uniform(batch.position, seed) < share))

    def versions(batch: Batch) -> Rows:
        """Each row whole, and then without each column."""
        batch = replace(batch, y=target.standardise(batch.y))
        without = [hidden(encoder.columns[place], batch) for place in places]
        return Rows.concatenate([encoder.encode(each) for each in (batch, *without)])

    rows = Rows.concatenate(list(map(versions, joined_batches(held_out.batches.map(sampled)))))
    rows = rows[rows.position.argsort(stable=True)]
    return context.on_a_worker(partial(_predicted, model, rows, 1 + len(places)))


def _predicted(model: "RegressionHead", rows: Rows, n_versions: int, context: Context) -> Trial:
    quick = replace(model, posterior=model.posterior.for_means(), quantiles=Symmetric(scaled=True))
    forecast = quick.forecast(rows, context.products)
    errors = rows.y.numpy() + forecast.trend - forecast.mean
    return Trial(errors.reshape(-1, n_versions), forecast.sd.reshape(-1, n_versions))
