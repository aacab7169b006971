"""Opening older pickles, which name classes by private modules that have since gone.

Those of 0.1.0 name every record's class. Those of 0.2.0 name only the parts of reports.

An import hook stands in for those modules. It gives today's class for anything that a user holds, and an empty class
for a record. `_store` then reads the records' attributes as a document of format 1, and migrates that. Later pickles
hold a document themselves, so the list of records never grows.

Such pickles also name the classes in `_posteriors` and `scalerfm_solvers._neighbours`.
Whoever moves one of those adds its old place here, and the committed pickles fail until then.
"""

import importlib
import sys
from collections import namedtuple
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

# For each module that has gone, the module that now has its classes.
_MOVED = {
    "scalerfm._costs": "scalerfm._fit.costs",
    "scalerfm._predict": "scalerfm._reports",
    "scalerfm._predict.class_report": "scalerfm._reports.class_report",
    "scalerfm._predict.coverage": "scalerfm._conformal.coverage",
    "scalerfm._predict.report": "scalerfm._reports.report",
    "scalerfm._report": "scalerfm._reports.report",
    "scalerfm._rfm": "scalerfm._estimators.rfm",
    "scalerfm._rfmgp": "scalerfm._estimators.rfmgp",
    "scalerfm._solves": "scalerfm._metric.solves",
    "scalerfm._warnings": "scalerfm._runtime.warnings",
}
_RECORDS = {
    "scalerfm._calibration": [],
    "scalerfm._calibration.basis": ["KernelBasis"],
    "scalerfm._calibration.conformal": ["Calibration", "Scores"],
    "scalerfm._calibration.curves": ["Symmetric"],
    "scalerfm._calibration.noise": ["NoiseModel"],
    "scalerfm._calibration.sharp": ["Sharp"],
    "scalerfm._calibration.sharp_gp": ["SharpGP"],
    "scalerfm._data": [],
    "scalerfm._data.columns": ["Category", "Number", "Scaling", "Timestamp"],
    "scalerfm._data.encoder": ["Encoder"],
    "scalerfm._data.target": ["Target"],
    "scalerfm._data.target_means": ["TargetMeans"],
    "scalerfm._embedding": ["Embedding", "Warps"],
    "scalerfm._model": ["Model", "PointModel"],
    "scalerfm._posteriors.global_noise": ["GlobalNoise"],
    "scalerfm._ridge": ["KernelRidge"],
    "scalerfm._schema": ["Schema"],
    "scalerfm_solvers._likelihood": ["Hyperparameters"],
    "scalerfm_solvers._nystrom": ["NystromFactors"],
}
_ROWS_FIELDS = ("x", "levels", "y", "weight", "position", "identity", "group", "time", "baseline")

Layer = namedtuple("Layer", ["tiles", "starts", "earliest", "groups"])


class Rows(SimpleNamespace):
    def __init__(self, *arrays: Any) -> None:
        import torch

        super().__init__(**dict(zip(_ROWS_FIELDS, map(torch.tensor, arrays), strict=True)))


# These two were pickled as calls.
_CALLED: dict[str, dict[str, type]] = {
    "scalerfm_solvers._rows": {"_from_arrays": Rows},
    "scalerfm_solvers._search": {"Layer": Layer},
}


def legacy_record(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The tag and the fields of an unpickled record. In format 1 they were its class's name and its attributes."""
    if not type(value).__module__.startswith("scalerfm"):
        return None
    attributes = value._asdict() if isinstance(value, Layer) else vars(value)
    without_caches = {name: item for name, item in attributes.items() if not name.startswith("_")}
    return type(value).__name__, without_caches


class _Importer:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        known = name in _MOVED or name in _RECORDS or name in _CALLED
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if known else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default serves."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _MOVED:
            today = vars(importlib.import_module(_MOVED[name]))
            vars(module).update(
                {key: value for key, value in today.items() if isinstance(value, type)}
            )
        vars(module).update({record: type(record, (), {}) for record in _RECORDS.get(name, [])})
        vars(module).update(_CALLED.get(name, {}))


def install() -> None:
    """The hook comes last, so it sees only the imports that would otherwise fail."""
    sys.meta_path.append(_Importer())
