"""The binding for selected entries of a matrix product."""

from matmul.sampled_matmul cimport SampledMatmulJob, run_sampled_matmul_job


def compute_product_entries(left, right, row_indices not None, column_indices not None):
    cdef SampledMatmulJob job
    job.left = view_matrix(left, "left", ANY_SIZE, ANY_SIZE, READ)
    job.right = view_matrix(right, "right", ANY_SIZE, job.left.column_count, READ)
    job.entry_count = len(row_indices)
    job.row_indices = view_indices(row_indices, "row_indices", job.entry_count, job.left.row_count)
    job.column_indices = view_indices(
        column_indices, "column_indices", job.entry_count, job.right.row_count
    )
    cdef cnp.ndarray products = np.empty(job.entry_count, np.float32)
    job.products = <float*>cnp.PyArray_DATA(products)
    cdef double work = <double>job.entry_count * job.left.column_count * LOAD_COST
    launch_job(run_sampled_matmul_job, &job, sizeof(job), work)
    return wrap_result(products)
