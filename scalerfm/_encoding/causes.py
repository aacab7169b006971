"""Whether the features tell which rows have an extreme target.

A typo or a placeholder strikes any row alike, whereas real extremes have a cause.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from scalerfm._encoding.encoder import Encoder
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import ON_HOST
from scalerfm_solvers._learning import profiled
from scalerfm_solvers._linear import noisy_kernel
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, Shards, gather, uniform

# All arbitrary.
_TREE_ROWS = 20_000  # of each kind, the extreme and the others
_TREE_LEVELS = 50  # of each many-level category
LEAST_EXPLAINED = 3  # rows, that can show a cause
_SHOULDER_SHARE = 0.05  # of the rows, that count as near. A typo passes for a peak this often
_LENGTHSCALES = (1, 2, 4, 8, 16)  # in distances from a row to the nearest
_RIDGES = (1e-8, 1e-3, 1e-2, 1e-1, 1.0)  # the first stands for none
_CLEAR_DEVIANCE = 10.0


def sampled_targets(targets: Shards[Batch], share: float, seed: int) -> Array:
    def sampled(batch: Batch) -> Array:
        return np.asarray(batch.y[uniform(batch.position, seed) < share])

    return np.concatenate(list(targets.map(sampled)))


def sampled_by_kind(
    encoder: Encoder,
    batches: Shards[Batch],
    is_extreme: Callable[[Array], Array],
    n_extreme: int,
    n_rows: int,
    seed: int,
) -> Rows:
    """Enough rows of each kind, with their own targets. A row's weight is the number that it stands for."""
    encoder = replace(encoder, trend=None, known_noise=None)

    def sampled(batch: Batch) -> Rows:
        among = np.where(is_extreme(batch.y), n_extreme, n_rows - n_extreme)
        stands_for = np.maximum(among / _TREE_ROWS, 1)
        batch = replace(batch, weight=stands_for)
        return encoder.encode(batch.where(uniform(batch.position, seed) * stands_for < 1))

    return gather(batches.map(sampled))


def chance_of_extreme(rows: Rows, extreme: Array) -> Array:
    """(n,) by a small tree that has not seen the row. Zeros, if either kind has too few rows."""
    rarer = min(extreme.sum(), (~extreme).sum())
    if rarer < LEAST_EXPLAINED:
        return np.zeros(len(rows))
    tree = DecisionTreeClassifier(max_leaf_nodes=16, min_samples_leaf=2, random_state=0)
    folds = StratifiedKFold(min(rarer, 5), shuffle=True, random_state=0)
    features = np.column_stack([rows.x.numpy(), *_suspect_levels(rows, extreme)])
    weights = {"sample_weight": rows.weight.numpy()}
    chances = cross_val_predict(
        tree, features, extreme, cv=folds, method="predict_proba", params=weights
    )
    return np.asarray(chances[:, 1])


def has_shoulders(x: Tensor, y: Tensor) -> bool:
    """Whether the next greatest target is that of one of the rows nearest to the greatest."""
    peak, runner_up = y.topk(2).indices.tolist()
    distances = (x - x[peak]).square().sum(1)
    nearer = int((distances < distances[runner_up]).sum())  # the peak itself is one
    return nearer <= _SHOULDER_SHARE * len(y)


def may_be_noiseless(x: Tensor, y: Tensor) -> bool:
    """Whether a smooth function through every row is about as likely as one with noise.

    It is a test of the likelihood ratio, between Matérn 5/2 GPs on a grid of lengthscales and
    ridges. The lengthscales begin at the rows' spacing, since a shorter one would be noise itself.
    """
    x = x.double()
    spacing = torch.cdist(x, x).topk(2, largest=False).values[:, 1].median()
    if spacing == 0:  # most rows repeat, so a peak would have too
        return False
    products = replace(ON_HOST, kernel="matern52")

    def least_deviance(ridge: float) -> float:
        noise = torch.full_like(y, ridge)
        matrices = (noisy_kernel(products, x / (size * spacing), noise) for size in _LENGTHSCALES)
        return len(y) * min(float(profiled(matrix, y / y.std()).loss) for matrix in matrices)

    noiseless, *noisy = map(least_deviance, _RIDGES)
    return noiseless - min(noisy) < _CLEAR_DEVIANCE


def _suspect_levels(rows: Rows, extreme: Array) -> list[Array]:
    """An indicator for each of the levels that are commonest among the extreme rows."""
    indicators = []
    for codes in rows.levels.numpy().T:
        counts = np.bincount(codes[extreme])
        commonest = np.argsort(-counts, kind="stable")[:_TREE_LEVELS]
        indicators += [codes == level for level in commonest if counts[level] >= LEAST_EXPLAINED]
    return indicators
