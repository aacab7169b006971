"""What a fork server does once, so that none of its processes has to."""

import gc
import importlib

from numba.core.registry import cpu_target

for module in "isolation", "scalerfm._estimators", "dask.dataframe", "lightgbm", "s3fs":
    importlib.import_module(module)
cpu_target.target_context.refresh()  # as Numba does before it loads its first loop
gc.freeze()  # or each process would copy all this memory in its first full collection
