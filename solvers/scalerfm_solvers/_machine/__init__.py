"""The machine: devices, their memory, threads, the vector type, and dense algebra on every core."""

from scalerfm_solvers._machine.card_memory import (
    map_rows,
    naming_card_errors,
    over_blocks,
    spare_bytes,
)
from scalerfm_solvers._machine.compiling import (
    Array,
    as_array,
    cache_folder,
    compiled,
    inlined,
    watching_compiler,
)
from scalerfm_solvers._machine.dense_algebra import (
    add_lower_gram,
    cholesky_inverse,
    mirrored,
    solve_lower,
    triangle_gram,
    try_cholesky,
)
from scalerfm_solvers._machine.devices import (
    HOST,
    device_names,
    map_instances,
    map_tensors,
    moved,
    tensor_bytes,
)
from scalerfm_solvers._machine.fallback import (
    AUTO,
    find_devices,
    forget_failure,
    is_card_error,
    on_cores,
    or_on_cores,
)
from scalerfm_solvers._machine.shared_setting import SharedSetting
from scalerfm_solvers._machine.simd import (
    BYTES,
    Vector,
    any_at_most,
    decay,
    load,
    sqrt,
    store,
    total,
    where_positive,
    zeros,
)
from scalerfm_solvers._machine.threads import (
    available_threads,
    joined,
    lent_threads,
    map_together,
    over_chunks,
    own_threads,
    thread_count,
)
from scalerfm_solvers._machine.tiles import to_tiles
from scalerfm_solvers._machine.torch_settings import plain_torch
from scalerfm_solvers._machine.transient import Transient
from scalerfm_solvers._machine.warnings import Notice, each_warning_once, held_warnings, warn

__all__ = [
    "AUTO",
    "BYTES",
    "HOST",
    "Array",
    "Notice",
    "SharedSetting",
    "Transient",
    "Vector",
    "add_lower_gram",
    "any_at_most",
    "as_array",
    "available_threads",
    "cache_folder",
    "cholesky_inverse",
    "compiled",
    "decay",
    "device_names",
    "each_warning_once",
    "find_devices",
    "forget_failure",
    "held_warnings",
    "inlined",
    "is_card_error",
    "joined",
    "lent_threads",
    "load",
    "map_instances",
    "map_rows",
    "map_tensors",
    "map_together",
    "mirrored",
    "moved",
    "naming_card_errors",
    "on_cores",
    "or_on_cores",
    "over_blocks",
    "over_chunks",
    "own_threads",
    "plain_torch",
    "solve_lower",
    "spare_bytes",
    "sqrt",
    "store",
    "tensor_bytes",
    "thread_count",
    "to_tiles",
    "total",
    "triangle_gram",
    "try_cholesky",
    "warn",
    "watching_compiler",
    "where_positive",
    "zeros",
]
