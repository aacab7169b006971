"""A new process's import and first small fit, with and without `scalerfm compile` before it."""

import os
import subprocess
import sys
import tempfile
import time

import results
from harness import in_new_process


def import_and_fit():
    start = time.perf_counter()
    import numpy as np

    from scalerfm import RFMGPRegressor

    imported = time.perf_counter()
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000, 6))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=len(x))
    RFMGPRegressor(random_state=0).fit(x, y)
    end = time.perf_counter()
    return imported - start, end - imported, end - start


def main():
    in_new_process(exec, "import scalerfm._estimators")  # which leaves bytecode, as pip does
    with results.table("first-fit", "seconds", "import", "fit", "both") as add:
        for ahead in False, True:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["NUMBA_CACHE_DIR"] = cache
                if ahead:
                    command = [sys.executable, "-m", "scalerfm", "compile"]
                    subprocess.run(command, check=True, capture_output=True)
                label = "After `scalerfm compile`" if ahead else "Nothing compiled"
                add(label, *(f"{seconds:.1f}" for seconds in in_new_process(import_and_fit)))


if __name__ == "__main__":
    main()
