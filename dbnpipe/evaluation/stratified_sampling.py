"""Subsampling that keeps the rows of rare classes."""

import numpy as np

from dbnpipe.backend import Float64Array, IndexArray


def sample_strata(strata: IndexArray, max_row_count: int) -> tuple[IndexArray, Float64Array]:
    """Select at most `max_row_count` random rows, as equally from all strata as their sizes allow.

    Parameters
    ----------
    strata : ndarray of shape (row_count,)
        Each row's class index, or zeros for a uniform sample.
    max_row_count : int
        It is exceeded only if there are more strata, because each keeps at least one row.

    Returns
    -------
    indices : ndarray of shape (sample_size,)
        In increasing order.
    weights : ndarray of shape (sample_size,)
        The inverse of each row's probability of selection, which keeps weighted means unbiased.
    """
    sizes = np.bincount(strata)
    sorted_sizes = np.sort(sizes)
    remaining_counts = max_row_count - (sorted_sizes.cumsum() - sorted_sizes)
    max_stratum_size = (remaining_counts // np.arange(len(sizes), 0, -1)).max(initial=1)

    shuffled = np.random.default_rng(0).permutation(len(strata))
    grouped = shuffled[np.argsort(strata[shuffled], kind="stable")]
    ranks = np.arange(len(strata)) - np.repeat(sizes.cumsum() - sizes, sizes)
    indices = np.sort(grouped[ranks < max_stratum_size])
    return indices, (sizes / max_stratum_size).clip(min=1)[strata[indices]]
