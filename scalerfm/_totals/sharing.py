"""The variance of a sum of errors, when rows share parts of them.

Each of several partitions divides the rows into cells: the whole table, the groups, windows of time
of each width, the values of each column, and the keys of the totals. Two rows' errors correlate by
the sum of the shares ρ of the partitions that put them in one cell. For a = weight × std,

    variance = Σ a² + Σ_partitions ρ Σ_cells ((Σ a)² - Σ a²).

The shares are the non-negative least-squares fit to z_i z_j over all pairs of held-out rows: a
method of moments for variance components. With P partitions and N rows it costs P² N.

Two additions cover what those rows show too faintly. Their own mean error is uncertain, and the
whole table's share grows by that variance. And where they were held out at random, a cell with m
training rows is known to no better than 1 / m, whichever partition makes that the most.

Held-out rows lie among the training rows, and say nothing of the error that rows share in a gap. The
GP does. Where it gives a total's pairs of rows more covariance than all of this, its own counts.

A model of counts is *balanced*: it gives its training rows the total that they have. For rows drawn as
those were, the addition of 1 / m is then the whole error of its level. The held-out rows have far fewer
events, so only what they show beyond chance counts.

Rows that were added later may share more, as when one part of the table has changed. Their shares
count where they are clearly the greater.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.optimize import nnls

from scalerfm._conformal import Errors, Traits
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import scramble

_DAY = 86_400.0  # windows are 2^k of these, so that they keep step with days
_WIDTHS = 10  # arbitrary: from half of the held-out span down
_BINS = 16  # of a numeric column. Arbitrary
_DENSE_CELLS = 1 << 18  # up to here, counting needs no sort
_CLEAR = 4  # standard errors. Arbitrary
_CHANCE = 2  # standard errors


def width_above(span: Array | float) -> Array:
    """The narrowest window that is longer than a span. That of an instant is 0."""
    _, exponent = np.frexp(np.asarray(span) / _DAY)
    return np.where(span > 0, np.ldexp(_DAY, exponent), 0.0)


def windows(time: Array, width: float) -> Array:
    """Each time's cell."""
    return ((np.floor(time / width) if width else time) + 0.0).view(np.int64)


@dataclass(frozen=True)
class Partitions:
    """The first is the whole table. The groups or the windows follow, and then the columns."""

    grouped: bool
    widths: tuple[float, ...]
    edges: dict[str, Array]  # of each numeric column's bins
    labelled: tuple[str, ...]
    by: tuple[str, ...]  # the keys' columns, if the held-out rows have them all

    @classmethod
    def of(cls, errors: Errors, by: list[str]) -> Self:
        """A column that never varies among the held-out rows would pass for the whole table."""
        traits = errors.traits
        widths: tuple[float, ...] = ()
        if errors.timed:
            halvings = 0.5 ** np.arange(1, 1 + _WIDTHS)
            widths = tuple(dict.fromkeys([*width_above(np.ptp(traits.time)) * halvings, 0.0]))
        columns = traits.numbers | traits.labels
        varying = [name for name, values in columns.items() if (values != values[0]).any()]
        levels = np.arange(1, _BINS) / _BINS
        edges = {
            name: np.unique(np.quantile(traits.numbers[name], levels, method="lower"))
            for name in varying
            if name in traits.numbers
        }
        labelled = tuple(name for name in varying if name in traits.labels)
        known = set(by) <= set(columns) and not set(by).isdisjoint(varying)
        return cls(errors.grouped, widths, edges, labelled, tuple(by) if known else ())

    @property
    def first_column(self) -> int:
        return 1 + self.grouped + len(self.widths)

    def cells(self, traits: Traits) -> Array:
        """(partitions, n) int64."""
        cells = [np.zeros(len(traits.group), np.int64)]
        if self.grouped:
            cells.append(traits.group)
        cells += [windows(traits.time, width) for width in self.widths]
        cells += [edges.searchsorted(traits.numbers[name]) for name, edges in self.edges.items()]
        cells += [traits.labels[name] for name in self.labelled]
        if self.by:
            columns = traits.numbers | traits.labels
            cells.append(combined([columns[name].view(np.int32) for name in self.by]))
        return np.array(cells, np.int64)


def combined(hashes: list[Array]) -> Array:
    """One int64 for each row's values of several integer columns."""
    result = np.zeros(len(hashes[0]), np.int64)
    for each in hashes:
        result = scramble(result ^ each).view(np.int64)
    return result


def cell_sums(keys: Array, cells: Array, a: Array) -> pa.Table:
    """Σ a and Σ a² for each key in each cell. Those of several blocks are joined by `merged`."""
    tables = (
        pa.table(
            {"key": keys, "partition": np.full(len(a), place), "cell": own, "a": a, "squares": a**2}
        )
        for place, own in enumerate(cells)
    )
    return pa.concat_tables(merged([table]) for table in tables)


def merged(tables: list[pa.Table]) -> pa.Table:
    cell = ["key", "partition", "cell"]
    grouped = pa.concat_tables(tables).group_by(cell, use_threads=False)
    sums = grouped.aggregate([("a", "sum"), ("squares", "sum")])
    return sums.select([*cell, "a_sum", "squares_sum"]).rename_columns([*cell, "a", "squares"])


@dataclass(frozen=True)
class Sharing:
    partitions: Partitions
    shares: Array
    cells: list[Array]  # of each partition, those that have held-out rows, sorted
    counts: list[Array]  # the held-out rows in each
    training_ratio: (
        float | None
    )  # training rows for each held-out one, if they were drawn at random

    @classmethod
    def fit(
        cls, errors: Errors, partitions: Partitions, n_training: int, is_balanced: bool = False
    ) -> Self:
        distinct = [
            np.unique(own, return_inverse=True, return_counts=True)
            for own in partitions.cells(errors.traits)
        ]
        cells, codes, counts = map(list, zip(*distinct, strict=True))
        shares, pairs = _shares(errors, codes)
        at_random = not (errors.grouped or errors.timed)
        if is_balanced and at_random:
            shares = (shares - _CHANCE * np.sqrt(2 / pairs.diagonal().clip(min=1))).clip(min=0)
        else:
            shares[0] += (len(errors.z) + shares[1:] @ pairs[0, 1:]) / _row_weights(
                errors
            ).sum() ** 2
        return cls(
            partitions, shares, cells, counts, n_training / len(errors.z) if at_random else None
        )

    def after(self, later: Errors | None, std_scale: float, shared_variance: float) -> Self:
        """With what the errors of added rows share, and a further share of the whole table.

        ``std_scale`` is the calibration's. Errors that are larger than it says share that much more.
        """
        shares = self.shares.copy()
        if later is not None:
            cells = self.partitions.cells(later.traits)
            own, pairs = _shares(later, [np.unique(each, return_inverse=True)[1] for each in cells])
            is_clear = (own - shares) * np.sqrt(pairs.diagonal() / 2) > _CLEAR
            shares[is_clear] = own[is_clear] * max((later.std_scale / std_scale) ** 2, 1)
        shares[0] += shared_variance
        return replace(self, shares=shares)

    def variances(
        self, sums: pa.Table, keys: Array, of_gp: Array | float = -math.inf
    ) -> tuple[Array, Array]:
        """For sorted keys: the variance, and (partitions, keys) the part that each share adds.

        ``of_gp`` is what the GP's covariances between different rows add to each key's variance.
        """
        key, partition, cell, a, squares = (column.to_numpy() for column in sums.columns)
        place = keys.searchsorted(key)
        shape = len(self.shares), len(keys)

        def by_partition(values: Array) -> Array:
            total = np.bincount(partition * len(keys) + place, values, math.prod(shape))
            return total.reshape(shape)

        crossed = a**2 - squares
        parts = self.shares[:, None] * by_partition(crossed)
        shared = parts.sum(0)
        if self.training_ratio is not None:
            training_rows = self.training_ratio * (1 + self._held_out_rows(partition, cell))
            least = by_partition(crossed / training_rows).max(0)
            shared += (least - parts.clip(min=0).sum(0)).clip(min=0)
        variance = by_partition(squares)[0] + np.maximum(shared, of_gp)
        return variance.clip(min=0), parts

    def _held_out_rows(self, partition: Array, cell: Array) -> Array:
        rows = np.empty(len(cell))
        for place, (known, counts) in enumerate(zip(self.cells, self.counts, strict=True)):
            own = partition == place
            found = known.searchsorted(cell[own]).clip(max=len(known) - 1)
            rows[own] = counts[found] * (known[found] == cell[own])
        return rows


def _row_weights(errors: Errors) -> Array:
    """u, with a mean square of 1. A pair of rows counts as u_i u_j."""
    if errors.reliability is None:
        return np.ones(len(errors.z))
    return np.asarray(np.sqrt(errors.reliability / errors.reliability.mean()))


def _shares(errors: Errors, codes: list[Array]) -> tuple[Array, Array]:
    """Of each partition, from each row's cell in it. With their `_pairs`."""
    weights = _row_weights(errors)
    z = weights * errors.z
    z = z / (math.sqrt(np.square(z).mean()) or 1)
    products = np.array([np.square(np.bincount(own, z)).sum() - z @ z for own in codes])
    pairs = _pairs(codes, weights)
    shares = _least_squares(pairs, products)
    return shares / max(shares.sum(), 1), pairs


def _pairs(codes: list[Array], weights: Array) -> Array:
    """(P, P) the ordered pairs of different rows that two partitions both put in one cell."""
    sizes = [int(own.max()) + 1 for own in codes]
    pairs = np.empty((len(codes), len(codes)))
    for i, j in zip(*np.triu_indices(len(codes)), strict=True):
        joint = codes[i] * sizes[j] + codes[j]
        if sizes[i] * sizes[j] > _DENSE_CELLS:
            joint = np.unique(joint, return_inverse=True)[1]
        counts = np.bincount(joint, weights)
        pairs[i, j] = pairs[j, i] = max(counts @ counts - weights @ weights, 0)
    return pairs


def _least_squares(gram: Array, image: Array) -> Array:
    """The x ≥ 0 with the least x'G x - 2 x'b. The ridge only settles partitions that coincide."""
    scale = np.sqrt(gram.diagonal()).clip(min=1)
    factor = np.linalg.cholesky(gram / np.outer(scale, scale) + 1e-8 * np.eye(len(gram)))
    solution, _ = nnls(factor.T, np.linalg.solve(factor, image / scale), maxiter=100 * len(gram))
    return np.asarray(solution / scale)
