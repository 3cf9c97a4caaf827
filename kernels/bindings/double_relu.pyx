"""The binding for dReLU units."""

from sampling.double_relu cimport DoubleReluJob, run_double_relu_job


def sample_double_relu(
    preactivations, potential not None, *, mean=None, sample=None, uint64_t key=0,
    conditioning=None, log_partitions=None, derivatives=None,
):
    cdef DoubleReluJob job
    job.preactivations = view_matrix(preactivations, "preactivations", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    parse_epilogue(
        &job.epilogue, IDENTITY, row_count, unit_count, bias=None, mean=mean, sample=sample,
        key=key, forward_output=None, conditioning=conditioning,
    )
    job.thresholds = view_floats(potential, "potential", 2 * unit_count, READ)
    job.asymmetries = job.thresholds + unit_count
    job.log_partitions = view_doubles(log_partitions, "log_partitions", row_count, WRITE)
    job.derivatives = view_optional_matrix(
        derivatives, "derivatives", row_count, 2 * unit_count, WRITE
    )
    launch_job(
        run_double_relu_job, &job, sizeof(job), <double>row_count * unit_count * 8 * EPILOGUE_COST
    )
