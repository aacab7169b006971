"""Where predictions may be written: to a new path, or over earlier predictions and nothing else.

Models, checkpoints and predictions are all told by what is in their files, and not by their names.
"""

import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from scalerfm._io import StorageOptions, Url, check_parent, head, is_url, located
from scalerfm._outputs.writers import column_names
from scalerfm._tables import CODECS, SUFFIXES, Suffix

STAGE_PREFIX = "_scalerfm-partial-"  # readers of Parquet skip names that begin so

# The file that marks each kind of folder, and the key that it begins with.
_MARKS = {
    "model": ("model.json", b'"scalerfm_format"'),
    "checkpoint": ("checkpoint.json", b'"scalerfm version"'),
}
_WRITTEN = [suffix for suffix in SUFFIXES if suffix != ".json"]  # which promises one JSON value
_PART = re.compile(r"part-\d{6}\.parquet")
# The columns of each kind of output, in every release, with a line for each name.
_OWN_COLUMNS = re.compile(
    r"""
    ( ^mean\nstd\nlower\nupper\n(q[\d.e-]+\n)*extrapolating
    | ^mean\ of\ .*\n((mean|std|lower|upper|q[\d.e-]+)\ of\ .*\n){7,}extrapolating
    | ^prediction\n((probability\ of|set\ has)\ .*\n){2,}extrapolating
    | ^draw\ 0(\ of\ .*)?(\ndraw\ \d+(\ of\ .*)?)*
    | ^rows\ntotal\nlower\nupper
    | \A(output\n)?query\nrow\nweight\ndistance\ntarget
    | \A(output\n)?base\ value(\neffect\ of\ .*)+
    | \A(output\n)?slope\ in\ .*(\nslope\ in\ .*)*
    )\Z
    """,
    re.MULTILINE | re.VERBOSE,
)
_HEAD_BYTES = 1 << 20  # in which a mark is looked for: arbitrary


def check_output(out: str | os.PathLike[str], overwrite: bool, inputs: object = ()) -> None:
    """Refuse a path at once. A URL waits for `checked_output`, which has its credentials."""
    if not is_url(out):
        checked_output(out, overwrite, inputs, None)


def checked_output(
    out: str | os.PathLike[str], overwrite: bool, inputs: object, options: StorageOptions
) -> Path | Url:
    """The resolved path, if predictions may go there. It reads only the heads of files at ``out``.

    Args:
        out: A file or a folder.
        overwrite: Whether earlier predictions may be replaced.
        inputs: The data, in any form. It is not opened, and matters only if it is a path or paths.
        options: For a URL.
    """
    path = located(out, options)
    if isinstance(path, Path):
        path = path.resolve()
    _check_outside_models(path)
    check_parent(path)
    if _holds_any(path, inputs):
        raise ValueError(f"Writing to {path} would destroy the input. Choose another path.")
    if path.exists():
        _check_replaceable(path, overwrite)
    if not is_folder(path, out):
        _check_suffix(path)
    return path


def is_folder(path: Path | Url, out: str | os.PathLike[str]) -> bool:
    """Whether the predictions go there in parts. ``out`` is the path as it was given."""
    if path.exists():
        return path.is_dir()
    return not Suffix.of(str(path)).text or str(out).endswith(("/", os.sep))


def _check_suffix(file: Path | Url) -> None:
    suffix = Suffix.of(str(file)).text
    if suffix and suffix not in _WRITTEN:
        raise ValueError(
            f"Cannot write {file}: scalerfm writes no {suffix} files. End its name in one of "
            f"{', '.join(_WRITTEN)}, or in / for a folder of Parquet files. "
            f"CSV and JSON Lines may be followed by one of {', '.join(CODECS)}."
        )


def _check_outside_models(path: Path | Url) -> None:
    for folder in [path, *path.parents]:
        for kind, (name, key) in _MARKS.items():
            if key in _head(folder / name):
                problem = f"{folder} is a scalerfm {kind}, so it is left alone."
                raise FileExistsError(f"{problem} Write the predictions outside it.")


def _check_replaceable(path: Path | Url, overwrite: bool) -> None:
    refusal = "so it is left alone. Choose another path."
    if isinstance(path, Path) and os.path.ismount(path):
        raise ValueError(f"{path} is a mount point, and cannot be replaced. Give a path in it.")
    if path.is_dir():
        files = [file for file in path.iterdir() if not is_stage(file)]
        if not all(_PART.fullmatch(file.name) and _holds_predictions(file) for file in files):
            raise FileExistsError(f"{path} holds files that are not predictions, {refusal}")
        if not files:
            return
    elif not (_is_empty_file(path) or _holds_predictions(path)):
        raise FileExistsError(f"{path} exists and does not hold predictions, {refusal}")
    if not overwrite:
        remedy = "Choose another path, or allow it to be replaced (overwrite=True, --overwrite)."
        raise FileExistsError(f"{path} exists. {remedy}")


def is_stage(entry: Path | Url) -> bool:
    """In a store, where new parts wait until they are all written."""
    return isinstance(entry, Url) and entry.name.startswith(STAGE_PREFIX)


def _holds_any(out: Path | Url, data: object) -> bool:
    items = data if isinstance(data, list | tuple) else [data]
    files = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    if isinstance(out, Url):  # the inputs are paths in their file system
        folder = out.ask(lambda _, path: path)
        return any(f"{file}/".startswith(f"{folder}/") for file in files)
    paths = (Path(file).expanduser() for file in files if not is_url(file))
    return any(path.exists() and path.resolve().is_relative_to(out) for path in paths)


def _is_empty_file(path: Path | Url) -> bool:
    """Such as `tempfile` makes to reserve a name."""
    return path.is_file() and not head(path, 1)


def _holds_predictions(file: Path | Url) -> bool:
    """JSON Lines without a row have no columns either, and nothing to lose."""
    if not file.is_file():
        return False
    try:
        names = _column_names(file)
    except ConnectionError:
        raise
    except (pa.ArrowException, ValueError, OSError):
        return False
    return names is None or _OWN_COLUMNS.search("\n".join(names)) is not None


def _column_names(file: Path | Url) -> list[str] | None:
    suffix = Suffix.of(str(file))

    def in_store(system: Any, path: str) -> list[str] | None:
        with system.open(path, "rb", cache_type="none") as opened:
            try:
                return column_names(opened, suffix)
            except pa.ArrowException:  # which no further try would mend
                return []

    if isinstance(file, Url):
        return file.ask(in_store)
    with file.open("rb") as opened:
        return column_names(opened, suffix)


def _head(file: Path | Url) -> bytes:
    """Nothing, unless it is an ordinary file that can be read. Opening a pipe would block."""
    try:
        return head(file, _HEAD_BYTES) if file.is_file() else b""
    except PermissionError:
        return b""
