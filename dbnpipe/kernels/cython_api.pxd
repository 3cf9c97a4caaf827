"""The kernels for Cython modules. `dbnpipe.kernels.get_include()` gives the include path.

Importing a module that cimports these functions binds them to the installed build for the CPU's
best instruction set, so it needs no compiler flags and links no library.

Each function runs on the calling thread, and all but `get_weights_handle` may be called without
the GIL, also inside `prange`. Any number of threads may read the same weights, but
`update_weights` needs exclusive access.

Arrays are C-contiguous float32 of any alignment. As in BLAS, their sizes and values are not
checked: NaN gives NaN means but arbitrary samples. An optional array is NULL if omitted. An output
may be the input array itself in the functions without weights; no other overlap is allowed.

A random draw is a hash of `key` and the value's position in the call, so each call needs a new key.
"""

from libc.stdint cimport uint64_t

# The values of `activation`, with the distribution of the samples for a pre-activation z.
cdef enum:
    IDENTITY = 0  # normal, with mean z and variance 1
    SIGMOID = 1  # 0 or 1
    TANH = 2  # -1 or 1
    RELU = 3  # relu(z + n), where n is normal with variance sigmoid(z)
    SOFTPLUS = 4  # cannot be sampled

# Return the `weights` argument of the functions below for a PackedWeights object. The handle is
# borrowed: it is valid only while that object is alive.
cdef void* get_weights_handle(object weights) except NULL

# Return the key for call number `counter`. The Python functions use derive_key(seed, 0).
cdef uint64_t derive_key(uint64_t seed, uint64_t counter) noexcept nogil

# Compute means = activation(x), and sample the units.
#   x : IN (size,)
#   means, samples : OUT (size,), optional
cdef int apply_activation(
    const float* x, Py_ssize_t size, int activation, float* means, float* samples, uint64_t key
) except -1 nogil

# Draw 1 with probability p, and otherwise 0.
#   p : IN (size,)
#   samples : OUT (size,)
cdef int sample_bernoulli(
    const float* p, Py_ssize_t size, float* samples, uint64_t key
) except -1 nogil

# Draw a one-hot sample from the softmax of each row.
#   logits : IN (row_count, category_count)
#   samples : OUT (row_count, category_count)
cdef int sample_categorical(
    const float* logits, Py_ssize_t row_count, Py_ssize_t category_count, float* samples,
    uint64_t key,
) except -1 nogil

# Compute means = activation(betas[:, None] * (v @ W + bias)), and sample the hidden units.
#   v : IN (row_count, visible_count)
#   bias : IN (hidden_count,), optional
#   betas : IN (row_count,), optional inverse temperatures
#   means, samples : OUT (row_count, hidden_count), optional
cdef int propagate_up(
    const void* weights, const float* v, Py_ssize_t row_count, const float* bias,
    const float* betas, int activation, float* means, float* samples, uint64_t key,
) except -1 nogil

# Compute means = activation(betas[:, None] * (h @ W.T + bias)), and sample the visible units.
#   h : IN (row_count, hidden_count)
#   bias : IN (visible_count,), optional
#   betas : IN (row_count,), optional inverse temperatures
#   means, samples : OUT (row_count, visible_count), optional
cdef int propagate_down(
    const void* weights, const float* h, Py_ssize_t row_count, const float* bias,
    const float* betas, int activation, float* means, float* samples, uint64_t key,
) except -1 nogil

# Compute W += v.T * scales @ h. For CD, stack both phases, with negative scales for the second.
#   v : IN (row_count, visible_count)
#   h : IN (row_count, hidden_count)
#   scales : IN (row_count,)
cdef int update_weights(
    void* weights, const float* v, const float* h, Py_ssize_t row_count, const float* scales
) except -1 nogil
