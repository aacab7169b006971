"""Making the scores of a short table's folds stand for those of the model that predicts.

A fold's model lacks a quarter of the rows, and errs more for it. So it keeps all that it has chosen
without them, and is then conditioned on them too: each is predicted from every other row.

Each model has also learned its spread from leave-one-out errors, which its metric has overfitted by
an amount of its own. So where their true errors are alike, their widths may differ twofold. All five
are therefore stretched to one size and one contrast, which the folds' held-out errors choose.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from scalerfm._encoding import Encoding
from scalerfm._heads.held_out import HeldOut
from scalerfm._posteriors import PosteriorOptions, novelty_threshold_of, over_shared_queries, trust
from scalerfm._quantiles import Fold, Stretch, shared_stretches, spread_of
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import gather

if TYPE_CHECKING:
    from scalerfm._heads.regression.head import RegressionHead

Stretches = tuple[Stretch, ...]  # as `RegressionHead.stretches`


def jackknife(fold: HeldOut["RegressionHead"], options: PosteriorOptions) -> dict[str, Any]:
    """The fields with which the head predicts each of the fold's rows from all the table's other rows."""
    model = fold.model
    encode = Encoding.of(fold.table, fold.split, model.encoder, model.target, fold.context)
    own_rows, every_row = (
        batches.map(model.target.plausible).map(encode)
        for batches in (fold.batches, fold.table.batches)
    )
    posterior = model.posterior.jackknifed(own_rows, options, fold.context)
    if posterior is model.posterior:
        return {}
    # With more rows, every row is less novel.
    left_out = over_shared_queries(
        posterior, gather(every_row), None, posterior.leave_one_out, fold.context
    )
    return {"posterior": posterior, "novelty_threshold": novelty_threshold_of(left_out.novelty)}


def fit_stretches(
    final: "RegressionHead", folds: Sequence[HeldOut["RegressionHead"]]
) -> list[Stretches]:
    """The final model's, and then each fold's."""
    models = [final, *(fold.model for fold in folds)]
    trials = [_trial(fold) for fold in folds if fold.model.stretches]
    if not all(model.stretches for model in models) or not any(each.size for each in trials):
        return [model.stretches for model in models]

    def shared(kind: int) -> list[Stretch]:
        tried = [
            Fold(fold.model.stretches[kind], *trial[kind])
            for fold, trial in zip(folds, trials, strict=True)
        ]
        return shared_stretches(final.stretches[kind], tried)

    return list(zip(*map(shared, range(len(final.stretches))), strict=True))


def _trial(fold: HeldOut["RegressionHead"]) -> Array:
    """(2, 3, n) for the sd and for the quantiles: the errors, the spread and the trust."""
    model, products = fold.model, fold.context.products
    blocks = fold.scores(lambda batch: [_described(model, products, batch)])
    return np.concatenate([np.empty((2, 3, 0)), *(block for (block,) in blocks)], 2)


def _described(model: "RegressionHead", products: Products, batch: Batch) -> Array:
    """Of the rows that the spread describes: neither absurd, nor on a mass."""
    target = model.target
    forecast = model.forecast_of(batch, products)
    trusted = trust(torch.from_numpy(forecast.novelty), model.novelty_threshold).numpy()
    spread = forecast.hurdle or forecast
    y = target.standardise(batch.y)
    of_sd = y - spread.mean, spread.sd, trusted
    of_quantiles = y - spread.curves.medians, spread_of(spread.curves), trusted
    on_mass = np.isin(batch.y, [] if model.masses is None else np.array(target.masses, float))
    described = ~on_mass & ~target.absurd(batch.y)
    return np.array([of_sd, of_quantiles])[..., described]
