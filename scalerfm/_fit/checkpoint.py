"""Saving each stage of a long fit, so that another run can resume from the last one that finished."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np

from scalerfm import __version__
from scalerfm._encoding import TrainingTable
from scalerfm._runtime import EXECUTION, Settings, remove, staged
from scalerfm._store import FORMAT, read_document, write_document
from scalerfm._tables import Batch, content

_IDENTITY = "checkpoint.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    budget: float

    @classmethod
    def open(cls, job: TrainingTable, kind: str) -> Self:
        """A folder that was made from other data or settings is refused. That takes one pass over the data."""
        folder = Path(job.settings.checkpoint_dir).expanduser()
        with job.settings.progress.over("Checking the checkpoint", job.batches) as batches:
            data = batches.reduce(_digest, lambda a, b: hashlib.sha256(a + b).digest()).hex()
        identity = {
            "scalerfm version": __version__,
            "format": str(FORMAT),
            "estimator": kind,
            "data": data,
        } | _described(job.settings)
        if (saved := _identity(folder)) is None:
            folder.mkdir(parents=True, exist_ok=True)
            if any(not path.name.endswith(".partial") for path in folder.iterdir()):
                raise FileExistsError(f"checkpoint_dir={folder} holds other files. Give a new or an empty folder.")
            with staged(folder / _IDENTITY) as stage:
                stage.write_text(json.dumps(identity), encoding="utf-8")
        elif changed := [name for name in identity if saved.get(name) != identity[name]]:
            raise ValueError(
                f"The checkpoint in {folder} was made with different {', '.join(changed)}. "
                "Restore those, give another checkpoint_dir, or delete that one."
            )
        for unfinished in folder.glob(".*.partial"):
            remove(unfinished)
        return cls(folder, job.workspace.budget)

    def __call__(self, stage: str, compute: Callable[[], T]) -> T:
        path = self.folder / stage.replace(" ", "-")
        if path.exists():
            return cast(T, read_document(path, lambda _: self.budget)["result"])
        result = compute()
        write_document(path, {"result": result})
        return result


def saved_seed(folder: Any) -> int | None:
    """A fit without a `random_state` resumes with the one that it drew."""
    saved = None if folder is None else _identity(Path(folder).expanduser())
    return None if saved is None else int(json.loads(saved["random_state"]))


def _identity(folder: Path) -> dict[str, str] | None:
    if not (folder / _IDENTITY).is_file():
        return None
    return dict(json.loads((folder / _IDENTITY).read_text(encoding="utf-8")))


def _described(settings: Settings) -> dict[str, str]:
    names = [field.name for field in fields(settings) if field.name not in (*EXECUTION, "runner", "resume", "rates")]
    return {name: json.dumps(np.asarray(getattr(settings, name), object).tolist(), default=str) for name in names}


def _digest(batch: Batch) -> bytes:
    digest = hashlib.sha256(repr(batch.columns.column_names).encode())
    columns = (content(batch.columns[name], f"column {name!r}") for name in batch.columns.column_names)
    for values in (*columns, batch.position, batch.y, batch.weight, batch.group):
        digest.update(np.ascontiguousarray(values).data)
    return digest.digest()
