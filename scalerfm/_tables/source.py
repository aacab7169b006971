"""Any table behind one interface: named columns, read in blocks as what they stand for."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import pyarrow as pa

from scalerfm._tables.levels import tidy
from scalerfm._tables.parquet import Block
from scalerfm._tables.reading import Reading, Readings
from scalerfm._tables.spellings import Kind
from scalerfm._tables.stored import StoredTable
from scalerfm_solvers._shards import Runner, Shards


@dataclass(frozen=True)
class Source:
    """A stored table, and what its columns are expected to hold.

    Text is read only when its column is asked for. The fit says `Kind.ANY` of its features, and
    keeps their `spellings`. Later data is read `as_fitted`.
    """

    table: StoredTable
    readings: Readings
    names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)  # the stored name, where it differs
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    remembered: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, table: StoredTable) -> Self:
        return cls(table, Readings(table), table.names)

    @property
    def named(self) -> bool:
        return self.table.named

    @property
    def n_rows(self) -> int:
        return self.table.n_rows

    @property
    def files(self) -> tuple[str, ...]:
        return self.table.files

    def read(self, columns: Sequence[str], runner: Runner) -> Shards[Block]:
        origins = {name: self._origin(name) for name in columns}
        to_read = [name for name in columns if self.kinds.get(name) is not Kind.TEXT]
        kinds = {origins[name]: self.kinds.get(name) for name in to_read}
        remembered = {self._origin(name): each for name, each in self.remembered.items()}
        decided = self.readings.decide(kinds, remembered)
        readings = {name: decided[origins[name]] for name in to_read if origins[name] in decided}

        blocks = self.table.blocks(list(dict.fromkeys(origins.values())), runner)
        if readings or self.aliases:
            return blocks.map(partial(_read_block, origins, readings))
        return blocks

    def expecting(self, kind: Kind, names: Iterable[str]) -> Self:
        """What is already expected of a column stays."""
        return replace(self, kinds={**dict.fromkeys(names, kind), **self.kinds})

    def with_labels(self, names: Iterable[str]) -> Self:
        """Say which columns are labels, which a CSV file cannot."""
        return self.expecting(Kind.LABEL, names)

    def as_written(self, names: Iterable[str]) -> Self:
        """For columns that are only copied. CSV cells stay text, and nothing is ever in doubt."""
        return self.expecting(Kind.TEXT if self.table.delimited else Kind.COPIED, names)

    def with_written_copy(self, name: str, copy: str) -> Self:
        """The column can also be read under another name, as it is stored."""
        aliased = replace(self, aliases={**self.aliases, copy: self._origin(name)})
        return aliased.expecting(Kind.TEXT, [copy])

    def spellings(self, names: Iterable[str]) -> dict[str, str]:
        """How these columns spell their numbers and dates."""
        return self.readings.to_remember({name: self.kinds.get(name) for name in names})

    def had_unit(self, name: str) -> bool:
        """Whether the fit read the column as numbers with a unit, or as serial dates."""
        return bool(Reading.parse(self.remembered.get(name, "")).unit)

    def as_fitted(self, kinds: Mapping[str, Kind], spellings: Mapping[str, str]) -> Self:
        """The fit's `spellings` settle what this table cannot prove for itself."""
        return replace(self, kinds=kinds, remembered=spellings)

    def require(self, names: Sequence[str], purpose: str) -> None:
        counts = Counter([*self.names, *self.table.index])
        if missing := [name for name in names if name not in counts]:
            similar = difflib.get_close_matches(missing[0], self.names, n=1)
            hint = f"Did you mean {similar[0]!r}? " if similar else ""
            raise ValueError(
                f"The data has no column {listed(missing)}, needed for {purpose}. "
                f"{hint}Add it, or use its columns: {listed(self.names)}."
            )
        if repeated := [name for name in names if counts[name] > 1]:
            raise ValueError(
                f"The data has several columns called {listed(repeated)}. Rename them."
            )

    def renamed(self, names: Sequence[str]) -> Self:
        """The same columns, by position, under other names."""
        pairs = zip(names, self.table.names, strict=True)
        aliases = {new: old for new, old in pairs if new != old}
        return replace(self, names=tuple(names), aliases=aliases)

    def spelt_like(self, names: Iterable[str]) -> Self:
        """A column that differs from one of these only as a CSV header's would takes its name."""
        wanted = set(names)
        if not (lacking := {tidy(name): name for name in wanted.difference(self.names)}):
            return self
        own = [name if name in wanted else lacking.get(tidy(name), name) for name in self.names]
        return self.renamed(own)

    def _origin(self, name: str) -> str:
        return self.aliases.get(name, name)


def listed(names: Sequence[str], most: int = 20) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def _read_block(origins: Mapping[str, str], readings: Mapping[str, Reading], block: Block) -> Block:
    start, stored = block
    columns = {name: stored[origin] for name, origin in origins.items()}
    columns |= {name: reading.read(columns[name]) for name, reading in readings.items()}
    return start, pa.table(columns)
