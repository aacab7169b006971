"""Where predictions may be written: to a new path, or over earlier predictions and nothing else.

Models, checkpoints and predictions are all told by what is in their files, and not by their names.
"""

import csv
import io
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scalerfm._runtime import check_parent

DELIMITERS = {".csv": ",", ".tsv": "\t"}

# The file that marks each kind of folder, and the key that it begins with.
_MARKS = {
    "model": ("model.json", b'"scalerfm_format"'),
    "checkpoint": ("checkpoint.json", b'"scalerfm version"'),
}
_PART = re.compile(r"part-\d{6}\.parquet")
# How the columns of every release's predictions end, with a line for each name.
_LAST_COLUMNS = re.compile(r"^mean\nstd\nlower\nupper\n(q[\d.e-]+\n)*extrapolating\Z", re.MULTILINE)
_HEAD_BYTES = 1 << 20  # in which a mark or a line of column names is looked for: arbitrary


def check_output(out: str | os.PathLike[str], overwrite: bool, inputs: object = ()) -> Path:
    """The resolved path, if predictions may go there. It reads only the heads of files at ``out``.

    Args:
        out: A file or a folder.
        overwrite: Whether earlier predictions may be replaced.
        inputs: The data, in any form. It is not opened, and matters only if it is a path or paths.
    """
    path = Path(out).expanduser().resolve()
    _check_outside_models(path)
    check_parent(path)
    if any(file.is_relative_to(path) for file in _local_paths(inputs)):
        raise ValueError(f"Writing to {path} would destroy the input. Choose another path.")
    if path.exists():
        _check_replaceable(path, overwrite)
    return path


def _check_outside_models(path: Path) -> None:
    for folder in [path, *path.parents]:
        for kind, (name, key) in _MARKS.items():
            if key in _head(folder / name):
                problem = f"{folder} is a scalerfm {kind}, so it is left alone."
                raise FileExistsError(f"{problem} Write the predictions outside it.")


def _check_replaceable(path: Path, overwrite: bool) -> None:
    refusal = "so it is left alone. Choose another path."
    if os.path.ismount(path):
        raise ValueError(f"{path} is a mount point, and cannot be replaced. Give a path in it.")
    if path.is_dir():
        files = list(path.iterdir())
        if not all(_PART.fullmatch(file.name) and _holds_predictions(file) for file in files):
            raise FileExistsError(f"{path} holds files that are not predictions, {refusal}")
        if not files:
            return
    elif not (_is_empty_file(path) or _holds_predictions(path)):
        raise FileExistsError(f"{path} exists and does not hold predictions, {refusal}")
    if not overwrite:
        remedy = "Choose another path, or allow it to be replaced (overwrite=True, --overwrite)."
        raise FileExistsError(f"{path} exists. {remedy}")


def _local_paths(data: object) -> list[Path]:
    items = data if isinstance(data, list | tuple) else [data]
    paths = [Path(item).expanduser() for item in items if isinstance(item, str | os.PathLike)]
    return [path.resolve() for path in paths if path.exists()]


def _is_empty_file(path: Path) -> bool:
    """Such as `tempfile` makes to reserve a name."""
    return path.is_file() and path.stat().st_size == 0


def _holds_predictions(file: Path) -> bool:
    head = _head(file)
    try:
        if head.startswith(b"PAR1"):
            headers = [pq.read_schema(file).names]
        else:
            headers = [_first_row(head, delimiter) for delimiter in DELIMITERS.values()]
    except (pa.ArrowException, OSError):
        return False
    return any(_LAST_COLUMNS.search("\n".join(names)) for names in headers)


def _first_row(head: bytes, delimiter: str) -> list[str]:
    text = io.StringIO(head.decode(errors="replace"), newline="")
    try:
        return next(csv.reader(text, delimiter=delimiter), [])
    except csv.Error:
        return []


def _head(file: Path) -> bytes:
    """Nothing, unless it is an ordinary file that can be read. Opening a pipe would block."""
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as handle:
            return handle.read(_HEAD_BYTES)
    except PermissionError:
        return b""
