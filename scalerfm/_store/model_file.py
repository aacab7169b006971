"""An estimator on disk: its parameters and its fitted model, as one document."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from scalerfm._predict import Model, PointModel
from scalerfm._runtime import budget, check_parent, parse_size
from scalerfm._store.folders import MANIFEST, holds_document, read_document, write_document

# These name parts of the machine that did the fit.
_NOT_SAVED = {"device": "auto", "client": None, "scratch_dir": None, "checkpoint_dir": None}


def check_destination(path: str | os.PathLike[str]) -> Path:
    """A model may go to a new path, an empty folder, or over another model."""
    folder = Path(path).expanduser().resolve()
    if not folder.exists():
        check_parent(folder)
    elif not folder.is_dir() or (any(folder.iterdir()) and not holds_document(folder)):
        raise FileExistsError(f"{path} exists and is not a scalerfm model, so it is left alone. Choose another path.")
    return folder


def write_model(path: str | os.PathLike[str], parameters: dict[str, Any], model: Model | PointModel) -> None:
    parameters = parameters | _NOT_SAVED
    if parameters["backend"] == "triton":  # which names the machine too, since it cannot run without a card
        parameters["backend"] = "auto"
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = None
    write_document(check_destination(path), {"parameters": parameters, "model": model})


def read_model(
    path: str | os.PathLike[str], memory_limit: str | int | None
) -> tuple[dict[str, Any], Model | PointModel]:
    folder = Path(path).expanduser()
    if not (folder / MANIFEST).is_file():
        cause = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {cause}. Give the folder that save() or `scalerfm fit` wrote.")
    parse_size(memory_limit)
    document = read_document(folder, lambda raw: budget(memory_limit or raw["parameters"]["dict"]["memory_limit"]))
    return document["parameters"] | ({"memory_limit": memory_limit} if memory_limit else {}), document["model"]
