"""Read by every Python that `make test` starts, since that puts this folder on PYTHONPATH."""

import gc

# By default, collecting after each 700 new objects takes a tenth of importing and of compiling.
gc.set_threshold(50_000)
