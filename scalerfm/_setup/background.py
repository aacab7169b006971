"""A few weighted rows that stand for many: in their mean prediction, and column by column.

The rows are ordered by their prediction, and cut into strata that are finer where it is extreme. So
a rare kind of row with a large effect has strata of its own. Each stratum gives one row, with the
stratum's weight. Together they minimise the energy distance to the sample, summed over the
coordinates and the prediction (support points, as in Mak and Joseph, 2018), which matches each
column's quantiles. The weights are then tilted until the mean prediction is the sample's (entropy
balancing, as in Hainmueller, 2012). For n rows of d coordinates that costs n² d.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from scalerfm._encoding import Training
from scalerfm._metric import Embedding
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._neighbours import cluster_means, equal_clusters
from scalerfm_solvers._shards import Rows, sample

# All arbitrary.
_SAMPLED_ROWS = 1_024  # that a background is chosen from
_CENTROIDS = 256  # in their place, for a model that holds no row
_STRATA_PER_GAP = 64
_SWEEPS = 8  # the choice has nearly always settled by then
_TILT_RIDGE = 1e-4  # keeps the weights apart from zero where too few rows cannot match every mean


def stratified(weight: Array, values: Array, count: int = _SAMPLED_ROWS) -> tuple[Array, Array]:
    """The places of at most ``count`` rows, and weights that keep the mean of the (n,) or (n, t) values."""
    if len(weight) <= count:
        return np.arange(len(weight)), weight
    stratum = _strata(values.reshape(len(weight), -1), weight / weight.sum(), count)
    # The first to finish this race is drawn in proportion to its weight.
    race = (np.random.default_rng(0).exponential(size=len(weight)) / weight).argsort()
    places = np.sort(race[np.unique(stratum[race], return_index=True)[1]])
    return places, np.bincount(stratum, weight)[stratum[places]]


def centroids(training: Training, embedding: Embedding, weighs: bool, seed: int) -> Rows:
    """The means of disjoint clusters of rows that are alike in the metric, each with its rows' weight.

    Levels have no mean. Those of large categories become unseen ones, and their target means stand for them.
    """
    least = training.least_rows
    rows = moved(sample(training.everything, least * _CENTROIDS, seed), HOST)
    labels = equal_clusters(embedding(rows).x, len(rows) // least)

    def means(values: torch.Tensor) -> torch.Tensor:
        return cluster_means(values.double().view(len(rows), -1), labels)[0]

    x = means(rows.x).float()
    weight = labels.bincount(rows.weight if weighs else None).double()
    return replace(
        Rows.of(x, torch.zeros_like(weight), weight),
        levels=torch.tensor(training.n_levels, dtype=torch.int32).repeat(len(x), 1),
        baseline=means(rows.baseline)[:, 0],
    )


def representatives(sample: Rows, means: Array, scales: Array, count: int) -> tuple[Array, Array]:
    """The places of at most ``count`` rows, and the share of the sample that each stands for.

    Args:
        sample: Rows on the host.
        means: (n,) their predictions, or (n, classes).
        scales: (d,) how much each coordinate matters.
        count: A sample of no more rows is kept whole.
    """
    shares = (sample.weight / sample.weight.sum()).numpy()
    if len(sample) <= count:
        return np.arange(len(sample)), shares

    means = means.reshape(len(sample), -1)
    deviations = means - shares @ means
    deviations /= np.sqrt(shares @ deviations**2) + 1e-300
    stratum = _strata(means, shares, count)
    weights = np.bincount(stratum, shares)

    points = torch.from_numpy(np.c_[sample.x.numpy() * scales, deviations / means.shape[1]])
    distances = torch.cdist(points, points, p=1).numpy()
    to_sample = distances @ shares
    chosen = np.unique(stratum, return_index=True)[1]
    to_chosen = weights @ distances[chosen]
    for slot in np.tile(np.arange(len(chosen)), _SWEEPS):
        to_chosen -= weights[slot] * distances[chosen[slot]]
        chosen[slot] = np.where(stratum == slot, to_sample - to_chosen, np.inf).argmin()
        to_chosen += weights[slot] * distances[chosen[slot]]
    return chosen, _balanced(weights, deviations[chosen])


def _strata(values: Array, shares: Array, count: int) -> Array:
    """Each row's stratum, of at most ``count``, from (n, t) values and shares that sum to 1.

    Half of the strata go by the rows' shares, and half by their part in the mean absolute deviation.
    A few more end at the widest gaps between the values, such as those between classes.
    """
    deviations = values - shares @ values
    deviations /= shares @ np.abs(deviations) + 1e-300
    sizes = shares * (1 + np.abs(deviations).mean(1))
    order = np.lexsort([deviations.max(1), deviations.argmax(1)])
    n_gaps = count // _STRATA_PER_GAP
    middles = sizes[order].cumsum() - sizes[order] / 2
    begins = np.diff(middles * (count - n_gaps) // sizes.sum()) > 0
    gaps = np.abs(np.diff(deviations[order], axis=0)).sum(1)
    begins[np.argsort(-gaps, kind="stable")[:n_gaps]] = True
    return np.asarray(np.r_[0, begins.cumsum()][order.argsort()])


def _balanced(weights: Array, deviations: Array) -> Array:
    """The weights nearest to these in relative entropy under which the (b, t) deviations average zero."""

    def dual(tilt: Array) -> tuple[float, Array]:
        logits = np.log(weights) + deviations @ tilt
        value = logsumexp(logits) + _TILT_RIDGE * tilt @ tilt / 2
        return value, softmax(logits) @ deviations + _TILT_RIDGE * tilt

    tilt = minimize(dual, np.zeros(deviations.shape[1]), jac=True, method="L-BFGS-B").x
    return np.asarray(softmax(np.log(weights) + deviations @ tilt))
