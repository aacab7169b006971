"""The labels that a classifier chooses between. Rows carry a label's place among them."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from scalerfm._tables.levels import Label, Vocabulary, merge_spellings, plain_label
from scalerfm._tables.source import listed
from scalerfm._tables.values import Column, decoded, is_instant, labels
from scalerfm_solvers._machine import Array, warn

MOST_CLASSES = 2_000  # arbitrary. A block's probabilities then take 1 GB


@dataclass(frozen=True)
class Classes:
    labels: tuple[str, ...]  # as text, in the order of their values
    dtype: str  # NumPy's, for the values
    counts: tuple[int, ...]  # the rows of each

    @classmethod
    def count(cls, blocks: Iterable[tuple[Counter[Label], str]], name: str) -> Self:
        """From each block's `tally`."""
        counts: Counter[Label] = Counter()
        for own, dtype in blocks:  # noqa: B007
            counts.update(own)
            if len(counts) > MOST_CLASSES:
                raise _continuous(name, f"over {MOST_CLASSES:,}")
        found = {label: count for label, count in merge_spellings(counts).items() if label}
        values = _values(list(found), dtype)
        if values.dtype.kind == "f" and (values % 1).any() and 2 * len(found) > counts.total():
            raise _continuous(name, f"{len(found):,}")
        if len(found) < 2:
            held = f"only one class, {next(iter(found))!r}" if found else "no class"
            raise ValueError(f"There is {held} in {name}. A classifier needs two or more.")
        _warn_of_lookalikes(found, name)
        ordered = [list(found)[place] for place in values.argsort(kind="stable")]
        return cls(tuple(ordered), dtype, tuple(found[label] for label in ordered))

    @staticmethod
    def tally(column: Column, name: str) -> tuple[Counter[Label], str]:
        distinct, index = labels(column, name)
        counts = dict(zip(distinct, np.bincount(index).tolist(), strict=True))
        return Counter(counts), _dtype(decoded(column).type)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def values(self) -> Array:
        return _values(list(self.labels), self.dtype)

    def common(self, least_rows: int) -> Self:
        """Those with so many rows. A warning names the others."""
        pairs = zip(self.labels, self.counts, strict=True)
        kept = {label: count for label, count in pairs if count >= least_rows}
        rare = [label for label in self.labels if label not in kept]
        why = f"keep_rows=False keeps no label that fewer than {least_rows} rows have"
        if len(kept) < 2:
            raise ValueError(f"{why}, which leaves {len(kept)}. A classifier needs two or more.")
        if rare:
            warn(
                f"{why}: {listed(rare)}. Their rows count as having no target, and no set will hold "
                "them. To cover them, merge them into a larger class."
            )
        return type(self)(tuple(kept), self.dtype, tuple(kept.values()))

    def codes(self, column: Column, name: str, skips_others: bool = False) -> Array:
        """float64 places, with NaN for a row without a label or, if it skips them, with another."""
        codes = self._vocabulary.codes(column, name).astype(np.float64)
        if not (unknown := codes == len(self)).any():
            return codes
        distinct, _ = labels(column.filter(unknown), name)
        strangers = [label for label in distinct if label and plain_label(label)]
        if strangers and not skips_others:
            raise ValueError(
                f"The model has no class {listed(strangers)}, which is in {name}. Its classes are "
                f"{listed(self.labels)}. Check the spelling, remove those rows, or fit again."
            )
        return np.where(unknown, np.nan, codes)

    def place(self, label: object, name: str) -> int:
        return int(self.codes(pa.array([label]), name)[0])

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.labels)


def _warn_of_lookalikes(written: Iterable[str], name: str) -> None:
    """They are not merged, since "a" and "A" may well be two classes."""
    alike: dict[str, list[str]] = {}
    for label in written:
        folded = unicodedata.normalize("NFKC", label).casefold().strip().removesuffix(".")
        alike.setdefault(folded, []).append(label)
    if doubtful := [label for group in alike.values() if len(group) > 1 for label in group]:
        warn(
            f"The labels {listed(doubtful)} in {name} differ only in case, width or a full stop. "
            "Each is a class of its own. If some mean the same, spell them the same way."
        )


def _dtype(kind: pa.DataType) -> str:
    if is_instant(kind) and getattr(kind, "tz", None) is None:
        return f"datetime64[{getattr(kind, 'unit', 'D')}]"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return str(np.dtype(kind.to_pandas_dtype()))
    return "float64" if pa.types.is_decimal(kind) else "object"


def _values(written: list[str], dtype: str) -> Array:
    if dtype == "bool":
        return np.array([label == "True" for label in written], bool)
    return np.array(written, dtype)


def _continuous(name: str, count: str) -> ValueError:
    return ValueError(
        f"Unknown label type: {name} looks continuous, with {count} distinct values. "
        "Bin it, or use RFMGPRegressor."
    )
