"""A table for the examples that need more rows than any package carries."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILE_ROWS = 500_000  # arbitrary


def write_table(folder, rows, seed=0):
    """A folder of Parquet files. The noise grows with x2."""
    folder.mkdir()
    for part, start in enumerate(range(0, rows, FILE_ROWS)):
        rng = np.random.default_rng([seed, part])
        x = rng.uniform(-1, 1, (6, min(FILE_ROWS, rows - start)))
        y = np.abs(np.sin(4 * x[0])) + x[1] * x[3] + rng.normal(0, 0.2 + 0.15 * x[2])
        features = {f"x{j}": column for j, column in enumerate(x)}
        pq.write_table(pa.table(features | {"y": y}), folder / f"{part:04}.parquet")
    return folder
