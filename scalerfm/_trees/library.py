"""Importing LightGBM, which takes a moment, and which prediction does not need."""

from typing import Any


def import_lightgbm() -> Any:
    """The module. Its wheels bring no OpenMP runtime, so on a bare system the error gives the remedy."""
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise ImportError(
            "LightGBM, which fits the boosted trees, cannot be loaded. It needs an OpenMP runtime: "
            "`brew install libomp` on macOS, `apt-get install libgomp1` on Debian or Ubuntu, or "
            "`dnf install libgomp` on Red Hat. Or fit with trees=False (--no-trees). "
            f"The error was {type(error).__name__}: {error}"
        ) from error
    return lightgbm


def check_lightgbm() -> None:
    """Raise that error now. It returns nothing, so that it can run as a worker's task."""
    import_lightgbm()
