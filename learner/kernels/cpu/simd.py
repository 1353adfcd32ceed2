"""A SIMD vector of LANES float32 values as a numba type, so that kernels vectorize explicitly.

Arrays are float32, or bfloat16 stored as uint16. `load` and `store` convert to and from float32. A function
named `emit_*` generates LLVM IR with an llvmlite `builder`. The intrinsics can be called only in a kernel.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
HAS_NATIVE_BFLOAT16 = LANES == 16 and "+avx512bf16" in _CPU_FEATURES

FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
WORD_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_BFLOAT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)

intrinsic: Callable[[Callable[..., Any]], Any] = numba.extending.intrinsic
"""numba's decorator, retyped: its annotations miss that callers omit the `typing_context` argument."""


class _VectorType(types.Type):
    """The numba type of a SIMD vector."""

    def __init__(self) -> None:
        super().__init__(name="SimdVector")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents `_VectorType` as an LLVM vector of floats."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)  # type: ignore[no-untyped-call]


def call_llvm_intrinsic(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name` with `args`."""
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, undefined, WORD_VECTOR(None))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit a·b + c, fused if the processor supports it."""
    return call_llvm_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, a, b, c)


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any, vector_type: Any) -> Any:
    """Emit a pointer to the `vector_type` at array[row, column]. `args` starts with array, row, column."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, signature.args[0], array, index), vector_type.as_pointer()
    )


def _emit_widening_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a load of LANES bfloat16 values into the low halves of 32-bit words."""
    return builder.zext(
        builder.load(_emit_pointer(context, builder, signature, args, _BFLOAT16_VECTOR), align=2), WORD_VECTOR
    )


@intrinsic
def load(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Return array[row, column : column + LANES] as a vector."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return builder.load(_emit_pointer(context, builder, signature, args, FLOAT_VECTOR), align=4)
        return builder.bitcast(
            builder.shl(_emit_widening_load(context, builder, signature, args), WORD_VECTOR(16)), FLOAT_VECTOR
        )

    return _VECTOR(array, row, column), codegen


def _emit_to_bfloat16(builder: Any, value: Any) -> Any:
    """Emit the conversion of a vector to bfloat16, rounding to nearest with ties to even."""
    if HAS_NATIVE_BFLOAT16:
        return call_llvm_intrinsic(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _BFLOAT16_VECTOR, value)
    bits = builder.bitcast(value, WORD_VECTOR)
    rounding_bias = builder.add(
        builder.and_(builder.lshr(bits, WORD_VECTOR(16)), WORD_VECTOR(1)), WORD_VECTOR(0x7FFF)
    )
    return builder.trunc(builder.lshr(builder.add(bits, rounding_bias), WORD_VECTOR(16)), _BFLOAT16_VECTOR)


@intrinsic
def store(typing_context: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Write the vector `value` to array[row, column : column + LANES]."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        converted = args[3] if array.dtype == types.float32 else _emit_to_bfloat16(builder, args[3])
        builder.store(converted, _emit_pointer(context, builder, signature, args, converted.type), align=2)

    return types.void(array, row, column, _VECTOR), codegen


@intrinsic
def store_pairs(typing_context: Any, words: Any, row: Any, column: Any, source: Any) -> Any:
    """Interleave rows 2·row and 2·row + 1 of the bfloat16 `source` in words[row, column : column + LANES]."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        load_signature = types.void(source, types.intp, column)
        even_row = builder.shl(args[1], args[1].type(1))
        odd_row = builder.add(even_row, even_row.type(1))
        low, high = (
            _emit_widening_load(context, builder, load_signature, [args[3], source_row, args[2]])
            for source_row in (even_row, odd_row)
        )
        pairs = builder.or_(low, builder.shl(high, WORD_VECTOR(16)))
        builder.store(pairs, _emit_pointer(context, builder, signature, args, WORD_VECTOR), align=4)

    return types.void(words, types.intp, column, source), codegen


def _make_binary_intrinsic(emit_operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic for `emit_operation(builder, a, b)`. It broadcasts a scalar operand."""

    @intrinsic
    def apply_operation(typing_context: Any, left: Any, right: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (
                value
                if value_type == _VECTOR
                else emit_splat(builder, context.cast(builder, value, value_type, types.float32))
                for value, value_type in zip(args, signature.args, strict=True)
            )
            return emit_operation(builder, a, b)

        return _VECTOR(left, right), codegen

    return apply_operation


def _overload_operator(python_operator: Any, instruction: str) -> None:
    """Implement `python_operator` for vectors by the LLVM `instruction`, allowing fused multiply-adds."""
    apply_operation = _make_binary_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )

    @overload(python_operator, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: apply_operation(left, right)) if _VECTOR in (left, right) else None


for _operator, _instruction in [(operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")]:
    _overload_operator(_operator, _instruction)

where_positive = _make_binary_intrinsic(
    lambda builder, condition, value: builder.select(
        builder.fcmp_unordered(">", condition, FLOAT_VECTOR(0.0)), value, FLOAT_VECTOR(0.0)
    )
)
"""where_positive(condition, value) is `value` in the lanes where `condition` is positive or NaN, else 0."""

multiply_by_sign = _make_binary_intrinsic(
    lambda builder, value, x: builder.select(
        builder.fcmp_ordered("==", x, FLOAT_VECTOR(0.0)),
        FLOAT_VECTOR(0.0),
        builder.fmul(
            value,
            call_llvm_intrinsic(builder, f"llvm.copysign.v{LANES}f32", FLOAT_VECTOR, FLOAT_VECTOR(1.0), x),
        ),
    )
)
"""multiply_by_sign(value, x) is value·sign(x), with sign(0) = 0."""


def _emit_exp(builder: Any, x: Any, rate: float) -> Any:
    """Emit exp(rate·x) as 2^k · 2^f, with an integer k in −60..60 and |f| ≤ ½.

    2^f is a Taylor polynomial of degree 6, whose error is below 2e-7.
    """
    power = builder.fmul(x, FLOAT_VECTOR(rate / math.log(2)))
    for comparison, bound in (("<", FLOAT_VECTOR(-60.0)), (">", FLOAT_VECTOR(60.0))):
        power = builder.select(builder.fcmp_ordered(comparison, power, bound), bound, power)
    # Adding 1.5·2²³ rounds to an integer and leaves it in the low bits. 127 is float32's exponent bias.
    shift = FLOAT_VECTOR(1.5 * 2**23 + 127)
    shifted = builder.fadd(power, shift)
    fraction = builder.fsub(power, builder.fsub(shifted, shift))
    polynomial = FLOAT_VECTOR(math.log(2) ** 6 / math.factorial(6))
    for degree in reversed(range(6)):
        polynomial = emit_multiply_add(
            builder, polynomial, fraction, FLOAT_VECTOR(math.log(2) ** degree / math.factorial(degree))
        )
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, WORD_VECTOR), WORD_VECTOR(23)), FLOAT_VECTOR)
    return builder.fmul(polynomial, scale, flags=["contract"])


def _emit_logistic(builder: Any, x: Any, scale: float) -> Any:
    """Emit scale / (1 + exp(−scale·x))."""
    return builder.fdiv(
        FLOAT_VECTOR(scale),
        builder.fadd(_emit_exp(builder, x, -scale), FLOAT_VECTOR(1.0), flags=["contract"]),
    )


def _make_unary_intrinsic(emit_operation: Callable[[Any, Any], Any]) -> Any:
    """Return an intrinsic for `emit_operation(builder, x)` on a vector."""

    @intrinsic
    def apply_operation(typing_context: Any, x: Any) -> Any:
        return _VECTOR(_VECTOR), lambda context, builder, signature, args: emit_operation(builder, args[0])

    return apply_operation


absolute = _make_unary_intrinsic(
    lambda builder, x: call_llvm_intrinsic(builder, f"llvm.fabs.v{LANES}f32", FLOAT_VECTOR, x)
)
exp = _make_unary_intrinsic(lambda builder, x: _emit_exp(builder, x, 1.0))
sigmoid = _make_unary_intrinsic(lambda builder, x: _emit_logistic(builder, x, 1.0))
tanh = _make_unary_intrinsic(
    lambda builder, x: builder.fsub(_emit_logistic(builder, x, 2.0), FLOAT_VECTOR(1.0))
)


@intrinsic
def reduce_sum(typing_context: Any, x: Any) -> Any:
    """Return the sum of the lanes of `x`, by a butterfly reduction."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for level in range(1, LANES.bit_length()):
            permutation = WORD_VECTOR([lane ^ (LANES >> level) for lane in range(LANES)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, permutation))
        return builder.extract_element(value, ir.IntType(32)(0))

    return types.float32(_VECTOR), codegen
