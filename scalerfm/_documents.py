"""Records on disk: a folder with `model.json` and NumPy arrays, each with a checksum. Nothing is pickled.

The JSON mirrors the frozen records, field by field. So the names in `_RECORDS`, and the fields of those
classes, *are* the format: to change one, raise `FORMAT` and migrate older documents in `read_document`.

Each save puts its arrays in a new subfolder and then replaces `model.json` in one rename, so that at every
moment the folder holds one whole document.
"""

import dataclasses
import datetime
import json
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scalerfm._atomic import flush, remove, staged
from scalerfm._calibration.basis import KernelBasis
from scalerfm._calibration.conformal import Calibration, Scores
from scalerfm._calibration.curves import Symmetric
from scalerfm._calibration.noise import NoiseModel
from scalerfm._calibration.sharp import Sharp
from scalerfm._calibration.sharp_gp import SharpGP
from scalerfm._data.columns import Category, Number, Scaling, Timestamp
from scalerfm._data.encoder import Encoder
from scalerfm._data.target import Target
from scalerfm._data.target_means import TargetMeans
from scalerfm._embedding import Embedding, Warps
from scalerfm._memory import LIBRARY_BYTES
from scalerfm._metric import Metric, Round
from scalerfm._model import Model, PointModel
from scalerfm._posteriors.cholesky import Cholesky
from scalerfm._posteriors.exact import ExactPosterior
from scalerfm._posteriors.global_noise import GlobalNoise
from scalerfm._posteriors.iterative import Iterative, VarianceSolver
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm._refinement import Refined
from scalerfm._ridge import KernelRidge
from scalerfm._schema import Schema
from scalerfm._solves import Solve
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._nystrom import NystromFactors
from scalerfm_solvers._records import RecordFile
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._search import Layer
from scalerfm_solvers._shards import BLOCK_ROWS

FORMAT = 1
MANIFEST = "model.json"
_MAPPED_BYTES = 1 << 18
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for family in (
        (Model, PointModel, Schema, Target, Encoder, Number, Scaling, Timestamp, Category, TargetMeans),
        (Embedding, Warps, Hyperparameters, KernelRidge, NystromFactors, Neighbours, Layer, Rows, Solve),
        (ExactPosterior, Cholesky, Iterative, VarianceSolver, NystromPosterior, VecchiaPosterior),
        (KernelBasis, NoiseModel, GlobalNoise, Symmetric, Sharp, SharpGP, Calibration, Scores),
        (Metric, Round, Refined),  # only in checkpoints, which one release writes and reads
    )
    for record in family
}


def holds_document(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as manifest:
        return b'"scalerfm_format"' in manifest.read(64)


def write_document(folder: Path, content: dict[str, Any]) -> None:
    if holds_document(folder):
        _write_into(folder, content)
    else:
        with staged(folder) as stage:
            stage.mkdir()
            _write_into(stage, content)


def read_document(folder: Path, budget: Callable[[dict[str, Any]], float]) -> dict[str, Any]:
    """An index that would crowd the ``budget``, which is a function of the undecoded content, stays on disk."""
    try:
        document = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if document["scalerfm_format"] <= FORMAT:
            if _content_checksum(content := document["content"]) != document["crc32"]:
                raise ValueError(f"{MANIFEST} has been altered")
            decode = _Decoder(folder / Path(document["arrays"]).name, (budget(content) - LIBRARY_BYTES) / 4)
            return {name: decode(value) for name, value in content.items()}
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, FileNotFoundError) as error:
        raise ValueError(f"{folder} is damaged ({error!r}). Copy or save the model again.") from error
    raise ValueError(
        f"{folder} has format {document['scalerfm_format']}, and this release reads up to {FORMAT}. Upgrade scalerfm."
    )


def _write_into(folder: Path, content: dict[str, Any]) -> None:
    stale, arrays = list(folder.glob("arrays-" + "[0-9a-f]" * 12)), folder / f"arrays-{uuid.uuid4().hex[:12]}"
    try:
        arrays.mkdir()
        encode = _Encoder(arrays)
        encoded = {name: encode(value) for name, value in content.items()}
        flush(arrays)
        header = {"scalerfm_format": FORMAT, "arrays": arrays.name, "crc32": _content_checksum(encoded)}
        with staged(folder / MANIFEST) as stage:
            stage.write_text(json.dumps(header | {"content": encoded}), encoding="utf-8")
    finally:
        # The manifest says which set is in use, wherever an interruption came.
        arrived = holds_document(folder) and arrays.name in (folder / MANIFEST).read_text(encoding="utf-8")
        for unused in stale if arrived else [arrays]:
            remove(unused)


@dataclasses.dataclass
class _Encoder:
    arrays: Path
    saved: int = 0

    def __call__(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if _RECORDS.get(type(value).__name__) is type(value):
            names = value._fields if isinstance(value, Layer) else [field.name for field in dataclasses.fields(value)]
            return {"record": type(value).__name__, "fields": {name: self(getattr(value, name)) for name in names}}
        if isinstance(value, dict):
            return {"dict": {name: self(item) for name, item in value.items()}}
        if isinstance(value, tuple | list):
            return list(map(self, value)) if isinstance(value, list) else {"tuple": list(map(self, value))}
        if isinstance(value, datetime.timedelta | np.timedelta64):
            return {"seconds": float(np.timedelta64(value) / np.timedelta64(1, "s"))}
        if isinstance(value, RecordFile):
            return self._save("array", value)
        if isinstance(value, torch.Tensor):  # a checkpoint is written while the fit is on its device
            value = value.cpu()
        array = np.asarray(list(value) if isinstance(value, set | frozenset | range) else value)
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            return {"scalar": value.item()} if isinstance(value, torch.Tensor) else array.tolist()
        # The order in memory is kept, because it decides how a product rounds.
        return self._save("tensor" if isinstance(value, torch.Tensor) else "array", np.asarray(array, order="A"))

    def _save(self, kind: str, array: Any) -> dict[str, Any]:
        path, self.saved = self.arrays / f"{self.saved}.npy", self.saved + 1
        if isinstance(array, RecordFile):
            with path.open("wb") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<i8", "fortran_order": False, "shape": array.shape}
                )
                for start in range(0, len(array), BLOCK_ROWS):
                    file.write(array[start : start + BLOCK_ROWS].data)
        else:
            np.save(path, array, allow_pickle=False)
        return {kind: path.name, "crc32": _file_checksum(path)}


@dataclasses.dataclass
class _Decoder:
    arrays: Path
    most_index_bytes: float

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return list(map(self, value))
            case {"record": name, "fields": fields}:
                decoded = {field: self(item) for field, item in fields.items()}
                if name == "Neighbours" and decoded["records"].nbytes > max(self.most_index_bytes, _MAPPED_BYTES):
                    mapped = decoded["records"].base
                    decoded["records"] = RecordFile(Path(mapped.filename), mapped.offset, mapped.shape)
                return _RECORDS[name](**decoded)
            case {"dict": items}:
                return {name: self(item) for name, item in items.items()}
            case {"tuple": items}:
                return tuple(self(items))
            case {"seconds": seconds}:
                return datetime.timedelta(seconds=seconds)
            case {"scalar": number}:
                return torch.tensor(number, dtype=torch.float64)
            case {"array": name, "crc32": checksum}:
                return self._load(name, checksum)
            case {"tensor": name, "crc32": checksum}:
                return torch.from_numpy(self._load(name, checksum))
        return value

    def _load(self, name: str, checksum: int) -> Any:
        if _file_checksum(file := self.arrays / Path(name).name) != checksum:
            raise ValueError(f"{file.name} has been cut short or altered")
        # Each mapping holds a file descriptor, and a calibration by group has thousands of small arrays.
        mapped = file.stat().st_size > _MAPPED_BYTES
        return np.asarray(np.load(file, mmap_mode="c" if mapped else None, allow_pickle=False))


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
