"""The binding for multinomial samples."""

from sampling.multinomial cimport MultinomialJob, run_multinomial_job

cdef enum:
    MAX_DRAW_COUNT = 16777216  # float32 counts are exact up to 2**24


def sample_multinomial(probabilities, draw_counts not None, counts, uint64_t key):
    cdef MultinomialJob job
    job.probabilities = view_matrix(probabilities, "probabilities", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.probabilities.row_count
    cdef Py_ssize_t unit_count = job.probabilities.column_count
    if unit_count == 0:
        raise ValueError("probabilities must have at least one column")
    job.draw_counts = view_indices(draw_counts, "draw_counts", row_count, MAX_DRAW_COUNT + 1)
    job.counts = view_matrix(counts, "counts", row_count, unit_count, WRITE)
    job.key = key
    cdef double draw_count = np.asarray(draw_counts).sum()  # an estimate, which a replay may reuse
    cdef double work = (<double>row_count * unit_count + 8 * draw_count) * EPILOGUE_COST
    launch_job(run_multinomial_job, &job, sizeof(job), work)
