"""Bindings for recurrent layers, and for reductions over the steps of sequences."""

from recurrent.cells cimport LSTM_FACTOR_COUNT, LSTM_GATE_COUNT, LSTM_STATE_COUNT
from recurrent.recurrence cimport RecurrenceJob, run_recurrence_job
from recurrent.segments cimport (
    IndexedSumJob, RowNormalizationJob, SequencePoolingJob, run_indexed_sum_job,
    run_row_normalization_job, run_sequence_pooling_job, run_sequence_unpooling_job,
)


def recurrence_forward(
    PackedMatrix weights not None, str cell not None, starts, lengths, bint is_reversed,
    projections, projection_indices, *, states, outputs, previous_outputs=None, factors=None,
):
    cdef RecurrenceJob job
    parse_recurrence(&job, weights, cell, starts, lengths, is_reversed, states, outputs, factors)
    cdef Py_ssize_t step_count = job.outputs.row_count
    job.weights = weights.panels
    job.projections = view_matrix(
        projections, "projections", step_count if projection_indices is None else ANY_SIZE,
        job.products.column_count, READ,
    )
    job.projection_indices = view_indices(
        projection_indices, "projection_indices", step_count, job.projections.row_count
    )
    job.previous_outputs = view_optional_matrix(
        previous_outputs, "previous_outputs", step_count, job.outputs.column_count, WRITE
    )
    launch_recurrence(&job)


def recurrence_backward(
    PackedMatrix weights not None, str cell not None, starts, lengths, bint is_reversed,
    output_deltas, *, state_deltas, factors not None,
):
    cdef RecurrenceJob job
    parse_recurrence(
        &job, weights, cell, starts, lengths, is_reversed, state_deltas, output_deltas, factors
    )
    job.weights = weights.get_transposed().panels
    job.projections = MatrixView(NULL, 0, 0, 0)
    job.projection_indices = NULL
    launch_recurrence(&job)


cdef int parse_recurrence(
    RecurrenceJob* job, PackedMatrix weights, str cell, starts, lengths, bint is_reversed, states,
    outputs, factors,
) except -1:
    """Set the fields that both passes share, except for the data of `products`."""
    cdef Py_ssize_t unit_count = weights.panels.input_count
    cdef Py_ssize_t sequence_count = len(lengths)
    job.is_reversed = is_reversed
    job.is_lstm = cell == "lstm"
    job.activation = parse_activation(("tanh" if job.is_lstm else cell, "none", 1.0))
    cdef Py_ssize_t gate_width = unit_count * (LSTM_GATE_COUNT if job.is_lstm else 1)
    cdef Py_ssize_t state_width = unit_count * (LSTM_STATE_COUNT if job.is_lstm else 1)
    cdef Py_ssize_t factor_width = unit_count * (LSTM_FACTOR_COUNT if job.is_lstm else 1)
    if weights.panels.output_count != gate_width:
        raise ValueError(
            f"weights has shape {weights.shape}, expected ({unit_count}, {gate_width})"
        )
    job.states = view_matrix(states, "states", sequence_count, state_width, WRITE)
    job.outputs = view_matrix(outputs, "outputs", ANY_SIZE, unit_count, WRITE)
    cdef Py_ssize_t step_count = job.outputs.row_count
    job.factors = view_optional_matrix(factors, "factors", step_count, factor_width, WRITE)
    job.products = MatrixView(NULL, sequence_count, gate_width, pad_to_cache_line(gate_width))
    view_sequences(&job.starts, &job.lengths, starts, lengths, step_count)
    cdef Py_ssize_t i
    for i in range(1, sequence_count):
        if job.lengths[i] > job.lengths[i - 1]:
            raise ValueError(f"lengths must be in descending order, but lengths[{i}] is not")
    return 0


cdef int view_sequences(
    const Py_ssize_t** start_data, const Py_ssize_t** length_data, starts, lengths,
    Py_ssize_t step_count,
) except -1:
    """Check that each sequence lies within `step_count` rows."""
    cdef Py_ssize_t sequence_count = len(lengths)
    start_data[0] = view_indices(starts, "starts", len(starts), step_count + 1)
    length_data[0] = view_indices(lengths, "lengths", len(starts), step_count + 1)
    cdef Py_ssize_t i
    for i in range(sequence_count):
        if start_data[0][i] + length_data[0][i] > step_count:
            raise IndexError(f"starts[{i}] + lengths[{i}] exceeds the {step_count} steps")
    return 0


cdef int launch_recurrence(RecurrenceJob* job) except -1:
    if job.outputs.row_count == 0:
        return 0
    prevent_replay()
    # These choose their rounding by the number of rows, which here depends on the thread count.
    job.weights.is_training = False
    job.weights.use_16_bits = False
    job.products.data = <float*>get_shared_scratch(
        job.products.row_count * job.products.row_stride // LANES
    )
    cdef double work = <double>job.outputs.row_count * job.outputs.column_count
    work *= job.products.column_count
    if job.states.row_count == 1:  # nothing to split
        work = min(work, MIN_WORK_PER_THREAD)
    return launch_job(run_recurrence_job, job, sizeof(RecurrenceJob), work)


def pool_sequences(steps, starts, lengths, *, pooled, argmax_times=None):
    launch_pooling(run_sequence_pooling_job, steps, starts, lengths, pooled, argmax_times)


def unpool_sequences(pooled, starts, lengths, *, steps, argmax_times=None):
    launch_pooling(run_sequence_unpooling_job, steps, starts, lengths, pooled, argmax_times)


cdef int launch_pooling(Worker worker, steps, starts, lengths, pooled, argmax_times) except -1:
    cdef SequencePoolingJob job
    job.steps = view_matrix(steps, "steps", ANY_SIZE, ANY_SIZE, WRITE)
    cdef Py_ssize_t unit_count = job.steps.column_count
    job.pooled = view_matrix(pooled, "pooled", len(lengths), unit_count, WRITE)
    job.argmax_times = view_optional_matrix(
        argmax_times, "argmax_times", len(lengths), unit_count, WRITE
    )
    view_sequences(&job.starts, &job.lengths, starts, lengths, job.steps.row_count)
    cdef double work = <double>job.steps.row_count * unit_count * LOAD_COST
    return launch_job(worker, &job, sizeof(job), work)


def index_windows(types not None, lengths not None, Py_ssize_t radius, Py_ssize_t type_count):
    cdef Py_ssize_t step_count = len(types)
    cdef const Py_ssize_t* type_data = view_indices(types, "types", step_count, type_count)
    cdef const Py_ssize_t* length_data = view_indices(
        lengths, "lengths", len(lengths), step_count + 1
    )
    cdef Py_ssize_t sequence, total_length = 0
    for sequence in range(len(lengths)):
        total_length += length_data[sequence]
    if total_length != step_count or radius < 0 or type_count < 1:
        raise ValueError(
            f"expected lengths that add up to {step_count}, radius >= 0 and type_count >= 1, "
            f"got {total_length}, {radius} and {type_count}"
        )
    cdef cnp.npy_intp size = type_count
    cdef cnp.ndarray positions = cnp.PyArray_ZEROS(1, &size, cnp.NPY_INTP, 0)
    cdef Py_ssize_t* position_data = <Py_ssize_t*>cnp.PyArray_DATA(positions)
    cdef Py_ssize_t step, neighbor
    position_data[0] = radius > 0
    for step in range(step_count):
        position_data[type_data[step]] = 1
    cdef cnp.ndarray distinct = cnp.PyArray_Nonzero(positions)[0]
    for step in range(len(distinct)):
        position_data[(<Py_ssize_t*>cnp.PyArray_DATA(distinct))[step]] = step

    size = step_count * (2 * radius + 1)
    cdef cnp.ndarray indices = cnp.PyArray_EMPTY(1, &size, cnp.NPY_INTP, 0)
    cdef Py_ssize_t* out = <Py_ssize_t*>cnp.PyArray_DATA(indices)
    for sequence in range(len(lengths)):
        for step in range(length_data[sequence]):
            for neighbor in range(step - radius, step + radius + 1):
                out[0] = 0
                if 0 <= neighbor < length_data[sequence]:
                    out[0] = position_data[type_data[neighbor]]
                out += 1
        type_data += length_data[sequence]
    return distinct, indices


def sum_rows_by_index(rows, indices not None, sums):
    cdef IndexedSumJob job
    job.rows = view_matrix(rows, "rows", ANY_SIZE, ANY_SIZE, READ)
    job.sums = view_matrix(sums, "sums", ANY_SIZE, job.rows.column_count, WRITE)
    job.indices = view_indices(indices, "indices", job.rows.row_count, job.sums.row_count)
    cdef double work = <double>job.rows.row_count * job.rows.column_count * LOAD_COST
    launch_job(run_indexed_sum_job, &job, sizeof(job), work)


def normalize_rows(PackedMatrix weights not None, indices):
    cdef RowNormalizationJob job
    job.weights = weights.panels
    job.index_count = len(indices)
    job.indices = view_indices(indices, "indices", job.index_count, weights.panels.input_count)
    weights.transposed_generation = 0
    launch_job(run_row_normalization_job, &job, sizeof(job), work=0)
