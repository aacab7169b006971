"""Scratch copies of files that cannot be read many times where they are, or as they are."""

import io
import itertools
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.fs as fs
import pyarrow.json
import pyarrow.parquet as pq

from scalerfm._io import Url, is_web
from scalerfm._runtime import Workspace
from scalerfm._tables.conversion import plain_table
from scalerfm._tables.decoding import open_text
from scalerfm._tables.files import Listing, naming_file
from scalerfm._tables.formats import Format, without_query
from scalerfm._tables.stamps import Stamp
from scalerfm_solvers._shards import BLOCK_ROWS, naming_disk_errors

_JSON_CHARACTERS = 1 << 24  # parsed at a time: arbitrary
_FEATHER_MARK = b"ARROW1"  # Arrow's stream format, which shares the suffix .arrow, has none


def downloaded(listing: Listing, kind: Format, workspace: Workspace) -> Listing:
    """A web server's files, each from one request. Other files stay where they are.

    So does Parquet, if the server tells its size and its version: only then can it be read by
    range, and a change be seen.
    """
    if not is_web(listing.paths[0]):
        return listing
    stamps = map(partial(Stamp.of, listing.filesystem), listing.paths)
    if kind is Format.PARQUET and all(stamp.size and stamp.version for stamp in stamps):
        return listing

    def download(url: str, folder: Path) -> Iterator[Path]:
        file = folder / posixpath.basename(without_query(url))[-100:].rjust(3, "_")
        Url(url, workspace.storage_options).download(file)
        yield file

    return _copied(listing, workspace, download)


def as_parquet(listing: Listing, kind: Format, workspace: Workspace) -> Listing:
    """JSON Lines, Feather or ORC, which can then be read by column and on workers."""

    def convert(path: str, folder: Path) -> Iterator[Path]:
        if kind is Format.JSON_LINES:
            tables = _json_tables(listing, path, workspace.encoding)
        else:
            tables = _columnar_tables(listing, path, kind)
        watched = Stamp.of(listing.filesystem, path).watch(tables)
        for number, (schema, alike) in enumerate(itertools.groupby(watched, lambda t: t.schema)):
            _write(alike, schema, file := folder / f"{number}.parquet")
            yield file

    return _copied(listing, workspace, convert)


def _copied(
    listing: Listing, workspace: Workspace, copy: Callable[[str, Path], Iterable[Path]]
) -> Listing:
    """Each file's copies get a folder of their own, which keeps its partition keys."""
    base = workspace.scratch.path / uuid.uuid4().hex
    origins: dict[str, str] = {}
    for number, path in enumerate(listing.paths):
        folder = base.joinpath(str(number), *listing.partitions(path))
        with naming_disk_errors(base):
            folder.mkdir(parents=True)
        origins |= {file.as_posix(): listing.shown(path) for file in copy(path, folder)}
    if not (paths := list(origins)):
        raise ValueError(f"{listing.shown(listing.paths[0])} has no rows. Give a file with data.")
    origins[base.as_posix()] = listing.shown(listing.base)
    return Listing(fs.LocalFileSystem(), base.as_posix(), paths, origins=origins)


def _write(tables: Iterable[pa.Table], schema: pa.Schema, file: Path) -> None:
    with naming_disk_errors(file.parent):
        writer = pq.ParquetWriter(file, schema)
    with writer:
        for table in tables:
            with naming_disk_errors(file.parent):
                writer.write_table(table)


def _json_tables(listing: Listing, path: str, encoding: str | None) -> Iterator[pa.Table]:
    """Each has its own types, since Arrow's streaming reader would hold all to the first's."""
    naming = naming_file(listing.shown(path), "JSON Lines, with one object a line")
    with open_text(listing, path, encoding) as text, naming:
        while lines := text.readlines(_JSON_CHARACTERS):
            if content := "".join(lines).strip().encode():
                yield _parsed(content)


def _parsed(content: bytes) -> pa.Table:
    """Text stays text, to be read as any other is. Arrow would drop a time's zone."""
    read = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    table = pyarrow.json.read_json(io.BytesIO(content), read)
    times = {field.name for field in table.schema if pa.types.is_timestamp(field.type)}
    if not times:
        return table
    parse = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(times, pa.string())))
    return pyarrow.json.read_json(io.BytesIO(content), read, parse).select(table.column_names)


def _columnar_tables(listing: Listing, path: str, kind: Format) -> Iterator[pa.Table]:
    """One at least. Small batches are joined, or each would become a row group."""
    with (
        naming_file(listing.shown(path), kind.value),
        listing.filesystem.open_input_file(path) as file,
    ):
        schema, batches = _orc_batches(file) if kind is Format.ORC else _feather_batches(file)
        waiting = []
        rows = 0
        for batch in batches:
            waiting.append(batch)
            rows += len(batch)
            if rows >= BLOCK_ROWS:
                yield _joined(waiting, schema)
                waiting, rows = [], 0
        yield _joined(waiting, schema)


def _joined(batches: list[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    table = plain_table(pa.Table.from_batches(batches, schema))
    return table.replace_schema_metadata(schema.metadata)  # which tells pandas' index


def _feather_batches(file: pa.NativeFile) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    is_stream = file.read(len(_FEATHER_MARK)) != _FEATHER_MARK
    file.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(file)
        return stream.schema, stream
    reader = pa.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _orc_batches(file: pa.NativeFile) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    from pyarrow.orc import ORCFile  # which some builds of Arrow lack

    reader = ORCFile(file)
    return reader.schema, map(reader.read_stripe, range(reader.nstripes))
