"""The nodes of a recording, and the workers that exist only for replays."""

from libc.string cimport memcpy, memset
from numpy cimport npy_intp

from runtime.parallel cimport Worker
from runtime.partition cimport ThreadSlot
from runtime.simd cimport ceil_div

cdef enum:
    MAX_UFUNC_OPERANDS = 3

cdef enum NodeKind:
    KERNEL  # a launch of `worker` and `reducer`
    ARRAY_OPERATION  # `worker` on the calling thread, which keeps denormals as NumPy does
    PYTHON_CALL  # a call of `job`, which is a callable


cdef struct Node:
    NodeKind kind
    Worker worker
    Worker reducer
    void* job
    double work
    # A kernel whose output rows each depend on the same input row only may provide a worker that
    # splits `row_count` rows by `partition_range`.
    Worker row_worker
    Py_ssize_t row_count


# Consecutive nodes that have a `row_worker` and the same row count.
cdef struct FusedJob:
    const Node* nodes  # IN (node_count,)
    Py_ssize_t node_count
    Py_ssize_t rows_per_block


cdef struct CopyJob:
    const char* source  # IN (row_count, row_bytes); NULL fills with zeros
    char* out  # OUT (row_count, row_bytes)
    Py_ssize_t row_count
    Py_ssize_t row_bytes
    Py_ssize_t source_stride  # in bytes
    Py_ssize_t out_stride


ctypedef void (*InnerLoop)(
    char** operands, const npy_intp* count, const npy_intp* strides, void* data
) noexcept nogil


# One of NumPy's inner loops, over a matrix. Strides are in bytes.
cdef struct UfuncJob:
    InnerLoop inner_loop
    void* loop_data
    char* operands[MAX_UFUNC_OPERANDS]  # the inputs, then the output
    npy_intp outer_count
    npy_intp inner_count
    npy_intp outer_strides[MAX_UFUNC_OPERANDS]
    npy_intp inner_strides[MAX_UFUNC_OPERANDS]


cdef inline bint run_fused_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Take each block of rows through all nodes, in one core's cache and without a barrier."""
    cdef const FusedJob* job = <const FusedJob*>job_pointer
    cdef int blocks_per_thread = ceil_div(job.nodes.row_count, job.rows_per_block * thread.count)
    cdef ThreadSlot block  # workers treat each block as a thread
    cdef Py_ssize_t node
    cdef int index
    for index in range(thread.index * blocks_per_thread, (thread.index + 1) * blocks_per_thread):
        block = ThreadSlot(index, blocks_per_thread * thread.count)
        for node in range(job.node_count):
            if not job.nodes[node].row_worker(job.nodes[node].job, block):
                return False
    return True


cdef inline bint run_copy_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const CopyJob* job = <const CopyJob*>job_pointer
    cdef Py_ssize_t row
    for row in range(job.row_count):
        if job.source == NULL:
            memset(job.out + row * job.out_stride, 0, job.row_bytes)
        else:
            memcpy(
                job.out + row * job.out_stride, job.source + row * job.source_stride, job.row_bytes
            )
    return True


cdef inline bint run_ufunc_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef UfuncJob* job = <UfuncJob*>job_pointer
    cdef char* operands[MAX_UFUNC_OPERANDS]
    cdef Py_ssize_t row
    cdef int index
    for row in range(job.outer_count):
        for index in range(MAX_UFUNC_OPERANDS):
            operands[index] = job.operands[index] + row * job.outer_strides[index]
        job.inner_loop(operands, &job.inner_count, job.inner_strides, job.loop_data)
    return True
