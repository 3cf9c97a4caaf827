"""Principal component analysis, computed block by block.

The scatter matrix is ``centered.T @ centered``: the covariance matrix times ``row_count - 1``.
"""

from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import scipy.linalg
from sklearn.utils.extmath import svd_flip

from dbnpipe.backend import CPU, Float32Array, Float64Array, GradientFactors
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.errors import InputError
from dbnpipe.layers.network import Layer, Network
from dbnpipe.preprocessing.conversion import to_finite_float32
from dbnpipe.utils.blockwise import Rows, iterate_blocks, to_dense

BAND_WIDTH = 256  # columns of the Gram matrix that are computed together, down to its diagonal
BLOCKS_PER_FLOAT32_SUM = 8  # then added to a float64 sum, which limits the rounding error

# Above both limits, a full decomposition takes far more time and memory than subspace iteration.
MAX_COVARIANCE_WIDTH = 2500
MAX_SVD_SIZE = 2**23
OVERSAMPLING_COUNT = 10
SUBSPACE_ITERATION_COUNT = 7
MAX_SUBSPACE_SQUARED_SUM = 1e38  # it bounds the float32 products


class PrincipalAxes(NamedTuple):
    """The result of PCA, in order of decreasing variance."""

    mean: Float64Array  # (column_count,)
    variances: Float64Array  # (axis_count,)
    axes: Float64Array  # (axis_count, column_count)
    total_variance: float  # of the data, including the axes that were not computed


class _Decomposition(NamedTuple):
    """Eigenpairs of the scatter matrix, in any order, and statistics of the shifted columns."""

    eigenvalues: Float64Array
    axes: Float64Array
    mean: Float64Array
    squared_sums: Float64Array


def choose_shift(X: Rows) -> Float64Array:
    """Choose a vector to subtract from `X` before it is rounded to float32.

    It is the approximate mean in the columns whose mean is large enough to cause catastrophic
    cancellation. Elsewhere it is zero, which preserves sparsity.
    """
    first_block = to_dense(X[next(iterate_blocks(*X.shape))])
    to_finite_float32(first_block)  # raises for NaN or infinity
    first_block = np.array(first_block, float, order="C")
    mean = first_block.mean(axis=0)
    return np.where(np.abs(mean) > 2 * first_block.std(axis=0), mean, 0)


def subtract_shift(block: Rows, shift: Float64Array) -> Float32Array:
    """Return ``block - shift`` as a dense, finite float32 array."""
    values = to_dense(block)
    return to_finite_float32(values - shift if shift.any() else values)


def compute_principal_axes(X: Rows, shift: Float64Array, min_axis_count: int) -> PrincipalAxes:
    """Compute at least the `min_axis_count` leading axes of `X`, for a `choose_shift` result."""
    row_count, column_count = X.shape
    subspace_size = min_axis_count + OVERSAMPLING_COUNT
    is_large = column_count > MAX_COVARIANCE_WIDTH and row_count * column_count > MAX_SVD_SIZE
    is_truncated = is_large and 2 * subspace_size < min(row_count, column_count)
    if is_truncated:
        decomposition = _decompose_by_subspace_iteration(X, shift, subspace_size)
    elif row_count < column_count:
        decomposition = _decompose_by_svd(X, shift)
    else:
        decomposition = _decompose_scatter_matrix(X, shift)
    eigenvalues, axes, mean, squared_sums = decomposition

    # A smaller eigenvalue is only the rounding error of the columns that its axis combines.
    noise_floors = 2e-6 * (np.square(axes) @ squared_sums) + 1e-14 * eigenvalues.max()
    variances = np.where(eigenvalues > noise_floors, eigenvalues, 0) / (row_count - 1)
    order = np.argsort(-variances, kind="stable")
    variances = variances[order]
    _, axes = svd_flip(None, axes[order], u_based_decision=False)
    if is_truncated:
        total_variance = (squared_sums - row_count * mean**2).sum() / (row_count - 1)
    else:
        total_variance = variances.sum()
    return PrincipalAxes(mean + shift, variances, axes, total_variance)


def _decompose_by_svd(X: Rows, shift: Float64Array) -> _Decomposition:
    rows = subtract_shift(X[:], shift).astype(float)
    mean = rows.mean(axis=0)
    _, singular_values, axes = np.linalg.svd(rows - mean, full_matrices=False)
    return _Decomposition(singular_values**2, axes, mean, np.square(rows).sum(axis=0))


def _decompose_scatter_matrix(X: Rows, shift: Float64Array) -> _Decomposition:
    sums, gram_matrix = _compute_sums_and_gram_matrix(X, shift)
    if not np.isfinite(gram_matrix).all():
        raise _make_overflow_error(gram_matrix.diagonal())
    mean = sums / X.shape[0]
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix - np.outer(mean, sums), UPLO="U")
    return _Decomposition(eigenvalues, eigenvectors.T, mean, gram_matrix.diagonal())


def _compute_sums_and_gram_matrix(
    X: Rows, shift: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the column sums of the shifted rows, and the upper triangle of ``rows.T @ rows``."""
    column_count = X.shape[1]
    sums = np.zeros(column_count)
    gram_matrix = np.zeros((column_count, column_count))
    band_count = max(1, column_count // BAND_WIDTH)
    band_edges = np.linspace(0, column_count, band_count + 1).astype(int)
    bands = [slice(start, stop) for start, stop in pairwise(band_edges)]
    for blocks in batched(iterate_blocks(*X.shape), BLOCKS_PER_FLOAT32_SUM, strict=False):
        products = [CPU.create_matrix(band.stop, band.stop - band.start) for band in bands]
        for block in blocks:
            rows = subtract_shift(X[block], shift)
            sums += rows.sum(axis=0, dtype=float)
            for band, product in zip(bands, products, strict=True):
                factors = GradientFactors(rows[:, : band.stop], rows[:, band], 1)
                CPU.accumulate_gradient(product, [factors])
        for band, product in zip(bands, products, strict=True):
            with np.errstate(invalid="ignore"):  # the caller checks the result
                gram_matrix[: band.stop, band] += product.to_numpy()
    return sums, gram_matrix


def _decompose_by_subspace_iteration(
    X: Rows, shift: Float64Array, subspace_size: int
) -> _Decomposition:
    """Find the leading axes by repeatedly multiplying a basis by the implicit scatter matrix."""
    mean, squared_sums = _compute_mean_and_squared_sums(X, shift)
    if squared_sums.sum() > MAX_SUBSPACE_SQUARED_SUM:
        raise _make_overflow_error(squared_sums)
    product = CounterRNG(0).sample_normal((len(mean), subspace_size), std=1)
    for _ in range(SUBSPACE_ITERATION_COUNT):
        basis, _ = scipy.linalg.qr(product, mode="economic")  # in float32, unlike NumPy's
        projection = Network([Layer.from_arrays(basis, -mean @ basis, "identity")])
        packed_product = CPU.create_matrix(len(mean), subspace_size)
        for block in iterate_blocks(*X.shape):
            rows = subtract_shift(X[block], shift)
            factors = GradientFactors(rows, projection.forward(rows), 1)
            CPU.accumulate_gradient(packed_product, [factors])
        product = packed_product.to_numpy()
    eigenvalues, rotation = np.linalg.eigh(basis.T.astype(float) @ product)
    return _Decomposition(eigenvalues, (basis @ rotation).T, mean, squared_sums)


def _compute_mean_and_squared_sums(
    X: Rows, shift: Float64Array
) -> tuple[Float64Array, Float64Array]:
    sums = np.zeros(X.shape[1])
    squared_sums = np.zeros(X.shape[1])
    for block in iterate_blocks(*X.shape):
        rows = subtract_shift(X[block], shift)
        sums += rows.sum(axis=0, dtype=float)
        with np.errstate(over="ignore"):  # the caller checks the result
            squared_sums += np.square(rows).sum(axis=0, dtype=float)
    return sums / X.shape[0], squared_sums


def _make_overflow_error(squared_sums: Float64Array) -> InputError:
    return InputError(
        f"column {np.argmax(squared_sums)} of the input is too large for PCA: the sum of squares "
        "overflows float32; scale the input first"
    )
