"""What this machine offers, and the remedy for what it lacks."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch

import scalerfm._estimators  # with every loop, each of which then has its cache folder
from scalerfm._runtime import budget
from scalerfm._trees import check_lightgbm
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear import import_falkon
from scalerfm_solvers._machine import available_threads, cache_folder, spare_bytes, thread_count

_DEPENDENCIES = ("torch", "numba", "numpy", "pyarrow", "scikit-learn", "lightgbm")
_PACKAGES_OF_EXTRAS = {
    "botorch": "botorch",
    "dask": "distributed",
    "delta": "deltalake",
    "gpytorch": "gpytorch",
    "iceberg": "pyiceberg",
    "keops": "pykeops",
    "mlflow": "mlflow-skinny",
    "plot": "matplotlib",
    "shap": "shap",
}
_NO_CACHE = "none can be written, so each process compiles afresh. Set NUMBA_CACHE_DIR."


def examine(worker: Any) -> str:
    """A line for each finding, of this process, which may be one of Dask's workers."""
    if worker is None:
        findings = [*_versions(), *_machine(None), *_back_ends()]
    else:
        from scalerfm_dask._internals import check_worker, memory_limit

        check_worker(worker)
        findings = [*_versions(), *_machine(memory_limit(worker)), *_back_ends()]
    return "\n".join(f"{name:<24}{state}" for name, state in findings)


def _versions() -> Iterator[tuple[str, str]]:
    yield "scalerfm", scalerfm.__version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for package in _DEPENDENCIES:
        yield package, _version(package) or "has no metadata"
    for extra, package in _PACKAGES_OF_EXTRAS.items():
        yield package, _version(package) or f"not installed. It comes with the `{extra}` extra."


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def _machine(memory_limit: int | None) -> Iterator[tuple[str, str]]:
    yield "Cores", f"{thread_count(-1)} usable, of which a fit takes {available_threads()}"
    yield "Memory", f"{budget(memory_limit) / 1e9:.1f} GB may be used"
    yield "Compiled code's cache", str(cache_folder() or _NO_CACHE)
    for card in _cards():
        free = spare_bytes(torch.device(card))
        yield card, f"{torch.cuda.get_device_name(card)}, with {free / 1e9:.1f} GB free"
    if torch.version.cuda is None:
        yield "Cards", "none: this build of torch has no CUDA. To use one, install a CUDA build."
    elif not _cards():
        yield "Cards", "none: torch finds no card. Check the driver and CUDA_VISIBLE_DEVICES."


def _cards() -> tuple[str, ...]:
    return tuple(f"cuda:{number}" for number in range(torch.cuda.device_count()))


def _back_ends() -> Iterator[tuple[str, str]]:
    """Triton and KeOps each try a small product, on every card."""
    yield "backend='cpu'", "ready"
    for backend in "torch", "triton", "keops":
        yield (
            f"backend={backend!r}",
            _state(Products("laplace", backend, _cards() or ("cpu",)).check),
        )
    yield "solver='falkon'", _state(import_falkon)
    yield "trees=True", _state(check_lightgbm)


def _state(check: Callable[[], object]) -> str:
    try:
        check()
    except (OSError, ImportError, ValueError) as error:
        return f"unavailable. {error}"
    return "ready"
