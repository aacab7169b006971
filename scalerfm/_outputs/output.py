"""Streaming predictions to a file, or to a folder of Parquet files."""

import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from scalerfm._io import Url, staged
from scalerfm._models import Predictions
from scalerfm._outputs.destination import STAGE_PREFIX, checked_output, is_folder, is_stage
from scalerfm._outputs.writers import write_file, write_parquet
from scalerfm._runtime import Workspace
from scalerfm._tables import Suffix

_BLOCKS_PER_FILE = 4  # arbitrary


def write_tables(
    tables: Iterable[pa.Table],
    out: str | os.PathLike[str],
    overwrite: bool,
    inputs: Sequence[str],
    workspace: Workspace | None = None,
) -> None:
    """One file in the format of its suffix, or numbered parts where ``out`` is a folder or has no suffix.

    There must be at least one table, which gives the columns, but it need have no rows. If they are
    `Predictions`, their workers write the parts wherever they can.
    """
    workspace = workspace or Workspace()
    check = partial(checked_output, out, overwrite, options=workspace.storage_options)
    path = check(list(inputs))
    as_folder = is_folder(path, out)
    with _staged(path, as_folder, workspace) as stage:
        if as_folder:
            _write_parts(tables, stage, workspace)
        else:
            assert isinstance(stage, Path)
            write_file(iter(tables), stage, Suffix.of(str(path)))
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
    write_parquet(tables, stream := pa.BufferOutputStream())
    (folder / f"part-{number:06}.parquet").write_bytes(stream.getvalue().to_pybytes())
