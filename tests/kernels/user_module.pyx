"""A user's module that exposes each cimported function. Arrays are passed as addresses.

Memoryviews would make it take several times as long to compile.
"""

from cython.parallel cimport prange
from libc.stdint cimport uint64_t

from dbnpipe.kernels cimport cython_api as kernels

ACTIVATIONS = {
    "identity": kernels.IDENTITY,
    "sigmoid": kernels.SIGMOID,
    "tanh": kernels.TANH,
    "relu": kernels.RELU,
    "softplus": kernels.SOFTPLUS,
}


cdef float* get_data(array) except? NULL:
    return NULL if array is None else <float*><size_t>array.ctypes.data


def apply_activation(x, int activation, means, samples, uint64_t seed):
    kernels.apply_activation(
        get_data(x), x.size, activation, get_data(means), get_data(samples),
        kernels.derive_key(seed, 0),
    )


def sample_bernoulli(p, samples, uint64_t seed):
    kernels.sample_bernoulli(get_data(p), p.size, get_data(samples), kernels.derive_key(seed, 0))


def sample_categorical(logits, samples, uint64_t seed):
    kernels.sample_categorical(
        get_data(logits), len(logits), logits.shape[1], get_data(samples),
        kernels.derive_key(seed, 0),
    )


def propagate(bint is_up, weights, x, bias, betas, int activation, means, samples, uint64_t seed):
    function = kernels.propagate_up if is_up else kernels.propagate_down
    function(
        kernels.get_weights_handle(weights), get_data(x), len(x), get_data(bias), get_data(betas),
        activation, get_data(means), get_data(samples), kernels.derive_key(seed, 0),
    )


def update_weights(weights, v, h, scales):
    kernels.update_weights(
        kernels.get_weights_handle(weights), get_data(v), get_data(h), len(v), get_data(scales)
    )


def reconstruct_in_parallel(weights, v, h, int activation):
    """Propagate each row of `v` up to `h` and back down to `v`, on three threads."""
    cdef void* handle = kernels.get_weights_handle(weights)
    cdef float* visible = get_data(v)
    cdef float* hidden = get_data(h)
    cdef Py_ssize_t row_count = len(v)
    cdef Py_ssize_t visible_count = v.shape[1]
    cdef Py_ssize_t hidden_count = h.shape[1]
    cdef Py_ssize_t row
    for row in prange(row_count, nogil=True, num_threads=3):
        kernels.propagate_up(
            handle, visible + row * visible_count, 1, NULL, NULL, activation,
            hidden + row * hidden_count, NULL, 0,
        )
        kernels.propagate_down(
            handle, hidden + row * hidden_count, 1, NULL, NULL, activation,
            visible + row * visible_count, NULL, 0,
        )
