"""Parquet files, folders and datasets, read as shards."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds

from scalerfm_solvers._shards import BLOCK_ROWS, Shards

# Spark's INT96 times overflow as nanoseconds. Pre-buffering would hold whole row groups.
_FORMAT = ds.ParquetFileFormat(
    read_options=ds.ParquetReadOptions(coerce_int96_timestamp_unit="ms"),
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True),
)


def open_parquet(path: str | os.PathLike[str]) -> ds.Dataset:
    """A file, or a folder with any hive partitions as columns and one schema that fits every file."""
    location = Path(path).expanduser()
    if not location.exists():
        raise FileNotFoundError(f"{location} does not exist. Give the path of a Parquet file or folder.")
    options = {"format": _FORMAT, "partitioning": "hive" if location.is_dir() else None}
    try:
        dataset = ds.dataset(location, **options)
        if not dataset.files:
            raise ValueError(f"{location} holds no files. Give a folder of Parquet files.")
        # Left alone, the first file's schema wins: later columns vanish, and wider numbers are rounded.
        schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
        return ds.dataset(location, pa.unify_schemas(schemas, promote_options="permissive"), **options)
    except pa.ArrowTypeError as error:
        raise ValueError(f"The files in {location} disagree on a column's type. Make them agree: {error}") from error
    except pa.ArrowInvalid as error:
        raise ValueError(f"{location} cannot be read as Parquet. Convert or repair it: {error}") from error


@dataclass(frozen=True)
class DatasetShards(Shards[tuple[int, pa.Table]]):
    """Blocks of `BLOCK_ROWS` rows with their first position, whatever the files and row groups."""

    dataset: ds.Dataset
    columns: Sequence[str]

    def __iter__(self) -> Iterator[tuple[int, pa.Table]]:
        scanner = self.dataset.scanner(
            columns=list(self.columns),
            batch_size=BLOCK_ROWS,
            batch_readahead=0,
            fragment_readahead=0,
            use_threads=False,
        )
        start, waiting = 0, scanner.projected_schema.empty_table()
        for batch in scanner.to_batches():
            waiting = pa.concat_tables([waiting, pa.Table.from_batches([batch])])
            while len(waiting) >= BLOCK_ROWS:
                yield start, waiting.slice(0, BLOCK_ROWS)
                start, waiting = start + BLOCK_ROWS, waiting.slice(BLOCK_ROWS)
        if len(waiting) or start == 0:
            yield start, waiting
