"""Documents: records as plain data, which names no class. Folders and pickles both hold one.

    a record       {"record": tag, "fields": {tag: node}}
    a dict         {"dict": {key: node}}
                   or {"pairs": [[node, node]]}, if some key is not text
    a tuple        {"tuple": [node]}
    an array       {"array": array}
    a tensor       {"tensor": array}, or {"scalar": number}
    a timedelta    {"seconds": number}

Lists, text, numbers and None stand for themselves.
"""

import datetime
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from scalerfm._store.tags import build, tagged
from scalerfm_solvers._neighbours import StoredRecords

Node: TypeAlias = Any
Tagged: TypeAlias = tuple[str, dict[str, Any]]  # a record's tag, and its fields


def encode(value: Any, describe: Callable[[Any], Tagged | None] = tagged) -> Node:
    """The document shares the value's arrays. ``describe`` says what is a record."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, StoredRecords):
        return {"array": value}
    if (record := describe(value)) is not None:
        tag, fields = record
        encoded = {name: encode(item, describe) for name, item in fields.items()}
        return {"record": tag, "fields": encoded}
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return {"pairs": [encode(list(pair), describe) for pair in value.items()]}
    if isinstance(value, dict):
        return {"dict": {key: encode(item, describe) for key, item in value.items()}}
    if isinstance(value, list):
        return [encode(item, describe) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encode(item, describe) for item in value]}
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return {"seconds": float(np.timedelta64(value) / np.timedelta64(1, "s"))}
    if isinstance(value, Tensor):  # a checkpoint is written while the fit is on its device
        return {"scalar": value.item()} if value.ndim == 0 else {"tensor": value.cpu().numpy()}
    if isinstance(value, set | frozenset | range):
        value = list(value)
    array = np.asarray(value)
    if array.ndim and array.dtype.kind in "biuf":
        return {"array": array}
    return array.tolist()  # NumPy's scalars and arrays of text, as Python's


def decode(node: Node) -> Any:
    """The inverse of `encode`. It builds no class but those in `tags`."""
    match node:
        case list():
            return list(map(decode, node))
        case {"record": tag, "fields": fields}:
            return build(tag, {name: decode(item) for name, item in fields.items()})
        case {"dict": items}:
            return {key: decode(item) for key, item in items.items()}
        case {"pairs": pairs}:
            return dict(decode(pairs))
        case {"tuple": items}:
            return tuple(decode(items))
        case {"seconds": seconds}:
            return datetime.timedelta(seconds=seconds)
        case {"scalar": number}:
            return torch.tensor(number, dtype=torch.float64)
        case {"array": array}:
            return array
        case {"tensor": array}:  # joblib may map it read-only, which torch does not take
            return torch.from_numpy(np.require(array, requirements="W"))
    return node


def rewrite(node: Node, change: Callable[[dict[str, Any]], Node]) -> Node:
    """A copy in which each record and array has gone through ``change``, the innermost first."""
    match node:
        case list():
            return [rewrite(item, change) for item in node]
        case {"record": tag, "fields": fields}:
            rewritten = {name: rewrite(item, change) for name, item in fields.items()}
            return change({"record": tag, "fields": rewritten})
        case {"dict": items}:
            return {"dict": {key: rewrite(item, change) for key, item in items.items()}}
        case {"tuple": items}:
            return {"tuple": rewrite(items, change)}
        case {"array": _} | {"tensor": _}:
            return change(node)
    return node
