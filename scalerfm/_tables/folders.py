"""Parquet files as one table: one schema for them all, and columns from their folders' names."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.dataset as ds

from scalerfm._runtime import Workspace
from scalerfm._tables.conversion import plain_schema
from scalerfm._tables.files import Listing, naming_file
from scalerfm._tables.parquet import INT96_UNIT, Block, DataFile, ParquetTable
from scalerfm._tables.stored import StoredTable, from_dataset, pandas_columns
from scalerfm_solvers._shards import IN_MEMORY, Runner, Shards

_FORMAT = ds.ParquetFileFormat(ds.ParquetReadOptions(coerce_int96_timestamp_unit=INT96_UNIT))
_TEXT_IN_PANDAS = ("unicode", "categorical")


def from_parquet(listing: Listing, runner: Runner) -> StoredTable:
    """Partition keys stay text, since Arrow would guess their types afresh on each read.

    A key that the files also hold, as Polars' do, is read from the files.
    """
    schemas = _schemas(listing)
    stored = _unified(schemas, listing.shown(listing.base))
    by_file = [listing.partition_keys(path) for path in listing.paths]
    names = dict.fromkeys(name for keys in by_file for name in keys)
    lacking = [name for name in names if any(name not in schema.names for schema in schemas)]
    keys = {
        name: pa.array([each.get(name) for each in by_file], pa.string())
        for name in lacking
        if name not in stored.names
    }

    written = pandas_columns(schemas[0])
    fields = [*stored, *(pa.field(name, pa.string()) for name in keys)]
    if keys and all(field.name in written for field in fields):  # back in the frame's order
        fields.sort(key=lambda field: list(written).index(field.name))
    schema = pa.schema(fields, schemas[0].metadata)
    dataset = ds.dataset(
        listing.paths,
        schema,
        format=_FORMAT,
        filesystem=listing.filesystem,
        partitioning=ds.HivePartitioning(pa.schema(map(schema.field, lacking))),
        partition_base_dir=listing.base,
    )
    table = from_dataset(dataset, runner)
    categorical = set(table.categorical)
    for each in schemas:
        categorical.update(field.name for field in each if pa.types.is_dictionary(field.type))
    untyped = {name for name in keys if written.get(name) not in _TEXT_IN_PANDAS}
    return replace(table, keys=keys, untyped=untyped, categorical=categorical)


def from_data_files(schema: pa.Schema, files: list[DataFile]) -> StoredTable:
    """For a lake, whose log gives the schema and the files."""
    table = ParquetTable.of_files(schema, files)
    stored = from_dataset(ds.dataset(schema.empty_table()), IN_MEMORY)
    paths = tuple(file.path for file in files)
    return replace(stored, n_rows=table.n_rows, blocks=table.read, files=paths)


def within_reach(table: StoredTable, workspace: Workspace) -> StoredTable:
    """If the workers cannot read its files, this process reads them and hands the blocks over."""
    if not table.files or workspace.workers_can_read(table.files[0]):
        return table

    def blocks(columns: Sequence[str], runner: Runner) -> Shards[Block]:
        return table.blocks(columns, IN_MEMORY).on(runner)

    return replace(table, blocks=blocks)


def _schemas(listing: Listing) -> list[pa.Schema]:
    """The distinct schemas of the files. Empty files' types are guesses, and a last resort."""
    filled: dict[pa.Schema, None] = {}
    for path in listing.paths:
        with naming_file(listing.shown(path)):
            fragment = _FORMAT.make_fragment(path, listing.filesystem)
            schema = fragment.physical_schema
            if fragment.metadata.num_rows:
                filled.setdefault(schema)
    return [plain_schema(each) for each in filled or [schema]]


def _unified(schemas: list[pa.Schema], folder: str) -> pa.Schema:
    """Left alone, the first schema wins: later columns vanish, and wider numbers are rounded."""
    decoded = [pa.schema(map(_without_dictionary, schema)) for schema in schemas]
    try:
        unified = pa.unify_schemas(decoded, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise ValueError(
            f"The files in {folder} disagree on a column's type. Make them agree: {error}"
        ) from error

    # Nanoseconds end in the year 2262, and another file's later dates would wrap around.
    coarse = {each.name for schema in decoded for each in schema if _unit(each) not in (None, "ns")}
    for place, field in enumerate(unified):
        if field.name in coarse and _unit(field) == "ns":
            unified = unified.set(place, field.with_type(pa.timestamp("us", field.type.tz)))
    return unified


def _without_dictionary(field: pa.Field) -> pa.Field:
    """Text is the same whether or not a file keeps it as a dictionary."""
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _unit(field: pa.Field) -> str | None:
    return field.type.unit if pa.types.is_timestamp(field.type) else None
