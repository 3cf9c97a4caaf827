"""Gibbs sampling in a binary RBM, with one chain per iteration of a parallel loop."""

from cython.parallel cimport prange
from libc.stdint cimport uint64_t

from dbnpipe.kernels.cython_api cimport (
    SIGMOID, derive_key, get_weights_handle, propagate_down, propagate_up,
)

import numpy as np


def advance_chains(
    float[:, ::1] v, weights, const float[::1] visible_bias, const float[::1] hidden_bias,
    Py_ssize_t sweep_count, uint64_t seed,
):
    """Advance the visible states `v` in place, under the PackedWeights `weights`."""
    cdef void* handle = get_weights_handle(weights)
    if weights.shape != (v.shape[1], len(hidden_bias)) or len(visible_bias) != v.shape[1]:
        raise ValueError(f"v and the biases do not match weights of shape {weights.shape}")
    cdef float[:, ::1] h = np.empty((len(v), len(hidden_bias)), np.float32)
    cdef Py_ssize_t chain, sweep
    cdef uint64_t chain_seed
    for chain in prange(v.shape[0], nogil=True):
        chain_seed = derive_key(seed, chain)
        for sweep in range(sweep_count):
            propagate_up(
                handle, &v[chain, 0], row_count=1, bias=&hidden_bias[0], betas=NULL,
                activation=SIGMOID, means=NULL, samples=&h[chain, 0],
                key=derive_key(chain_seed, 2 * sweep),
            )
            propagate_down(
                handle, &h[chain, 0], row_count=1, bias=&visible_bias[0], betas=NULL,
                activation=SIGMOID, means=NULL, samples=&v[chain, 0],
                key=derive_key(chain_seed, 2 * sweep + 1),
            )
