"""Sums over selected rows: CSR products, and pooling over the steps of sequences.

Index arrays are on the host. PyTorch sorts them before it accumulates, so the sums repeat bitwise.
"""

from typing import Any

import numpy as np
import torch

from ..types import CsrBatch, IndexArray
from .views import upload_array


def sum_rows_by_index(rows: torch.Tensor, indices: IndexArray, sums: torch.Tensor) -> None:
    """See `SequenceKernels.sum_rows_by_index`."""
    sums.zero_().index_put_((upload_array(indices, rows.device),), rows, accumulate=True)


def multiply_csr(x: CsrBatch, weights: torch.Tensor) -> torch.Tensor:
    """Return ``x @ weights``."""
    products = weights.new_empty(len(x), weights.shape[1])
    sum_rows_by_index(_scale_entries(x, weights, x.indices), _list_entry_rows(x), products)
    return products


def multiply_transposed_csr(x: CsrBatch, deltas: torch.Tensor, out: torch.Tensor) -> None:
    """Compute ``out[:] = x.T @ deltas``."""
    sum_rows_by_index(_scale_entries(x, deltas, _list_entry_rows(x)), x.indices, out)


def normalize_rows(weights: Any, indices: IndexArray) -> None:
    """See `SequenceKernels.normalize_rows`."""
    distinct_indices = upload_array(np.unique(indices), weights.values.device)
    rows = weights.values[distinct_indices]
    weights.values[distinct_indices] = rows * (rows.square().sum(1, keepdim=True) + 1e-30).rsqrt()


def pool_sequences(
    steps: torch.Tensor,
    starts: IndexArray,
    lengths: IndexArray,
    *,
    pooled: torch.Tensor,
    argmax_times: torch.Tensor | None = None,
) -> None:
    """See `SequenceKernels.pool_sequences`."""
    sequences, times, rows = _locate_steps(starts, lengths, steps.device)
    values = steps[rows]
    pooled.zero_()
    if argmax_times is None:
        pooled.index_put_((sequences,), values, accumulate=True)
        pooled /= upload_array(np.maximum(lengths, 1), steps.device)[:, None]
        return
    targets = sequences[:, None].expand_as(values)
    pooled.scatter_reduce_(0, targets, values, "amax", include_self=False)
    candidates = torch.where(values == pooled[sequences], times[:, None].float(), torch.inf)
    argmax_times.zero_().scatter_reduce_(0, targets, candidates, "amin", include_self=False)


def unpool_sequences(
    pooled: torch.Tensor,
    starts: IndexArray,
    lengths: IndexArray,
    *,
    steps: torch.Tensor,
    argmax_times: torch.Tensor | None = None,
) -> None:
    """See `SequenceKernels.unpool_sequences`."""
    sequences, times, rows = _locate_steps(starts, lengths, steps.device)
    if argmax_times is None:
        steps[rows] = (pooled / upload_array(lengths, steps.device)[:, None])[sequences]
    else:
        steps[rows] = pooled[sequences] * (argmax_times[sequences] == times[:, None])


def _list_entry_rows(x: CsrBatch) -> IndexArray:
    return np.arange(len(x)).repeat(np.diff(x.indptr))


def _scale_entries(x: CsrBatch, rows: torch.Tensor, indices: IndexArray) -> torch.Tensor:
    """Return ``x.data[i] * rows[indices[i]]`` for each nonzero entry ``i``."""
    return rows[upload_array(indices, rows.device)] * upload_array(x.data, rows.device)[:, None]


def _locate_steps(starts: IndexArray, lengths: IndexArray, device: torch.device) -> torch.Tensor:
    """Return each step's sequence, time and row, as three rows."""
    sequences = np.arange(len(lengths)).repeat(lengths)
    times = np.arange(len(sequences)) - (lengths.cumsum() - lengths)[sequences]
    return upload_array(np.stack([sequences, times, starts[sequences] + times]), device)
