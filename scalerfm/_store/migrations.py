"""Bringing a document of an older format up to today's.

A migration takes one record of its format, as a tag and fields, to the next format. To change the
format, add one to `_MIGRATIONS`, and run ``tests/saved/write.py`` once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from scalerfm._store.documents import Node, Tagged, rewrite

_TAGS_OF_FORMAT_1 = {
    "Calibration": "calibration",
    "Category": "category column",
    "Cholesky": "cholesky engine",
    "Embedding": "embedding",
    "Encoder": "encoder",
    "ExactPosterior": "exact posterior",
    "GlobalNoise": "global noise",
    "Hyperparameters": "hyperparameters",
    "Iterative": "iterative engine",
    "KernelBasis": "kernel basis",
    "KernelRidge": "kernel ridge",
    "Layer": "index layer",
    "Model": "model",
    "Neighbours": "neighbour index",
    "NoiseModel": "noise model",
    "Number": "number column",
    "NystromFactors": "nystrom factors",
    "NystromPosterior": "nystrom posterior",
    "PointModel": "point model",
    "Rows": "rows",
    "Scaling": "scaling",
    "Schema": "schema",
    "Scores": "scores",
    "Sharp": "sharp quantiles",
    "SharpGP": "sharp gp quantiles",
    "Solve": "solve",
    "Symmetric": "symmetric quantiles",
    "Target": "target",
    "TargetMeans": "target means",
    "Timestamp": "timestamp column",
    "VarianceSolver": "variance solver",
    "VecchiaPosterior": "vecchia posterior",
    "Warps": "warps",
}
_FIELDS_OF_FORMAT_1 = {
    "fallback": "global_model",
    "fitted": "hyperparameters",
    "shape": "quantiles",
    "usual": "novelty_threshold",
    "usual_novelty": "novelty_threshold",
}
_ADDED_IN_FORMAT_3: dict[str, dict[str, Node]] = {
    "model": {"smearing": None, "unseen": None, "sketch": None},
    "noise model": {"caution": 1.0},
    "schema": {"spellings": {"dict": {}}},
    "timestamp column": {"placeholders": {"tuple": [None, None]}},
}
_ADDED_IN_FORMAT_4: dict[str, dict[str, Node]] = {
    "calibration": {"errors": None},
    "category column": {"shares": {"tuple": []}},
    "encoder": {"trend": None},
    "exact posterior": {"trees": None},
    "model": {"adaptation": None, "running_coverage": None},
    "neighbour index": {"older": None},
    "noise model": {"log_ceiling": math.log(50)},
    "schema": {"sample": None, "groups_name": None, "order_by": {"tuple": []}},
    "vecchia posterior": {"trees": None, "trees_share": 0.0},
}
_ADDED_IN_FORMAT_5: dict[str, dict[str, Node]] = {
    "encoder": {"responses": {"tuple": ["target"]}, "known_noise": None},
}
_ADDED_IN_FORMAT_6: dict[str, dict[str, Node]] = {
    "embedding": {"has_key": False},
    "adaptation": {"two_sided": True},
    "global noise": {"mean_variance": 0.0, "margin": 1.0},
    "classifier": {
        "adaptation": None,
        "running_coverage": None,
        "recent": None,
        "unwidened": {"tuple": []},
        "new_levels": {"tuple": []},
    },
    "model": {
        "recent": None,
        "offset": None,
        "unwidened": {"tuple": []},
        "new_levels": {"tuple": []},
        "masses": None,
        "stretches": {"tuple": []},
        "gap_noise": None,
    },
    "target": {"masses": {"tuple": [None, None]}, "placeholders": {"tuple": []}},
    "schema": {"weight_name": None, "exposure": False},
    "tree mean": {"later_rounds": {"tuple": []}},
    "held-out errors": {"reliability": None},
}
_HEADS_OF_FORMAT_5 = {
    "model": "regression head",
    "classifier": "class head",
    "point model": "point head",
}


def _from_format_1(tag: str, fields: dict[str, Node]) -> Tagged:
    """Its tags were the names of classes and of their fields."""
    fields = {_FIELDS_OF_FORMAT_1.get(name, name): value for name, value in fields.items()}
    if tag == "Model":
        fields["spread_sees_coordinates"] = not fields.pop("blind_spread")
    return _TAGS_OF_FORMAT_1[tag], fields


def _adding(added: dict[str, dict[str, Node]], tag: str, fields: dict[str, Node]) -> Tagged:
    """What an older model did not learn stays unknown, so that it predicts as it did."""
    return tag, fields | added.get(tag, {})


def _from_format_5(tag: str, fields: dict[str, Node]) -> Tagged:
    """It had five kinds of model, which are now one model with heads.

    The innermost records come first, so each of several outputs has already become a whole model.
    """
    tag, fields = _adding(_ADDED_IN_FORMAT_6, tag, fields)
    alone: dict[str, Node] = {"names": {"tuple": []}, "sharing": {"tuple": []}}
    alone |= {"shared": None, "joint": None, "sketch": None, "report": None}
    if tag in _HEADS_OF_FORMAT_5:
        sketch = fields.pop("sketch", None)
        fields.pop("posterior_name", None)
        head = {"record": _HEADS_OF_FORMAT_5[tag], "fields": fields}
        return "model", alone | {"parts": {"tuple": [head]}, "sketch": sketch}
    if tag in ("several outputs", "several point models"):
        del fields["schema"]  # which follows from the heads' own
        models = fields.pop("parts" if tag == "several outputs" else "outputs")["tuple"]
        heads = [model["fields"]["parts"]["tuple"][0] for model in models]
        return "model", alone | fields | {"parts": {"tuple": heads}}
    return tag, fields


# By the format that each reads.
_MIGRATIONS: dict[int, Callable[[str, dict[str, Node]], Tagged]] = {
    1: _from_format_1,
    2: partial(_adding, _ADDED_IN_FORMAT_3),
    3: partial(_adding, _ADDED_IN_FORMAT_4),
    4: partial(_adding, _ADDED_IN_FORMAT_5),
    5: _from_format_5,
}

FORMAT = len(_MIGRATIONS) + 1


def check_format(version: int, source: object) -> None:
    if version > FORMAT:
        raise ValueError(
            f"{source} has format {version}, and this release reads up to {FORMAT}. Upgrade scalerfm."
        )


def migrate(document: Node, version: int) -> Node:
    """From that format to today's."""
    for step in range(version, FORMAT):
        document = rewrite(document, partial(_migrate_record, _MIGRATIONS[step]))
    return document


def _migrate_record(
    migration: Callable[[str, dict[str, Node]], Tagged], node: dict[str, Any]
) -> Node:
    if "record" not in node:
        return node
    tag, fields = migration(node["record"], node["fields"])
    return {"record": tag, "fields": fields}
