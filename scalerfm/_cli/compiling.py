"""Compiling ahead of time, by small fits that between them reach the SIMD loops."""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa

import scalerfm
from scalerfm_solvers._machine import cache_folder

_ROWS = 600  # the fewest on which every stage runs, with room to spare
_SMALL: dict[str, Any] = {
    "calibration_fraction": 0.2,
    "device": "cpu",
    "effort": "fast",
    "n_centres": 50,
    "n_rounds": 1,
    "random_state": 0,
    "verbose": 0,
}
_FITS: list[dict[str, Any]] = [
    {"posterior": "vecchia", "solver": "nystrom", "trees": True},
    {"posterior": "exact", "solver": "cg"},
    {"posterior": "nystrom"},
]


def compile_loops(worker: object = None) -> str:
    """Fill Numba's cache for this processor, and say where it is."""
    if cache_folder() is None:
        raise PermissionError(
            "No folder for the compiled code can be written. Set NUMBA_CACHE_DIR to one that can."
        )
    table = _table()
    with warnings.catch_warnings(action="ignore"):  # they would be of rows that nobody asked about
        for options in _FITS:
            model = scalerfm.RFMGPRegressor(**_SMALL, **options).fit(table, "y")
            model.predict_table(table)
    return f"The compiled code is under {cache_folder()}"


def _table() -> pa.Table:
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, _ROWS))
    level = rng.integers(20, size=_ROWS)  # enough levels to be given offsets
    y = np.sin(a) + np.abs(b) + np.cos(level) + 0.1 * noise
    return pa.table({"a": a, "b": b, "level": [f"level {each}" for each in level], "y": y})
