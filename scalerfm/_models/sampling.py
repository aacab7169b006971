"""Joint draws, a block of rows at a time: normal scores from the GP, through each row's own law.

A score is √share · e + √(1 - share) · η, where e is the GP's error over its sd, η is the row's own
noise, and the share is the function's part of the calibrated variance. So scores have the correlations
of ``return_cov``.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import rankdata

from scalerfm._heads import Evidence, GPHead, Predicted, groups_in
from scalerfm._models.model import Model
from scalerfm._models.several import SeveralPredictions
from scalerfm._posteriors import DrawOptions, ErrorDraws, map_queries
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, over_chunks
from scalerfm_solvers._shards import BLOCK_ROWS, normals, scramble

_CHUNK_ROWS = 512  # whose quantiles are tabulated together, in the processor's cache
_BLOCK_COPIES = 4  # of a block's draws, while they are joined, put in order and written
_MOST_CACHE_BYTES = 1e9  # holds 100 draws of two million training rows


def draw_options(
    count: int, seed: int, n_rows: int, held_rows: int, workspace: Workspace
) -> DrawOptions:
    """Refuses, before any work, draws that would not fit.

    Args:
        count: Of draws for each row, with every output's counted.
        seed: Of all of them.
        n_rows: To draw.
        held_rows: Whose draws the caller keeps.
        workspace: Which knows the memory.
    """
    needed = 8 * count * (held_rows + _BLOCK_COPIES * min(n_rows, BLOCK_ROWS))
    room = max(workspace.budget - LIBRARY_BYTES, 1e8)
    if needed > room:
        limit = workspace.memory_limit
        to_file = "stream them to a file with sample_parquet, " if held_rows > BLOCK_ROWS else ""
        raise MemoryError(
            f"{count:,} draws of {n_rows:,} rows need about {needed / 1e9:,.2f} GB, but "
            f"{room / 1e9:,.2f} GB is available{f' under memory_limit={limit!r}' if limit else ''}. "
            f"Take fewer draws at a time, {to_file}or give more memory."
        )
    return DrawOptions(count, seed, min((room - needed) / 4, _MOST_CACHE_BYTES))


def predict_with_errors(
    head: Any, draw: ErrorDraws, batch: Batch, products: Products
) -> tuple[Any, Array]:
    """A head's prediction, and (n, count) draws of its GP's error over their sd, from one search."""
    products = replace(products, kernel=head.kernel)
    if not len(batch):
        return head.predict(batch, products), np.empty((0, draw.options.count))
    rows = head.encoder.encode(batch)
    work = torch.no_grad()(partial(draw, head.posterior.rule, products))
    drawn = map_queries(head.posterior, products, rows, work)
    return head.predict(batch, products, Evidence(rows, drawn.moments)), drawn.scores.cpu().numpy()


class Sampler:
    """For the blocks of one call. It holds no model, so that it is cheap to send to workers."""

    def __init__(self, model: Model[GPHead], options: DrawOptions, with_noise: bool) -> None:
        """The options' count and cache are shared out between the outputs."""
        t = len(model.heads)
        own = replace(options, count=options.count // t, cache_bytes=options.cache_bytes / t)
        self._errors = [ErrorDraws(replace(own, seed=own.seed + place)) for place in range(t)]
        self._with_noise = with_noise
        correlation = _correlation(model)
        self._noise_mixing = np.linalg.cholesky(correlation)
        # Mixing the errors of different GPs would change the correlations between their rows.
        shares = np.isin(np.arange(t), model.sharing)
        self._error_mixing = np.linalg.cholesky(
            np.where(np.outer(shares, shares), correlation, np.eye(t))
        )

    def __call__(
        self, model: Model[GPHead], products: Products, batch: Batch
    ) -> tuple[Predicted, Array]:
        """The prediction, and the draws: (n, count), or (n, t, count) for several outputs."""
        batches = list(map(batch.output, range(len(model.names)))) or [batch]
        predict = partial(predict_with_errors, products=products)
        predictions, by_output = zip(*map(predict, model.heads, self._errors, batches), strict=True)
        draws = np.stack(by_output, 1) if model.names else by_output[0][:, None]
        del by_output
        # Each partition of a Dask frame counts its rows from zero, so the block's content counts too.
        x, _ = model.schema.encoder.coordinates(batch)
        content = scramble(x.view(np.uint32).sum(1, dtype=np.uint64)).sum()
        keys = torch.from_numpy(scramble(batch.position, int(content)).view(np.int64))

        def convert(part: slice) -> None:
            """From the errors' scores to draws, in place."""
            errors = _mixed(self._error_mixing, draws[part])
            own = [each.at(np.arange(part.start, part.stop)) for each in predictions]
            if not self._with_noise:
                for place, each in enumerate(own):
                    draws[part, place] = each.function_draws(errors[:, place])
                return
            options = [each.options for each in self._errors]
            noises = np.stack([normals(keys[part], o.count, o.seed).numpy() for o in options], 1)
            noises = _mixed(self._noise_mixing, noises)
            for place, each in enumerate(own):
                share = np.square(each.function_std / each.std.clip(min=1e-300)).clip(max=1)[
                    :, None
                ]
                scores = np.sqrt(share) * errors[:, place] + np.sqrt(1 - share) * noises[:, place]
                draws[part, place] = each.observation_draws(scores)

        over_chunks(convert, len(batch), _CHUNK_ROWS)
        if not model.names:
            return predictions[0], draws[:, 0]
        return SeveralPredictions.of(predictions, model.joint, groups_in(model.joint, batch)), draws


def _mixed(mixing: Array, scores: Array) -> Array:
    """(n, t, count) independent scores, given the correlations of this Cholesky factor."""
    return scores if len(mixing) == 1 else np.asarray(mixing @ scores)


def _correlation(model: Model[GPHead]) -> Array:
    """(t, t) between the outputs' errors, as normal scores, on the held-out rows that have them all.

    One further row without correlation keeps it definite, and is all there is without a calibration.
    """
    identity = np.eye(len(model.heads))
    errors = [None if head.calibration is None else head.calibration.errors for head in model.heads]
    known = [each for each in errors if each is not None]
    if not model.names or len(known) < len(errors):
        return identity
    common = reduce(np.intersect1d, (each.traits.position for each in known))
    places = (
        np.intersect1d(each.traits.position, common, return_indices=True)[1] for each in known
    )
    ranks = [rankdata(each.z[own]) for each, own in zip(known, places, strict=True)]
    scores = ndtri(np.array(ranks) / (len(common) + 1))
    products = scores @ scores.T + identity
    sd = np.sqrt(products.diagonal())
    return np.asarray(products / np.outer(sd, sd))
