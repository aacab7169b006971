"""Streaming predictions to Parquet or CSV."""

import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv
import pyarrow.parquet as pq

from scalerfm._predict.destination import DELIMITERS, STAGE_PREFIX, checked_output, is_stage
from scalerfm._predict.query import Predictions
from scalerfm._runtime import Url, Workspace, staged
from scalerfm._tables import is_label

_BLOCKS_PER_FILE = 4  # arbitrary
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"  # how a cell begins that a spreadsheet would run
_NUMBER = r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$"  # which is harmless, though it may begin so


def write_tables(
    tables: Iterable[pa.Table],
    out: str | os.PathLike[str],
    overwrite: bool,
    inputs: Sequence[str],
    workspace: Workspace | None = None,
) -> None:
    """One file, or numbered parts where ``out`` is a folder or has no suffix.

    There must be at least one table, which gives the columns, but it need have no rows. If they are
    `Predictions`, their workers write the parts wherever they can.
    """
    workspace = workspace or Workspace()
    check = partial(checked_output, out, overwrite, options=workspace.storage_options)
    path = check(list(inputs))
    named_as_folder = not path.suffix or str(out).endswith(("/", os.sep))
    as_folder = path.is_dir() if path.exists() else named_as_folder
    delimiter = DELIMITERS.get(path.suffix.lower())
    with _staged(path, as_folder, workspace) as stage:
        if as_folder:
            _write_parts(tables, stage, workspace)
        else:
            assert isinstance(stage, Path)
            write = (
                _write_parquet if delimiter is None else partial(_write_text, delimiter=delimiter)
            )
            write(iter(tables), stage)
        check(())  # something else may have been put there during the work


@contextmanager
def _staged(path: Path | Url, as_folder: bool, workspace: Workspace) -> Iterator[Path | Url]:
    """As `staged`. A store cannot rename, so it copies the parts into place once all are written."""
    if isinstance(path, Path):
        with staged(path) as local:
            yield local
    elif not as_folder:
        yield (local := workspace.scratch.path / uuid.uuid4().hex)
        path.upload(local)
    else:
        stage = path / f"{STAGE_PREFIX}{uuid.uuid4().hex[:8]}"
        try:
            yield stage
            names = [part.name for part in stage.iterdir()]
            for name in names:
                (path / name).copy_from(stage / name)
            for old in path.iterdir():
                if not (is_stage(old) or old.name in names):
                    old.remove()
        finally:
            with suppress(ConnectionError):  # which would hide the first error
                stage.remove()


def _write_parts(tables: Iterable[pa.Table], folder: Path | Url, workspace: Workspace) -> None:
    if isinstance(folder, Path):
        folder.mkdir()
    if isinstance(tables, Predictions) and workspace.writer(folder).remote:
        tables.consume_on_workers(partial(_write_part, folder))
        return
    tables = iter(tables)
    for number, first in enumerate(tables):
        others = itertools.islice(tables, _BLOCKS_PER_FILE - 1)
        _write_part(folder, number, itertools.chain([first], others))


def _write_part(folder: Path | Url, number: int, tables: Iterator[pa.Table]) -> None:
    _write_parquet(tables, stream := pa.BufferOutputStream())
    (folder / f"part-{number:06}.parquet").write_bytes(stream.getvalue().to_pybytes())


def _write_parquet(tables: Iterator[pa.Table], file: Path | pa.NativeFile) -> None:
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write_text(tables: Iterator[pa.Table], file: Path, delimiter: str) -> None:
    tables = map(_without_formulas, tables)
    first = next(tables)
    options = csv.WriteOptions(delimiter=delimiter)
    # The file is opened here, so that it is certain to be closed before it is renamed.
    with file.open("wb") as raw, csv.CSVWriter(raw, first.schema, write_options=options) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _without_formulas(table: pa.Table) -> pa.Table:
    names = _escaped(pa.array(table.column_names)).to_pylist()
    return pa.table([_escaped(column) for column in table.columns], names=names)


def _escaped(column: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    if not (is_label(column.type) or is_bytes):
        return column
    text = column.cast(pa.large_string())
    is_number = pc.match_substring_regex(text, _NUMBER)
    return pc.if_else(is_number, text, pc.replace_substring_regex(text, _FORMULA, r"'\1"))
