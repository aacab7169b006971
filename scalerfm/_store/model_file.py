"""An estimator on disk: its parameters and its fitted model, as one document."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from scalerfm._io import StorageOptions, Url, check_parent, located, without_secrets
from scalerfm._models import Model
from scalerfm._runtime import Workspace, budget, parse_size
from scalerfm._store.folders import read_document, write_document
from scalerfm._store.lineage import Lineage
from scalerfm._store.versions import MANIFEST, can_take_document, is_version, manifest_header

Location: TypeAlias = str | os.PathLike[str]

# These belong to the machine or the user that did the fit. A loaded model has their defaults.
_NOT_SAVED = ("device", "client", "scratch_dir", "checkpoint_dir", "storage_options")
# A model's content begins with its parameters, and that of a checkpoint's stage does not.
_OTHER_CONTENT = re.compile(rb'"content": \{"(?!parameters")\w+"')


def check_destination(path: Location, options: StorageOptions = None) -> Path | Url:
    """A model may go to a new path, an empty folder, or over another model."""
    folder = _resolved(located(path, options))
    shown = without_secrets(path)
    if any(map(is_version, [folder, *folder.parents])):
        problem = f"{shown} is among the arrays of another model, whose next save would remove it."
        raise ValueError(f"{problem} Choose another path.")
    if not folder.exists():
        check_parent(folder)
    elif not can_take_document(folder) or _OTHER_CONTENT.search(manifest_header(folder)):
        problem = f"{shown} exists and is not a scalerfm model, so it is left alone."
        raise FileExistsError(f"{problem} Choose another path.")
    else:
        check_parent(folder / MANIFEST)
    return folder


def write_model(
    path: Location,
    parameters: dict[str, Any],
    model: Model[Any],
    lineage: Lineage,
    workspace: Workspace,
) -> Lineage:
    """Save the model, unless that would undo another's update. Returns its lineage from now on."""
    folder = check_destination(path, workspace.storage_options)
    content = {"parameters": _portable(parameters), "model": model}
    version = write_document(folder, content, workspace, lineage.parent_in(folder, model))
    return lineage.after(folder, version, model)


def read_model(
    path: Location,
    memory_limit: str | int | None,
    options: StorageOptions,
) -> tuple[dict[str, Any], Model[Any], Lineage]:
    """The parameters, the model and its lineage. A ``memory_limit`` takes the place of the saved one."""
    folder = located(path, options)
    if not (folder / MANIFEST).is_file():
        cause = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        remedy = "Give the folder that save() or `scalerfm fit` wrote."
        raise FileNotFoundError(f"{without_secrets(path)} {cause}. {remedy}")
    parse_size(memory_limit)  # or a bad limit would be reported as damage

    def budget_bytes(content: dict[str, Any]) -> float:
        return budget(memory_limit or content["parameters"]["dict"]["memory_limit"])

    document = read_document(folder, budget_bytes)
    parameters = document["parameters"]
    if memory_limit:
        parameters["memory_limit"] = memory_limit
    if options is not None:
        parameters["storage_options"] = options
    model = document["model"]
    return parameters, model, Lineage().after(_resolved(folder), document["version"], model)


def _resolved(folder: Path | Url) -> Path | Url:
    return folder.resolve() if isinstance(folder, Path) else folder


def _portable(parameters: dict[str, Any]) -> dict[str, Any]:
    """The parameters, without what belongs to this machine or this process."""
    parameters = {name: value for name, value in parameters.items() if name not in _NOT_SAVED}
    if parameters["backend"] == "triton":  # which cannot run without a card
        parameters["backend"] = "auto"
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = None
    return parameters
