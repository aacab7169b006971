"""Streaming predictions to Parquet or CSV."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv
import pyarrow.parquet as pq

from scalerfm._predict.model import Prediction
from scalerfm._runtime import check_parent, staged
from scalerfm._tables import is_label, listed
from scalerfm_solvers._machine import Array

_BLOCKS_PER_FILE = 4
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
_NUMBER = r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$"
_PART = re.compile(r"part-\d{6}\.parquet")


def prediction_columns(keep: Sequence[str], quantiles: Array) -> list[str]:
    names = [*keep, "mean", "std", "lower", "upper", *(f"q{level}" for level in quantiles.tolist()), "extrapolating"]
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise ValueError(f"The output would have two columns called {listed(repeated)}. Change `keep` or `quantiles`.")
    return names


def prediction_table(kept: pa.Table, prediction: Prediction, levels: Array, names: list[str]) -> pa.Table:
    quantiles = np.ascontiguousarray(prediction.quantiles(levels).T)
    columns = [column.take(np.arange(len(column))) for column in kept.columns]  # a slice would pickle its whole column
    return pa.table([*columns, prediction.mean, prediction.std, *quantiles, prediction.extrapolating], names=names)


def write_tables(
    tables: Iterable[pa.Table], out: str | os.PathLike[str], overwrite: bool, inputs: Sequence[str]
) -> None:
    """One file, or numbered parts where ``out`` is a folder or has no suffix."""
    path = Path(out).expanduser().resolve()
    as_folder = path.is_dir() or (not path.exists() and (not path.suffix or str(out).endswith(("/", os.sep))))
    _check_destination(path, overwrite, inputs)
    delimiter = None if as_folder else _DELIMITERS.get(path.suffix.lower())
    with staged(path) as stage:
        if as_folder:
            stage.mkdir()
        writer = None
        try:
            for block, table in enumerate(tables):
                if delimiter is not None:
                    table = _inert(table)
                    writer = writer or csv.CSVWriter(
                        stage, table.schema, write_options=csv.WriteOptions(delimiter=delimiter)
                    )
                elif writer is None or (as_folder and block % _BLOCKS_PER_FILE == 0):
                    if writer is not None:
                        writer.close()
                    file = stage / f"part-{block // _BLOCKS_PER_FILE:06}.parquet" if as_folder else stage
                    writer = pq.ParquetWriter(file, table.schema)
                writer.write_table(table)
        finally:
            if writer is not None:
                writer.close()


def _inert(table: pa.Table) -> pa.Table:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def quoted(column: pa.Array) -> pa.Array:
        if not (is_label(column.type) or pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
            return column
        text = column.cast(pa.large_string())
        return pc.if_else(
            pc.match_substring_regex(text, _NUMBER), text, pc.replace_substring_regex(text, _FORMULA, r"'\1")
        )

    return pa.table(list(map(quoted, table.columns)), quoted(pa.array(table.column_names)).to_pylist())


def _check_destination(path: Path, overwrite: bool, inputs: Sequence[str]) -> None:
    check_parent(path)
    if any(Path(file).resolve().is_relative_to(path) for file in inputs):
        raise ValueError(f"Writing to {path} would destroy the input. Choose another path.")
    contents = list(path.iterdir()) if path.is_dir() else []
    if not all(_PART.fullmatch(file.name) for file in contents):
        raise FileExistsError(f"{path} holds files that are not predictions, so it is left alone. Choose another path.")
    if (contents or path.is_file()) and not overwrite:
        raise FileExistsError(
            f"{path} exists. Choose another path, or allow it to be replaced (overwrite=True, --overwrite)."
        )
