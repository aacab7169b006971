"""The Triton kernels: K v, K'(K v), the gradient sum, and the first half of an exact search.

Squared distances come from tensor cores as |x|² - 2x'z + |z|², with each float32 split into two
float16s. That errs by up to 1e-6 |x|², which close pairs cannot afford. So a panel of points that
turns out to hold such a pair is done again by differences. The check is once a panel, which keeps
branches out of the inner loop.

A set of n points is three arguments, such as ``x, x_halves, n``, laid out by `Points`. They are
padded to whole tiles, so nothing is masked. Only operations that Triton 3.1 has are used.

    tile    ROWS × COLUMNS pairs, in registers
    panel   the tiles that are summed, and checked, together
    span    the points that one program takes
    strip   WIDTH coordinates, or SIDES right-hand sides
"""

import triton
import triton.language as tl

# The kernels that `_value` and `_slope` have. `TritonProducts` refuses any other, so their `else`
# is the last of these. A new one's error is bounded as for Matérn: see `_panel_on_cores`.
FORMULAS = ("laplace", "matern32", "matern52", "rbf")

# Points summed in the input's precision before the sum moves to float64: arbitrary.
PANEL = tl.constexpr(1_024)
# A squared distance at which every kernel is zero; an overflowed one would give NaN.
_FAR = tl.constexpr(10**6)
# A distance r is trusted if r ≥ |x|² / _TRUST. Its error, 1e-6 |x|² / r, is then under 2e-5.
_TRUST = tl.constexpr(16)

# Triton would otherwise compile afresh for each size that is 1, or a multiple of 16.
_SIZES = ["d", "span"]


@triton.jit
def _value(squared, KERNEL: tl.constexpr):
    """As in `profiles`. The constants are whole, since Triton would round others to float32."""
    if KERNEL == "laplace":
        k = tl.exp(-tl.sqrt(squared))
    elif KERNEL == "matern32":
        r = tl.sqrt(3 * squared)
        k = (1 + r) * tl.exp(-r)
    elif KERNEL == "matern52":
        r = tl.sqrt(5 * squared)
        k = (1 + r + tl.full((1, 1), 5 / 3, squared.dtype) * squared) * tl.exp(-r)
    else:  # rbf
        k = tl.exp(-0.5 * squared)
    return k


@triton.jit
def _slope(squared, KERNEL: tl.constexpr):
    if KERNEL == "laplace":
        r = tl.sqrt(squared)
        slope = tl.where(r > 0, -tl.exp(-r), 0) / tl.where(r > 0, r, 1)
    elif KERNEL == "matern32":
        slope = -3 * tl.exp(-tl.sqrt(3 * squared))
    elif KERNEL == "matern52":
        r = tl.sqrt(5 * squared)
        slope = tl.full((1, 1), -5 / 3, squared.dtype) * (1 + r) * tl.exp(-r)
    else:  # rbf
        slope = -tl.exp(-0.5 * squared)
    return slope


@triton.jit
def _by_differences(x, n, rows, z, m, columns, d):
    """A tile of squared distances. Unrolled, the loop runs out of registers at 32 coordinates."""
    squared = tl.zeros((rows.shape[0], columns.shape[0]), x.dtype.element_ty)
    for _ in range(d):
        gap = tl.load(x + rows)[:, None] - tl.load(z + columns)[None, :]
        squared += gap * gap
        x += n
        z += m
    return squared


@triton.jit
def _halves(halves, n, points, strip, WIDTH: tl.constexpr):
    """The high and the low halves of one strip of WIDTH coordinates."""
    high = (
        halves
        + (2 * strip * n.to(tl.int64) + points[:, None]) * WIDTH
        + tl.arange(0, WIDTH)[None, :]
    )  # fmt: skip
    return tl.load(high), tl.load(high + n.to(tl.int64) * WIDTH)


@triton.jit
def _inner_products(x_high, x_low, z_high, z_low):
    """x'z, less the low halves' product. Small terms come first, or they would be rounded away."""
    inner = tl.dot(x_low, tl.trans(z_high))
    inner = tl.dot(x_high, tl.trans(z_low), inner)
    return tl.dot(x_high, tl.trans(z_high), inner)


@triton.jit
def _norms(x, n, points, d):
    return tl.load(x + d * n.to(tl.int64) + points)


@triton.jit
def _on_cores(
    x_high, x_low, x_norms, x_halves, n, rows, z, z_halves, m, columns, d,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """A tile of squared distances, which rounding can make negative.

    The caller holds the first strip of x.
    """
    z_high, z_low = _halves(z_halves, m, columns, 0, WIDTH)
    squared = (
        x_norms[:, None]
        + _norms(z, m, columns, d)[None, :]
        - 2 * _inner_products(x_high, x_low, z_high, z_low)
    )  # fmt: skip
    if WIDE:
        for strip in range(1, tl.cdiv(d, WIDTH)):
            next_high, next_low = _halves(x_halves, n, rows, strip, WIDTH)
            z_high, z_low = _halves(z_halves, m, columns, strip, WIDTH)
            squared -= 2 * _inner_products(next_high, next_low, z_high, z_low)
    return squared


@triton.jit
def _no_sums(v, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SIDES: tl.constexpr):
    """Zeros to add to.

    With one right-hand side, a tile's columns are summed only at the end, since that takes an
    exchange between threads.
    """
    return tl.zeros((ROWS, COLUMNS if SIDES == 1 else SIDES), v.dtype.element_ty)


@triton.jit
def _add(sums, k, v, columns, SIDES: tl.constexpr):
    if SIDES == 1:
        sums += k * tl.load(v + columns)[None, :]
    else:
        sides = tl.load(v + columns[:, None] * SIDES + tl.arange(0, SIDES)[None, :])
        sums = tl.dot(k, sides, sums, input_precision="ieee")  # "tf32x3" aborts Triton 3.1
    return sums


@triton.jit
def _totals(sums, SIDES: tl.constexpr):
    if SIDES == 1:
        sums = tl.sum(sums, 1)[:, None]
    return sums


@triton.jit
def _panel_by_differences(
    x, n, rows, z, m, first, last, v, d,
    KERNEL: tl.constexpr, COLUMNS: tl.constexpr, SIDES: tl.constexpr,
):  # fmt: skip
    sums = _no_sums(v, rows.shape[0], COLUMNS, SIDES)
    for start in range(first, last, COLUMNS):
        columns = start + tl.arange(0, COLUMNS).to(tl.int64)
        squared = tl.minimum(_by_differences(x, n, rows, z, m, columns, d), _FAR)
        sums = _add(sums, _value(squared, KERNEL), v, columns, SIDES)
    return _totals(sums, SIDES)


@triton.jit
def _panel_on_cores(
    x, x_halves, n, rows, z, z_halves, m, first, last, v, d,
    KERNEL: tl.constexpr, COLUMNS: tl.constexpr, SIDES: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """The sums, and whether any of their terms is in doubt."""
    x_high, x_low = _halves(x_halves, n, rows, 0, WIDTH)
    x_norms = _norms(x, n, rows, d)
    sums = _no_sums(v, rows.shape[0], COLUMNS, SIDES)
    least = tl.full((rows.shape[0], COLUMNS), _FAR, tl.float32)
    for start in range(first, last, COLUMNS):
        columns = start + tl.arange(0, COLUMNS).to(tl.int64)
        squared = _on_cores(
            x_high, x_low, x_norms, x_halves, n, rows, z, z_halves, m, columns, d, WIDTH, WIDE
        )  # fmt: skip
        least = tl.minimum(least, squared)
        sums = _add(sums, _value(tl.maximum(squared, 0), KERNEL), v, columns, SIDES)
    # The Gaussian kernel feels the error in r² itself, at any distance.
    doubtful = (
        x_norms > _TRUST
        if KERNEL == "rbf"
        else _TRUST * tl.sqrt(tl.maximum(tl.min(least, 1), 0)) < x_norms
    )  # fmt: skip
    return _totals(sums, SIDES), tl.max(doubtful.to(tl.int32), 0) > 0


@triton.jit
def _row_sums(
    x, x_halves, n, rows, z, z_halves, m, first, last, v, d,
    KERNEL: tl.constexpr, COLUMNS: tl.constexpr, SIDES: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Σⱼ k(xᵢ, zⱼ) vⱼ over first ≤ j < last: (rows, SIDES) in float64.

    A WIDTH of 0 takes differences throughout.
    """
    total = tl.zeros((rows.shape[0], SIDES), tl.float64)
    for start in range(first, last, PANEL):
        stop = tl.minimum(start + PANEL, last)
        if WIDTH == 0:
            part = _panel_by_differences(
                x, n, rows, z, m, start, stop, v, d, KERNEL, COLUMNS, SIDES
            )  # fmt: skip
        else:
            part, doubtful = _panel_on_cores(
                x, x_halves, n, rows, z, z_halves, m, start, stop, v, d,
                KERNEL, COLUMNS, SIDES, WIDTH, WIDE,
            )  # fmt: skip
            if doubtful:
                part = _panel_by_differences(
                    x, n, rows, z, m, start, stop, v, d, KERNEL, COLUMNS, SIDES
                )  # fmt: skip
        total += part.to(tl.float64)
    return total


@triton.jit(do_not_specialize=_SIZES)
def matmul(
    x, x_halves, n, z, z_halves, m, v, out, d, span,
    KERNEL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SIDES: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """K v, with v of shape (strips, m, SIDES) and out of shape (spans, strips, n, SIDES).

    A program takes a tile of x, a strip of v and a span of z.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    strip = tl.program_id(1).to(tl.int64)
    first = tl.program_id(2) * span
    last = tl.minimum(first + span, m)
    v += strip * m * SIDES
    sums = _row_sums(
        x, x_halves, n, rows, z, z_halves, m, first, last, v, d, KERNEL, COLUMNS, SIDES, WIDTH, WIDE
    )  # fmt: skip
    out += (tl.program_id(2) * tl.num_programs(1) + strip) * n * SIDES
    tl.store(out + rows[:, None] * SIDES + tl.arange(0, SIDES)[None, :], sums)


@triton.jit(do_not_specialize=_SIZES)
def normal(
    x, x_halves, n, z, z_halves, m, v, y, weight, residual, out, d, span,
    KERNEL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """K' diag(weight) (K v - y), as one row of out (spans, m) from each span of x.

    A program's first sweep finds its span's residuals, and its second sums over them while they
    and x are still in cache.
    """
    first = tl.program_id(0) * span
    last = tl.minimum(first + span, n)
    for start in range(first, last, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        fitted = _row_sums(
            x, x_halves, n, rows, z, z_halves, m, 0, m, v, d, KERNEL, COLUMNS, 1, WIDTH, WIDE
        )  # fmt: skip
        weighted = tl.load(weight + rows[:, None]) * (fitted - tl.load(y + rows[:, None]))
        tl.store(residual + rows[:, None], weighted.to(residual.dtype.element_ty))
    tl.debug_barrier()  # each thread reads residuals that others wrote
    out += tl.program_id(0).to(tl.int64) * m
    for start in range(0, m, ROWS):
        centres = start + tl.arange(0, ROWS).to(tl.int64)
        sums = _row_sums(
            z, z_halves, m, centres, x, x_halves, n, first, last, residual, d,
            KERNEL, COLUMNS, 1, WIDTH, WIDE,
        )  # fmt: skip
        tl.store(out + centres[:, None], sums)


@triton.jit(do_not_specialize=["d"])
def gradient(
    x, n, z, m, v, out, d,
    KERNEL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add Σⱼ vⱼ ∇k(xᵢ, zⱼ) to out (d, n).

    This is by differences, since the Laplace kernel's slope divides by the distance. A row belongs
    to one program, so the atomic additions come in one order.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    for start in range(0, m, COLUMNS):
        columns = start + tl.arange(0, COLUMNS).to(tl.int64)
        squared = tl.minimum(_by_differences(x, n, rows, z, m, columns, d), _FAR)
        pull = _slope(squared, KERNEL) * tl.load(v + columns)[None, :]
        for c in range(d):
            gap = (
                tl.load(x + c * n.to(tl.int64) + rows)[:, None]
                - tl.load(z + c * m.to(tl.int64) + columns)[None, :]
            )  # fmt: skip
            tl.atomic_add(
                out + c * n.to(tl.int64) + rows,
                tl.sum(pull * gap, 1).to(tl.float64),
                sem="relaxed",
            )


@triton.jit(do_not_specialize=[*_SIZES, "n_rows"])
def minima(
    x, x_halves, n, outside, before, z, z_halves, m, group, time, n_rows, out, d, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr,
    BY_GROUP: tl.constexpr, BY_TIME: tl.constexpr,
):  # fmt: skip
    """For each query and each span of z, the least squared distance down each column of its tiles.

    That takes no exchange between threads, so it runs near the rate of the product itself. out is
    (n, spans, COLUMNS).
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lanes = tl.arange(0, COLUMNS).to(tl.int64)
    first = tl.program_id(1) * span
    if WIDTH > 0:
        x_high, x_low = _halves(x_halves, n, rows, 0, WIDTH)
        x_norms = _norms(x, n, rows, d)
    least = tl.full((ROWS, COLUMNS), float("inf"), tl.float32)
    for start in range(first, tl.minimum(first + span, m), COLUMNS):
        columns = start + lanes
        if WIDTH > 0:
            squared = _on_cores(
                x_high, x_low, x_norms, x_halves, n, rows, z, z_halves, m, columns, d, WIDTH, WIDE
            )  # fmt: skip
        else:
            squared = _by_differences(x, n, rows, z, m, columns, d)
        eligible = (columns < n_rows)[None, :]
        if BY_GROUP:
            eligible = eligible & (
                tl.load(group + columns)[None, :] != tl.load(outside + rows)[:, None]
            )  # fmt: skip
        if BY_TIME:
            eligible = eligible & (
                tl.load(time + columns)[None, :] < tl.load(before + rows)[:, None]
            )  # fmt: skip
        least = tl.where(eligible, tl.minimum(least, squared), least)
    tl.store(
        out + (rows[:, None] * tl.num_programs(1) + tl.program_id(1)) * COLUMNS + lanes[None, :],
        least,
    )
