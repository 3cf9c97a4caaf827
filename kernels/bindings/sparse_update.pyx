"""The binding for optimizer steps on sparse inputs."""

from training.sparse_update cimport SparseUpdateJob, run_sparse_update_job


cdef int update_from_sparse_factors(
    const OptimizerArgs* optimizer, const PanelMatrix* layout, list gradient
) except -1:
    if len(gradient) != 1:
        raise ValueError(f"a gradient with a CsrBatch must have 1 item, got {len(gradient)}")
    x, deltas, scale = gradient[0]
    if x.update_intervals is None:
        raise ValueError("inputs.update_intervals is required for an optimizer step, got None")
    prevent_replay()
    order = x.indices.argsort(stable=True)
    rows = np.arange(len(x)).repeat(x.indptr[1:] - x.indptr[:-1])[order]
    columns = x.indices[order]
    values = x.data[order]

    cdef SparseUpdateJob job
    job.entry_count = len(order)
    job.deltas = view_matrix(deltas, "deltas", len(x), layout.output_count, READ)
    job.rows = view_indices(rows, "rows", job.entry_count, len(x))
    job.columns = view_indices(columns, "inputs.indices", job.entry_count, layout.input_count)
    job.values = view_floats(values, "inputs.data", job.entry_count, READ)
    job.intervals = view_floats(x.update_intervals, "update_intervals", layout.input_count, READ)
    job.scale = scale
    job.weights = layout[0]
    job.optimizer = optimizer[0]
    cdef double work = <double>job.entry_count * layout.output_count * EPILOGUE_COST
    return launch_job(run_sparse_update_job, &job, sizeof(job), work)
