"""Totals by key, with intervals, in one pass. Memory grows with the keys and the cells that they touch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from scalerfm._conformal import Errors
from scalerfm._encoding import Target
from scalerfm._heads import GPHead, Prediction, text_hashes, traits_of
from scalerfm._models import Model, Query, draw_options, predict_with_errors
from scalerfm._posteriors import ErrorDraws
from scalerfm._tables import Batch, labels, listed
from scalerfm._totals.conformal import TotalsCalibration
from scalerfm._totals.gp_error import DRAWS, DrawnSums
from scalerfm._totals.sharing import Partitions, Sharing, cell_sums, combined, merged
from scalerfm._totals.summands import Summands
from scalerfm_solvers._machine import Array, warn

_OUTPUTS = ("rows", "total", "lower", "upper")
_MOSTLY = 1 / 5  # of a total's rows. Fewer incomplete ones are taken for scattered nulls


def totals_table(
    model: GPHead, query: Query, by: Any, weights: Any, exposure: Any, coverage: float
) -> pa.Table:
    """One row for each key, in order."""
    errors = _held_out_errors(model)
    summands = Summands.of(query.source, model.schema, errors, by, weights, exposure)
    if clashes := [name for name in summands.key_names if name in _OUTPUTS]:
        raise ValueError(f"by={listed(clashes)} is also a column of the result. Rename it.")
    partitions = Partitions.of(errors, summands.by)
    _warn_of_unseen_sharing(model, errors, summands)
    names = {*errors.traits.numbers, *errors.traits.labels}

    options = draw_options(DRAWS, 0, 0, 0, query.workspace)
    draw = ErrorDraws(replace(options, dtype=torch.float32))
    products = query.products

    def predict(batch: Batch) -> tuple[Prediction, tuple[Prediction, Array]]:
        prediction, scores = predict_with_errors(model, draw, batch, products)
        return prediction, (prediction, scores)

    def sums(batch: Batch, predicted: tuple[Prediction, Array]) -> _Sums:
        prediction, scores = predicted
        keys = summands.keys(batch)
        hashes = [text_hashes(*labels(column, "by")) for column in keys.values()]
        key = combined(hashes or [np.zeros(len(batch), np.int64)])
        if errors.grouped and summands.roles.groups is None:
            batch = replace(batch, group=key)
        cells = partitions.cells(traits_of(model.schema, batch, names))
        weights = summands.weights(batch)
        drawn = DrawnSums.of(scores, key, weights * prediction.function_std)
        return _Sums.of(keys, key, cells, weights, batch.time, prediction, drawn)

    query = replace(query, source=summands.expected_of(query.source))
    total = _Sums.joined(
        query.predict(Model((model,)), sums, summands.roles, summands.columns, predict)
    )
    sharing = Sharing.fit(errors, partitions, model.schema.n_rows, model.is_balanced)
    present = sharing.after(
        None if model.recent is None else model.recent.errors,
        1.0 if model.calibration is None else model.calibration.pooled.std_scale,
        model.shared_variance,
    )
    return total.table(TotalsCalibration(errors, sharing, coverage), present, model.schema.target)


@dataclass(frozen=True)
class _Sums:
    key: Array  # each one's hash, sorted
    values: dict[str, pa.ChunkedArray]  # of the keys
    terms: dict[str, Array]
    first: Array  # time
    last: Array
    cells: pa.Table
    drawn: DrawnSums

    @classmethod
    def of(
        cls,
        values: dict[str, pa.ChunkedArray],
        key: Array,
        cells: Array,
        weights: Array,
        time: Array,
        prediction: Prediction,
        drawn: DrawnSums,
    ) -> Self:
        doubt = prediction.incomplete * weights * prediction.function_std
        terms = {
            "rows": np.ones(len(key)),
            "total": weights * prediction.mean,
            "positive weights": weights.clip(min=0),
            "negative weights": weights.clip(max=0),
            "incomplete": prediction.incomplete,
            "doubt": doubt,
            "squared doubt": doubt**2,
        }
        by_cell = cell_sums(key, cells, weights * prediction.std)
        return cls(key, values, terms, time, time, by_cell, drawn)._by_key()

    @classmethod
    def joined(cls, blocks: Iterable[Self]) -> Self:
        """Whenever the new blocks outweigh the rest, so that the work is linear in the rows."""
        waiting: list[Self] = []
        for block in blocks:
            waiting.append(block)
            if sum(len(each.cells) for each in waiting) > 2 * len(waiting[0].cells):
                waiting = [cls._join(waiting)]
        return cls._join(waiting)

    @classmethod
    def _join(cls, parts: list[Self]) -> Self:
        tables = (pa.table(part.values) for part in parts)
        values = pa.concat_tables(tables, promote_options="permissive")
        terms = {
            name: np.concatenate([part.terms[name] for part in parts]) for name in parts[0].terms
        }
        key = np.concatenate([part.key for part in parts])
        distinct, index = np.unique(key, return_inverse=True)
        return cls(
            key=key,
            values=dict(zip(values.column_names, values.columns, strict=True)),
            terms=terms,
            first=np.concatenate([part.first for part in parts]),
            last=np.concatenate([part.last for part in parts]),
            cells=merged([part.cells for part in parts]),
            drawn=DrawnSums.joined([part.drawn for part in parts], index, len(distinct)),
        )._by_key()

    def _by_key(self) -> Self:
        key, places, index = np.unique(self.key, return_index=True, return_inverse=True)
        first = self.first[places]
        last = self.last[places]
        np.minimum.at(first, index, self.first)
        np.maximum.at(last, index, self.last)
        values = {name: column.take(places) for name, column in self.values.items()}
        terms = {name: np.bincount(index, term, len(key)) for name, term in self.terms.items()}
        return replace(self, key=key, values=values, terms=terms, first=first, last=last)

    def table(self, calibration: TotalsCalibration, sharing: Sharing, target: Target) -> pa.Table:
        """``sharing`` is that of today's rows, and the calibration's that of the held-out ones."""
        total = self.terms["total"].astype(np.float64)
        half_width = self._half_widths(calibration, sharing)
        least, most = self._limits(target)
        outputs = {
            "rows": self.terms["rows"].astype(np.int64),
            "total": total,
            "lower": np.maximum(total - half_width, np.minimum(least, total)),
            "upper": np.minimum(total + half_width, np.maximum(most, total)),
        }
        table = pa.table(self.values | outputs)
        return (
            table.sort_by([(name, "ascending") for name in self.values]) if self.values else table
        )

    def _half_widths(self, calibration: TotalsCalibration, sharing: Sharing) -> Array:
        """Rows that lack a value, such as those of a new level, share all their doubt about the function."""
        terms = self.terms
        lack_values = terms["incomplete"] > _MOSTLY * terms["rows"]
        doubt = np.where(lack_values, terms["doubt"] ** 2 - terms["squared doubt"], -np.inf)
        of_gp = np.maximum(self.drawn.shared_variance, doubt)
        variance, parts = sharing.variances(self.cells, self.key, of_gp)

        units = self._groups() if calibration.errors.grouped else terms["rows"]
        sizes = calibration.sizes(units, self.last - self.first)
        half_widths = np.empty(len(sizes))
        lacking = np.zeros(len(sizes), np.int64)
        for size in np.unique(sizes):
            own = sizes == size
            multipliers = calibration.multipliers(size)
            half_widths[own] = calibration.half_widths(variance[own], parts[:, own], multipliers)
            lacking[own] = multipliers.lacking or 0
        if lacking.any():
            kind = "windows that long" if calibration.errors.timed else calibration.unit
            warn(
                f"The held-out rows cannot support {np.count_nonzero(lacking):,} of {len(sizes):,} "
                f"totals: coverage={calibration.coverage} needs {calibration.needed:,} {kind}, and "
                f"they have {lacking.max():,}. Those intervals are cautious estimates, and are not "
                "calibrated. Ask for a lower coverage, or call calibrate() on more."
            )
        return half_widths

    def _groups(self) -> Array:
        """In each total. They are the second partition's cells."""
        keys = self.cells["key"].to_numpy()[self.cells["partition"].to_numpy() == 1]
        return np.bincount(self.key.searchsorted(keys), minlength=len(self.key))

    def _limits(self, target: Target) -> tuple[Array, Array]:
        low, high = target.limits
        if target.transform is not None:
            low = max(low, -target.shift)
        # No row's quantile lies beyond a mass.
        low, high = (
            end if mass is None else mass
            for end, mass in zip((low, high), target.masses, strict=True)
        )

        def at(for_positive: float, for_negative: float) -> Array:
            weights = np.array([self.terms["positive weights"], self.terms["negative weights"]])
            bounds = np.where(weights == 0, 0, [[for_positive], [for_negative]])
            return np.asarray((weights * bounds).sum(0))

        return at(low, high), at(high, low)


def _held_out_errors(model: GPHead) -> Errors:
    if model.calibration is None or model.calibration.errors is None:
        raise ValueError(
            "A total needs the errors of held-out rows, and this model has none: it is not "
            "calibrated, or was saved by an earlier release. Call calibrate() on rows that it has not seen."
        )
    return model.calibration.errors


def _warn_of_unseen_sharing(model: GPHead, errors: Errors, summands: Summands) -> None:
    if errors.grouped or errors.timed:
        return
    schema = model.schema
    if lost := [*filter(None, [schema.groups_name]), *schema.order_by]:
        cause = f"The rows that calibrated this model had no complete {listed(lost)}"
        remedy = "Call calibrate() on rows that do."
    elif not set(summands.key_names) <= set(schema.encoder.inputs):
        cause = "These keys are not input columns, and the fit held out its rows at random"
        remedy = "Fit with the key as groups, or with order_by if it is a time."
    else:
        return
    warn(
        f"{cause}, so they cannot show an error that a total's rows share, beyond the GP's own. "
        f"If there is one, the intervals are too narrow. {remedy}"
    )
