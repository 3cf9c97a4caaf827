"""Large products of float32 matrices, for which cuBLAS plus a separate epilogue beats fusion.

The tensor cores read TF32 operands in one layout only, and Triton transposes the others slowly.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..types import GradientFactors

MIN_MULTIPLY_ADDS = 10**9
MIN_GRADIENT_MULTIPLY_ADDS = 3 * 10**8


def is_large_product(row_count: int, weight_count: int, precision: str) -> bool:
    """Return whether to multiply rows by weights in cuBLAS, which here always computes in TF32."""
    return precision != "float32" and row_count * weight_count >= MIN_MULTIPLY_ADDS


def is_large_gradient(row_count: int, weight_count: int, precision: str) -> bool:
    """Return whether to multiply the factors of a gradient in cuBLAS."""
    return precision != "float32" and row_count * weight_count >= MIN_GRADIENT_MULTIPLY_ADDS


def multiply_matrices(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    with _allow_tf32():
        return left.float() @ right


def multiply_factors(gradient: Sequence[GradientFactors], out: torch.Tensor) -> None:
    """Overwrite `out` with the sum of the products of `gradient`."""
    with _allow_tf32():
        for index, (inputs, deltas, scale) in enumerate(gradient):
            assert inputs is not None
            if isinstance(scale, torch.Tensor):
                deltas = deltas * scale[:, None]
                scale = 1
            out.addmm_(inputs.T, deltas, beta=min(index, 1), alpha=scale)


@contextmanager
def _allow_tf32() -> Iterator[None]:
    options = torch.backends.cuda.matmul
    previous_precision = options.fp32_precision
    options.fp32_precision = "tf32"
    try:
        yield
    finally:
        options.fp32_precision = previous_precision
