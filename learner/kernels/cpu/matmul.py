"""Small matrix multiplications inside numba kernels, for operands that are already in the cache.

A BLAS call first copies its operands to an internal layout, which at these sizes takes as long as the
multiplication. Also, numba can call no BLAS routine that accepts bfloat16.

Operands are arrays of 32-bit words. A float32 word is one number. A bfloat16 word (uint32) is two adjacent
numbers along the reduction axis, and one instruction multiplies and accumulates both.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import overload

from qfleet.learner.kernels.cpu.simd import (
    FLOAT_VECTOR,
    HAS_NATIVE_BFLOAT16,
    LANES,
    WORD_VECTOR,
    call_llvm_intrinsic,
    emit_multiply_add,
    emit_splat,
    intrinsic,
    store_pairs,
)
from qfleet.system.jit import jit_compile

_TILE_ROWS = 6
_TILE_VECTORS = 4 if LANES == 16 else 2  # With 6 rows, the accumulators use 75% of the vector registers.


def _emit_word_multiply_add(builder: Any, a: Any, b: Any, accumulator: Any) -> Any:
    """Emit accumulator + a·b for two vectors of words. A bfloat16 word contributes two products."""
    if a.type == FLOAT_VECTOR:
        return emit_multiply_add(builder, a, b, accumulator)
    if HAS_NATIVE_BFLOAT16:
        return call_llvm_intrinsic(
            builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_VECTOR, accumulator, a, b
        )
    for extract_half, operand in (builder.shl, WORD_VECTOR(16)), (builder.and_, WORD_VECTOR(-(2**16))):
        left, right = (builder.bitcast(extract_half(word, operand), FLOAT_VECTOR) for word in (a, b))
        accumulator = emit_multiply_add(builder, left, right, accumulator)
    return accumulator


def _make_tile_kernel(row_count: int, vector_count: int) -> Any:
    """Return an intrinsic for a `row_count` × `vector_count` tile of `matmul_add`, summed in registers."""

    @intrinsic
    def compute_tile(
        typing_context: Any, out: Any, a: Any, b: Any, addend: Any, row: Any, column: Any
    ) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            out_array, a_array, b_array, addend_array = (
                context.make_array(array_type)(context, builder, value)
                for array_type, value in zip(signature.args[:4], args[:4], strict=True)
            )
            rows = [builder.add(args[4], args[4].type(i)) for i in range(row_count)]
            columns = [builder.add(args[5], args[5].type(j * LANES)) for j in range(vector_count)]

            def emit_pointer(array: Any, i: Any, j: Any, vector_type: Any = None) -> Any:
                """Emit a pointer to the element array[i, j], or to the `vector_type` that starts there."""
                shape, strides = (
                    cgutils.unpack_tuple(builder, sizes) for sizes in (array.shape, array.strides)
                )
                if vector_type is None:
                    return cgutils.get_item_pointer2(
                        context, builder, array.data, shape, strides, "A", [i, j]
                    )
                row_pointer = cgutils.get_item_pointer2(
                    context, builder, array.data, shape[:1], strides[:1], "A", [i]
                )
                return builder.bitcast(builder.gep(row_pointer, [j]), vector_type.as_pointer())

            accumulators = [
                [
                    cgutils.alloca_once_value(
                        builder, builder.load(emit_pointer(addend_array, i, j, FLOAT_VECTOR), align=4)
                    )
                    for j in columns
                ]
                for i in rows
            ]
            operand_type = FLOAT_VECTOR if b.dtype == types.float32 else WORD_VECTOR
            with cgutils.for_range(builder, builder.extract_value(b_array.shape, 0)) as loop:
                right_vectors = [
                    builder.load(emit_pointer(b_array, loop.index, j, operand_type), align=4) for j in columns
                ]
                for i, row_accumulators in zip(rows, accumulators, strict=True):
                    left = emit_splat(builder, builder.load(emit_pointer(a_array, i, loop.index)))
                    for right, accumulator in zip(right_vectors, row_accumulators, strict=True):
                        builder.store(
                            _emit_word_multiply_add(builder, left, right, builder.load(accumulator)),
                            accumulator,
                        )
            for i, row_accumulators in zip(rows, accumulators, strict=True):
                for j, accumulator in zip(columns, row_accumulators, strict=True):
                    builder.store(
                        builder.load(accumulator), emit_pointer(out_array, i, j, FLOAT_VECTOR), align=4
                    )

        return types.void(out, a, b, addend, types.intp, types.intp), codegen

    return compute_tile


_compute_full_tile = _make_tile_kernel(_TILE_ROWS, _TILE_VECTORS)
_compute_short_tile = _make_tile_kernel(2, _TILE_VECTORS)
_compute_narrow_tile = _make_tile_kernel(_TILE_ROWS, 1)
_compute_corner_tile = _make_tile_kernel(2, 1)


def _make_signature(word_type: Any) -> Any:
    """Return the numba signature of `matmul_add` for operands of `word_type`."""
    return types.void(
        types.float32[:, :],
        word_type[:, :],
        word_type[:, :],
        types.Array(types.float32, 2, "A", readonly=True),
    )


def _matmul_add(out: Any, a: Any, b: Any, addend: Any) -> None:
    """Compute out = addend + a·b, where `a` and `b` are arrays of words. `addend` may be `out`.

    `a` has an even number of rows and any strides. The other arrays have contiguous rows, and the column
    count of `b` is a multiple of LANES.
    """
    row_count, column_count = a.shape[0], b.shape[1]
    full_rows = row_count - row_count % _TILE_ROWS
    full_columns = column_count - column_count % (_TILE_VECTORS * LANES)
    for j in range(0, full_columns, _TILE_VECTORS * LANES):
        for i in range(0, full_rows, _TILE_ROWS):
            _compute_full_tile(out, a, b, addend, i, j)
        for i in range(full_rows, row_count, 2):
            _compute_short_tile(out, a, b, addend, i, j)
    for j in range(full_columns, column_count, LANES):
        for i in range(0, full_rows, _TILE_ROWS):
            _compute_narrow_tile(out, a, b, addend, i, j)
        for i in range(full_rows, row_count, 2):
            _compute_corner_tile(out, a, b, addend, i, j)


matmul_add = jit_compile(_matmul_add, [_make_signature(types.float32), _make_signature(types.uint32)])


def pack_columns(matrix: Any) -> Any:
    """Return a view of `matrix` as words, for a matmul that reduces over its columns."""
    raise NotImplementedError("pack_columns can be called only inside a numba kernel.")


@overload(pack_columns, strict=False)
def _overload_pack_columns(matrix: Any) -> Any:
    return (
        (lambda matrix: matrix) if matrix.dtype == types.float32 else (lambda matrix: matrix.view(np.uint32))
    )


def pack_rows(matrix: Any, scratch: Any) -> Any:
    """Return `matrix` as words, for a matmul that reduces over its rows. bfloat16 is packed in `scratch`."""
    raise NotImplementedError("pack_rows can be called only inside a numba kernel.")


@overload(pack_rows, strict=False)
def _overload_pack_rows(matrix: Any, scratch: Any) -> Any:
    def interleave_rows(matrix: Any, scratch: Any) -> Any:
        pair_count, column_count = matrix.shape[0] // 2, matrix.shape[1]
        for i in range(pair_count):
            for j in range(0, column_count, LANES):
                store_pairs(scratch, i, j, matrix)
        return scratch[:pair_count]

    return (lambda matrix, scratch: matrix) if matrix.dtype == types.float32 else interleave_rows
