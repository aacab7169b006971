"""A 64-byte vector type for Numba: 8 float64, 16 float32 or 64 int8 lanes that live in registers.

LLVM lowers it to whatever the processor has (one AVX-512 register, two AVX2, four NEON), so a loop
written with it is vectorised by construction and not at the optimiser's discretion. Vectors of
floats take ``+ - * /`` with each other and with scalars. Indices are never checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

BYTES = 64  # one AVX-512 register, and one cache line

Vector: TypeAlias = Any


class _Exponential(NamedTuple):
    """What `decay` needs to know of a floating-point format."""

    mantissa_bits: int
    exponent_bias: int
    degree: int  # even, and such that the first term left out of the series is about ε
    cutoff: float  # arbitrary, but exp(-cutoff) is far above the least normal number


# For IEEE 754's two widths.
_EXPONENTIALS = {32: _Exponential(23, 127, 6, 60.0), 64: _Exponential(52, 1023, 12, 300.0)}


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], extending.intrinsic(definition))


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = 8 * BYTES // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


@extending.register_model(_Lanes)
class _LanesModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
    ]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    vector_type = context.get_value_type(_Lanes(array_type.dtype))
    return builder.bitcast(pointer, vector_type.as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, lanes: _Lanes) -> Any:
    if isinstance(kind, _Lanes):
        return value
    empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    scalar = context.cast(builder, value, kind, lanes.dtype)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), lanes.count)(None))


def _call(
    builder: Any, name: str, lanes: _Lanes, result: Any, *args: Any, flags: tuple[str, ...] = ()
) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    full_name = f"llvm.{name}.v{lanes.count}f{lanes.dtype.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, kind, full_name)
    return builder.call(function, args, fastmath=flags)


@_intrinsic
def load(typer: Any, array: Any, index: Any) -> Any:
    """``load(array, (i, j))``: the vector that starts at ``array[i, j]``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return _Lanes(array.dtype)(array, index), emit


@_intrinsic
def store(typer: Any, array: Any, index: Any, vector: Any) -> Any:
    """``store(array, (i, j), vector)``: write a vector from ``array[i, j]`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return (types.void(array, index, vector), emit) if vector == _Lanes(array.dtype) else None


@_intrinsic
def zeros(typer: Any, like: Any) -> Any:
    """A vector of zeros with the dtype of an array or of another vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _Lanes(like.dtype)(like), emit


@_intrinsic
def total(typer: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = args[0].type.element
        operands = element(0.0), args[0]
        return _call(builder, "vector.reduce.fadd", vector, element, *operands, flags=("reassoc",))

    return vector.dtype(vector), emit


@_intrinsic
def any_at_most(typer: Any, vector: Any, bound: Any) -> Any:
    """Whether any lane is at most a scalar, or is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bounds = _broadcast(context, builder, args[1], bound, vector)
        mask = builder.fcmp_unordered("<=", args[0], bounds)
        bits = builder.bitcast(mask, ir.IntType(vector.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector, bound), emit


@_intrinsic
def where_positive(typer: Any, test: Any, then: Any, otherwise: Any) -> Any:
    """``then`` in the lanes where ``test > 0``, else ``otherwise``. Either may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choices = (
            _broadcast(context, builder, args[1], then, test),
            _broadcast(context, builder, args[2], otherwise, test),
        )
        return builder.select(builder.fcmp_ordered(">", args[0], args[0].type(None)), *choices)

    return test(test, then, otherwise), emit


def _where_integers(comparison: str) -> Callable[..., Any]:
    def where(typer: Any, vector: Any, other: Any, then: Any, otherwise: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            left, right, *choices = (_broadcast(context, builder, *pair, vector) for pair in pairs)
            return builder.select(builder.icmp_signed(comparison, left, right), *choices)

        return vector(vector, other, then, otherwise), emit

    return _intrinsic(where)


# As `where_positive`, for lanes of signed integers: ``where_equal(vector, other, then, otherwise)``.
where_equal = _where_integers("==")
where_greater = _where_integers(">")


@_intrinsic
def sqrt(typer: Any, vector: Any) -> Any:
    """The square root of each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", vector, args[0].type, args[0])

    return vector(vector), emit


@_intrinsic
def decay(typer: Any, vector: Any) -> Any:
    """exp(-r) in each lane, for r ≥ 0.

    exp(-r) = 2ⁿ exp(f), with n = round(-r / ln 2), and a Taylor polynomial in |f| ≤ ln 2 / 2.
    Beyond a cut-off it is exactly zero, since subnormal numbers would slow every later product.
    """
    bits = vector.dtype.bitwidth
    mantissa, bias, degree, cutoff = _EXPONENTIALS[bits]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        r = args[0]
        integers = ir.VectorType(ir.IntType(bits), vector.count)

        def full(value: float) -> Any:
            return r.type([value] * vector.count)

        def fma(a: Any, b: Any, c: Any) -> Any:
            return _call(builder, "fmuladd", vector, r.type, a, b, c)

        # Adding 1.5 × 2^mantissa rounds to an integer, and leaves n + bias in the low bits.
        magic = full(1.5 * 2.0**mantissa + bias)
        shifted = fma(r, full(-1 / math.log(2)), magic)
        f = fma(builder.fsub(shifted, magic), full(-math.log(2)), builder.fneg(r))
        # Horner's rule in f², since one chain through every power would stall the processor.
        squared = builder.fmul(f, f)
        terms = [full(1 / math.factorial(power)) for power in range(degree + 1)]
        polynomial = terms[degree]
        for power in reversed(range(0, degree, 2)):
            polynomial = fma(polynomial, squared, fma(terms[power + 1], f, terms[power]))
        # Moving n + bias into the exponent's bits gives 2ⁿ.
        exponent = builder.bitcast(shifted, integers)
        scale = builder.shl(exponent, integers([mantissa] * vector.count))
        value = builder.fmul(polynomial, builder.bitcast(scale, r.type))
        return builder.select(builder.fcmp_ordered(">", r, full(cutoff)), full(0.0), value)

    return vector(vector), emit


def _define_operator(instruction: str, *operators: Any) -> None:
    """By Numba's low-level interface, since an overload is compiled afresh for each pair of types."""

    def typer(left: Any, right: Any) -> Any:
        return next((each for each in (left, right) if isinstance(each, _Lanes)), None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = signature.return_type
        a = _broadcast(context, builder, args[0], signature.args[0], lanes)
        b = _broadcast(context, builder, args[1], signature.args[1], lanes)
        return getattr(builder, instruction)(a, b, flags=("contract",))

    for each in operators:
        extending.type_callable(each)(lambda context: typer)
        for operands in (_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes):
            extending.lower_builtin(each, *operands)(emit)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
