"""What it costs to compile the loops for a family of x86 processors, and not for this one."""

import os
import time

import results
from harness import in_new_process, warm_up
from scaling import table

ROWS = 30_000
FAMILIES = ["x86-64-v3", "generic"]


def processor_seconds():
    """Of a fit without trees, which Numba does not compile, and of as many predictions."""
    from scalerfm import RFMGPRegressor

    rows, _ = table(ROWS, seed=0)
    start = time.process_time()
    model = RFMGPRegressor(trees=False, n_jobs=1, random_state=0).fit(rows, "y")
    fitted = time.process_time()
    model.predict_interval(rows)
    return fitted - start, time.process_time() - fitted


def main():
    with results.table("processors", "compiled for", "fit, CPU s", "predict, CPU s") as add:
        for family in None, *FAMILIES:
            if family is not None:
                os.environ.update(NUMBA_CPU_NAME=family, NUMBA_CPU_FEATURES="")
            in_new_process(warm_up)
            seconds = in_new_process(processor_seconds)
            add(family or "this processor", *(f"{each:.1f}" for each in seconds))


if __name__ == "__main__":
    main()
