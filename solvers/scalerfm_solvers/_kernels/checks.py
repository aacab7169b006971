"""Comparing each variant of a compiled product with float64, the first time that it is used.

A compiler makes other code for each formula, dtype, width and number of right-hand sides, and any
one may be wrong on a card where the others are right. So the trial is of the variant that is about
to run, on a sample of the rows that it is about to get.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from scalerfm_solvers._kernels.profiles import slope, value
from scalerfm_solvers._kernels.torch_distances import distances
from scalerfm_solvers._machine import HOST

# Several tiles of each, with ragged edges.
_ROWS = 50
_CENTRES = 300
_MOST_SIDES = 20
_TOLERANCE = 3e-4  # three times the error that float32 products promise
_UNDERFLOW = 1e-20  # an error that is nothing, however small the answer

_passed: set[Hashable] = set()

P = TypeVar("P", bound=Callable[..., Tensor])


class BackendError(OSError):
    """A back end is missing, cannot compile or run here, or has given a wrong number."""

    library: str
    fault: str  # without the remedy

    @classmethod
    def of(cls, device: torch.device, fault: str) -> Self:
        """For one that had started well."""
        error = cls(f"{cls.library} failed on {device}: {fault}. Use backend='torch'.")
        error.fault = fault
        return error


def once(variant: Hashable, check: Callable[[], None]) -> None:
    """Run a check that raises if it fails, unless this variant has passed it already."""
    if variant not in _passed:
        check()
        _passed.add(variant)


def checked(error: type[BackendError]) -> Callable[[P], P]:
    """For a back end's `matmul`, `normal` or `gradient`. A mismatch raises ``error``."""

    def decorate(product: P) -> P:
        @functools.wraps(product)
        def with_check(backend: Any, x: Tensor, z: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
            def check() -> None:
                if (fault := _fault(product, backend, x, z, v)) is not None:
                    raise error.of(backend.device, fault)

            if x.numel() and v.numel():
                sides = v.numel() // len(v)
                one_few_or_many = min(sides.bit_length(), 3)
                once((backend, product, x.dtype, x.shape[1], one_few_or_many), check)
            return product(backend, x, z, v, *rest)

        return cast(P, with_check)

    return decorate


def _fault(
    product: Callable[..., Tensor], backend: Any, x: Tensor, z: Tensor, v: Tensor
) -> str | None:
    """The right-hand sides are random, since the real ones may be zero, or may cancel."""
    name = product.__name__
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float64, device=HOST)
    sides = [min(size, _MOST_SIDES) for size in v.shape[1:]]
    for rows, centres in _trial_rows(x, z):
        operands = [rows, centres, normal(len(centres), *sides)]
        if name == "normal":
            operands += [normal(len(rows)), normal(len(rows)).exp()]
        expected = _IN_FLOAT64[name](backend.kernel, *(each.double() for each in operands))
        error = (product(backend, *operands) - expected).norm()
        if expected.isfinite().all() and not error <= _TOLERANCE * expected.norm() + _UNDERFLOW:
            return (
                f"its {name} came out wrong for kernel={backend.kernel!r} on {x.shape[1]} "
                f"coordinates, with a relative error of {error / expected.norm():.2g}"
            )
    return None


def _trial_rows(x: Tensor, z: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Two pairs of samples on the host, which between them take both ways to a distance.

    In the first, some rows are centres too, so tensor cores leave them to differences. The second
    is shrunk, and its rows are moved clear of its centres, so that tensor cores keep every pair.
    """
    both = torch.cat([_spread(x, _ROWS), _spread(z, _CENTRES).to(x.device)]).to(HOST)
    n_rows = min(len(x), _ROWS)
    yield both[: n_rows + _ROWS], both[n_rows:]
    centred = both.double() - both.double().median(0).values
    shrunk = centred / (4 * centred.norm(dim=1).max()).clamp_min(1e-300)
    moved_clear = shrunk[: n_rows + _ROWS] + 0.6 / x.shape[1] ** 0.5
    yield moved_clear.to(x.dtype), shrunk[n_rows:].to(x.dtype)


def _spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(len(rows) // count, 1)][:count]


def _matmul(kernel: str, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
    return value(kernel, distances(x, z)) @ v


def _normal(kernel: str, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return _matmul(kernel, z, x, weight * (_matmul(kernel, x, z, v) - y))


def _gradient(kernel: str, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
    pulls = slope(kernel, distances(x, z)) * v
    return torch.stack([pull @ (row - z) for row, pull in zip(x, pulls, strict=True)])


_IN_FLOAT64: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "normal": _normal,
    "gradient": _gradient,
}
