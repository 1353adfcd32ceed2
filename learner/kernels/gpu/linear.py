"""M linear layers and their gradients in Triton, for matrices with very many rows and few columns.

cuBLAS multiplies float32 without the tensor cores, and needs separate passes for the bias and the ReLU.
K is a layer's input size and N its output size. `d_NAME` is the gradient of `NAME`.
"""

# Triton interprets a kernel's annotations as device types, so the kernels have no annotations for mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK_ROWS = 1024
"""Rows in one partial sum of a weight's gradient. Unsplit, that reduction has too few programs for a GPU."""


@triton.jit
def matmul_add(x, weight, addend):
    """Return addend + x·weight, multiplied in the data type of `weight`.

    float32 uses three TF32 matmuls, which together are about as accurate as one in float32.
    """
    return tl.dot(x.to(weight.dtype), weight, addend, input_precision="tf32x3")


@triton.jit(do_not_specialize=["row_count"])
def _linear_kernel(
    x, weight, bias, relu_mask, y, row_count, x_member_stride, x_row_stride,
    K: tl.constexpr, N: tl.constexpr, RELU: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """Write one tile of `y`. `weight` is transposed, [M, N, K]. `bias` and `relu_mask` may be None."""
    column_tiles = tl.cdiv(N, TILE_N)
    member = (tl.program_id(0) // column_tiles).to(tl.int64)
    row = (tl.program_id(1).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(0) % column_tiles * TILE_N + tl.arange(0, TILE_N))[None, :]

    result = tl.zeros((TILE_ROWS, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        left = tl.load(
            x + member * x_member_stride + row * x_row_stride + k[None, :],
            (row < row_count) & (k[None, :] < K),
            0.0,
        )
        right = tl.load(weight + (member * N + column) * K + k[:, None], (column < N) & (k[:, None] < K), 0.0)
        result = matmul_add(left, right, result)

    offsets, is_in_bounds = (member * row_count + row) * N + column, (row < row_count) & (column < N)
    if bias is not None:
        result += tl.load(bias + member * N + column, column < N)
    if RELU:
        result = tl.maximum(result, 0.0, tl.PropagateNan.ALL)
    if relu_mask is not None:
        result = tl.where(tl.load(relu_mask + offsets, is_in_bounds) > 0, result, 0.0)
    tl.store(y + offsets, result, is_in_bounds)


@triton.jit(do_not_specialize=["row_count"])
def _gradient_kernel(
    x, d_y, partial_sums, row_count, x_member_stride, x_row_stride, d_member_stride, d_row_stride,
    K: tl.constexpr, N: tl.constexpr, CHUNK_ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """Write one tile of `partial_sums` [chunks, M, K + 1, N], whose row K is the gradient of the bias."""
    column_tiles = tl.cdiv(N, TILE_N)
    member, chunk = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    k = tl.program_id(0) // column_tiles * TILE_K + tl.arange(0, TILE_K)
    column = (tl.program_id(0) % column_tiles * TILE_N + tl.arange(0, TILE_N))[None, :]

    d_weight, d_bias = tl.zeros((TILE_K, TILE_N), tl.float32), tl.zeros((TILE_ROWS, TILE_N), tl.float32)
    for start in range(0, CHUNK_ROWS, TILE_ROWS):
        row = (chunk * CHUNK_ROWS + start + tl.arange(0, TILE_ROWS))[:, None]
        left = tl.load(
            x + member * x_member_stride + row * x_row_stride + k[None, :],
            (row < row_count) & (k[None, :] < K),
            0.0,
        )
        right = tl.load(
            d_y + member * d_member_stride + row * d_row_stride + column,
            (row < row_count) & (column < N),
            0.0,
        )
        d_weight = matmul_add(left.T, right, d_weight)
        d_bias += right

    out = partial_sums + (chunk * tl.num_programs(1) + member) * (K + 1) * N + column
    tl.store(out + k[:, None] * N, d_weight, (k[:, None] < K) & (column < N))
    if tl.program_id(0) < column_tiles:
        tl.store(out + K * N, tl.sum(d_bias, axis=0, keep_dims=True), column < N)


def _get_tile_size(size: int, max_size: int) -> int:
    """Return the smallest power of two that covers `size`, clamped to 16..`max_size`."""
    return min(max_size, max(16, triton.next_power_of_2(size)))


def apply_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    relu_mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return x·weight + bias: [M, rows, K], [M, K, N], [M, 1, N] → [M, rows, N], with a ReLU if `relu`.

    The result is zero wherever `relu_mask` is not positive, which backpropagates through a ReLU. `dtype`
    defaults to that of `weight`.
    """
    (ensemble_size, row_count, input_size), output_size = x.shape, weight.shape[2]
    y = x.new_empty(ensemble_size, row_count, output_size, dtype=dtype or weight.dtype)
    tile_rows, tile_k, tile_n = (
        128,
        _get_tile_size(input_size, 128 // weight.element_size()),
        _get_tile_size(output_size, 64),
    )
    with torch.cuda.device_of(x):
        _linear_kernel[ensemble_size * triton.cdiv(output_size, tile_n), triton.cdiv(row_count, tile_rows)](
            x, weight.mT.contiguous(), bias, relu_mask, y, row_count, *x.stride()[:2],
            input_size, output_size, relu, tile_rows, tile_k, tile_n, enable_fp_fusion=True,
        )  # fmt: skip
    return y


def compute_gradients(x: Tensor, d_y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 gradients of the weight and the bias of y = x·weight + bias.

    The matmul operands have the data type of `d_y`.
    """
    (ensemble_size, row_count, input_size), output_size = x.shape, d_y.shape[2]
    partial_sums = x.new_empty(
        triton.cdiv(row_count, _CHUNK_ROWS), ensemble_size, input_size + 1, output_size, dtype=torch.float32
    )
    tile_rows, tile_k, tile_n = 32, 64, _get_tile_size(output_size, 64)
    tile_count = triton.cdiv(input_size, tile_k) * triton.cdiv(output_size, tile_n)
    with torch.cuda.device_of(x):
        _gradient_kernel[tile_count, ensemble_size, len(partial_sums)](
            x, d_y, partial_sums, row_count, *x.stride()[:2], *d_y.stride()[:2],
            input_size, output_size, _CHUNK_ROWS, tile_rows, tile_k, tile_n, enable_fp_fusion=True,
        )  # fmt: skip
    gradients = partial_sums.sum(dim=0)
    return gradients[:, :input_size], gradients[:, input_size:]
