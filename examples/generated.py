"""A table for the examples that need more rows than any package carries."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_table(folder, rows, seed=0):
    """Files of up to 500,000 rows. The noise grows with x2."""
    folder.mkdir()
    for part, start in enumerate(range(0, rows, 500_000)):
        rng = np.random.default_rng([seed, part])
        x = rng.uniform(-1, 1, (6, min(500_000, rows - start)))
        y = np.abs(np.sin(4 * x[0])) + x[1] * x[3] + rng.normal(0, 0.2 + 0.15 * x[2])
        pq.write_table(pa.table({f"x{j}": each for j, each in enumerate(x)} | {"y": y}), folder / f"{part:04}.parquet")
    return folder
