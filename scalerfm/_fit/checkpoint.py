"""Saving each stage of a long fit, so that another run can resume from the last that finished."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np

from scalerfm import __version__
from scalerfm._encoding import TrainingTable
from scalerfm._io import StorageOptions, Url, located, remove, staged
from scalerfm._runtime import Context, Workspace
from scalerfm._setup import CheckpointOptions
from scalerfm._store import FORMAT, holds_document, read_document, write_document
from scalerfm._tables import Batch, content

_IDENTITY = "checkpoint.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path | Url
    workspace: Workspace

    @classmethod
    def open(
        cls,
        options: CheckpointOptions,
        table: TrainingTable,
        workspace: Workspace,
        context: Context,
    ) -> Self:
        """A folder from other data or parameters is refused. That takes one pass over the data."""
        folder = workspace.locate(options.folder)
        with context.progress.over("Checking the checkpoint", table.batches) as batches:
            data = batches.reduce(_digest, lambda a, b: hashlib.sha256(a + b).digest())
        identity = {"scalerfm version": __version__, "format": str(FORMAT), "data": data.hex()}
        identity |= {name: _as_text(value) for name, value in options.parameters.items()}

        saved = _saved_identity(folder)
        if saved is None:
            _start(folder, identity)
        elif changed := [name for name in identity if saved.get(name) != identity[name]]:
            raise ValueError(
                f"The checkpoint in {folder} was made with different {', '.join(changed)}. "
                "Restore those settings, give another checkpoint_dir, or delete that one."
            )
        if isinstance(folder, Path):
            for unfinished in folder.glob(".*.partial"):
                remove(unfinished)
        return cls(folder, workspace)

    def __call__(self, stage: str, compute: Callable[[], T]) -> T:
        """A named tuple comes back as a plain one."""
        path = self.folder / stage.replace(" ", "-")
        if holds_document(path):
            return cast(T, read_document(path, lambda _: self.workspace.budget)["result"])
        result = compute()
        write_document(path, {"result": result}, self.workspace)
        return result


def saved_seed(folder: str | os.PathLike[str], options: StorageOptions) -> int | None:
    """A fit without a `random_state` resumes with the one that it drew."""
    saved = _saved_identity(located(folder, options))
    return None if saved is None else int(json.loads(saved["random_state"]))


def _start(folder: Path | Url, identity: dict[str, str]) -> None:
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    if any(not path.name.endswith(".partial") for path in folder.iterdir()):
        raise FileExistsError(
            f"checkpoint_dir={folder} holds other files. Give a new or an empty folder."
        )
    if isinstance(folder, Url):
        (folder / _IDENTITY).write_bytes(json.dumps(identity).encode())
        return
    with staged(folder / _IDENTITY) as stage:
        stage.write_text(json.dumps(identity), encoding="utf-8")


def _saved_identity(folder: Path | Url) -> dict[str, str] | None:
    if not (folder / _IDENTITY).is_file():
        return None
    return dict(json.loads((folder / _IDENTITY).read_bytes()))


def _as_text(parameter: Any) -> str:
    return json.dumps(np.asarray(parameter, object).tolist(), default=str)


def _digest(batch: Batch) -> bytes:
    names = batch.columns.column_names
    digest = hashlib.sha256(repr(names).encode())
    columns = (content(batch.columns[name], f"column {name!r}") for name in names)
    stated = [each for each in (batch.noise, batch.exposure) if each is not None]
    for values in (*columns, batch.position, batch.y, batch.weight, batch.group, *stated):
        digest.update(np.ascontiguousarray(values).data)
    return digest.digest()
