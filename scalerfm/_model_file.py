"""A model on disk: a folder with `model.json` and NumPy arrays, which are memory-mapped. Nothing is pickled.

The JSON mirrors the model's frozen records, field by field. So the names in `_RECORDS`, and the fields of
those classes, *are* the format: to change one, raise `FORMAT` and migrate older documents in `read_model`.

Each save puts its arrays in a new subfolder and then replaces `model.json` in one rename, so that at every
moment the folder holds one whole model.
"""

import dataclasses
import datetime
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scalerfm._atomic import check_parent, flush, remove, staged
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
from scalerfm._model import Model, PointModel
from scalerfm._posteriors.exact import ExactPosterior
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm._ridge import KernelRidge
from scalerfm._schema import Schema
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._nystrom import NystromFactors
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._search import Layer

FORMAT = 1
_MANIFEST = "model.json"
_MAPPED_BYTES = 1 << 18
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for family in (
        (Model, PointModel, Schema, Target, Encoder, Number, Scaling, Timestamp, Category, TargetMeans),
        (Embedding, Warps, Hyperparameters, KernelRidge, NystromFactors, Neighbours, Layer, Rows),
        (ExactPosterior, NystromPosterior, VecchiaPosterior),
        (KernelBasis, NoiseModel, Symmetric, Sharp, SharpGP, Calibration, Scores),
    )
    for record in family
}


def check_destination(path: str | os.PathLike[str]) -> Path:
    """A model may go to a new path, an empty folder, or over another model."""
    folder = Path(path).expanduser().resolve()
    if not folder.exists():
        check_parent(folder)
    elif not folder.is_dir() or (any(folder.iterdir()) and not _holds_model(folder)):
        raise FileExistsError(f"{path} exists and is not a scalerfm model, so it is left alone. Choose another path.")
    return folder


def write_model(path: str | os.PathLike[str], parameters: dict[str, Any], model: Model | PointModel) -> None:
    folder = check_destination(path)
    if _holds_model(folder):
        _write_into(folder, parameters, model)
    else:
        with staged(folder) as stage:
            stage.mkdir()
            _write_into(stage, parameters, model)


def read_model(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Model | PointModel]:
    folder = Path(path).expanduser()
    if not (folder / _MANIFEST).is_file():
        cause = f"has no {_MANIFEST}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {cause}. Give the folder that save() or `scalerfm fit` wrote.")
    try:
        document = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        if document["scalerfm_format"] <= FORMAT:
            arrays = folder / Path(document["arrays"]).name
            parameters = {name: _decode(value, arrays) for name, value in document["parameters"].items()}
            return parameters, _decode(document["model"], arrays)
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, FileNotFoundError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy or save the model again.") from error
    raise ValueError(
        f"{path} has format {document['scalerfm_format']}, and this release reads up to {FORMAT}. Upgrade scalerfm."
    )


def _holds_model(folder: Path) -> bool:
    if not (folder / _MANIFEST).is_file():
        return False
    with (folder / _MANIFEST).open("rb") as manifest:
        return b'"scalerfm_format"' in manifest.read(64)


def _write_into(folder: Path, parameters: dict[str, Any], model: Model | PointModel) -> None:
    stale, arrays = list(folder.glob("arrays-" + "[0-9a-f]" * 12)), folder / f"arrays-{uuid.uuid4().hex[:12]}"
    saved: list[Path] = []
    try:
        arrays.mkdir()
        document = {
            "scalerfm_format": FORMAT,
            "arrays": arrays.name,
            "parameters": {name: _encode(value, arrays, saved) for name, value in parameters.items()},
            "model": _encode(model, arrays, saved),
        }
        flush(arrays)
        with staged(folder / _MANIFEST) as stage:
            stage.write_text(json.dumps(document), encoding="utf-8")
    finally:
        # The manifest says which set is in use, wherever an interruption came.
        arrived = _holds_model(folder) and arrays.name in (folder / _MANIFEST).read_text(encoding="utf-8")
        for unused in stale if arrived else [arrays]:
            remove(unused)


def _encode(value: Any, arrays: Path, saved: list[Path]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if _RECORDS.get(type(value).__name__) is type(value):
        names = value._fields if isinstance(value, Layer) else [field.name for field in dataclasses.fields(value)]
        return {
            "record": type(value).__name__,
            "fields": {name: _encode(getattr(value, name), arrays, saved) for name in names},
        }
    if isinstance(value, tuple | list):
        items = [_encode(item, arrays, saved) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return {"seconds": float(np.timedelta64(value) / np.timedelta64(1, "s"))}
    array = np.asarray(list(value) if isinstance(value, set | frozenset | range) else value)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        return array.tolist()
    saved.append(arrays / f"{len(saved)}.npy")
    np.save(saved[-1], np.ascontiguousarray(array), allow_pickle=False)
    return {"tensor" if isinstance(value, torch.Tensor) else "array": saved[-1].name}


def _decode(value: Any, arrays: Path) -> Any:
    match value:
        case list():
            return [_decode(item, arrays) for item in value]
        case {"record": name, "fields": fields}:
            return _RECORDS[name](**{field: _decode(item, arrays) for field, item in fields.items()})
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case {"seconds": seconds}:
            return datetime.timedelta(seconds=seconds)
        case {"array": name}:
            file = arrays / Path(name).name
            # Each mapping holds a file descriptor, and a calibration by group has thousands of small arrays.
            mapped = file.stat().st_size > _MAPPED_BYTES
            return np.asarray(np.load(file, mmap_mode="c" if mapped else None, allow_pickle=False))
        case {"tensor": name}:
            return torch.from_numpy(_decode({"array": name}, arrays))
    return value
