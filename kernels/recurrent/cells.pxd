"""The elementwise part of one step of one sequence, for Elman and LSTM cells.

The forward pass stores every factor of the backward pass, which then evaluates no function.
"""

from runtime.simd cimport LANES, ceil_div, fma, load_vector, store_vector, vec
from sampling.epilogue cimport SIGMOID, TANH, Activation, apply_activation, compute_derivative

cdef enum:
    LSTM_GATE_COUNT = 4  # input, forget, candidate and output
    LSTM_STATE_COUNT = 2  # the outputs, then the cells
    LSTM_FACTOR_COUNT = 6  # one per gate, then d output / d cell, and the forget gate


# Each row consists of consecutive parts of `unit_count` values.
cdef struct StepRows:
    const float* projection  # IN: the contribution of the inputs to each gate
    float* product  # forward IN: the contribution of the state; backward OUT: the gates' deltas
    float* state  # INOUT; in the backward pass, its deltas
    float* output  # forward OUT; backward IN: its deltas
    float* factors  # forward OUT, optional; backward INOUT: the gates' parts become their deltas


cdef inline vec load_gate(
    const StepRows* rows, Activation activation, Py_ssize_t offset, Py_ssize_t remaining
) noexcept nogil:
    cdef vec projection = load_vector(rows.projection + offset, remaining)
    return apply_activation(activation, projection + load_vector(rows.product + offset, remaining))


cdef inline void store_delta(
    const StepRows* rows, vec upstream, Py_ssize_t offset, Py_ssize_t remaining
) noexcept nogil:
    cdef vec delta = upstream * load_vector(rows.factors + offset, remaining)
    store_vector(rows.factors + offset, delta, remaining)
    store_vector(rows.product + offset, delta, remaining)


cdef inline vec load_output_delta(
    const StepRows* rows, Py_ssize_t unit, Py_ssize_t remaining
) noexcept nogil:
    return load_vector(rows.output + unit, remaining) + load_vector(rows.state + unit, remaining)


cdef inline void elman_forward(
    StepRows rows, Activation activation, Py_ssize_t unit_count
) noexcept nogil:
    cdef Py_ssize_t k, unit, remaining
    cdef vec output
    for k in range(ceil_div(unit_count, LANES)):
        unit = k * LANES
        remaining = unit_count - unit
        output = load_gate(&rows, activation, unit, remaining)
        store_vector(rows.state + unit, output, remaining)
        store_vector(rows.output + unit, output, remaining)
        if rows.factors != NULL:
            store_vector(rows.factors + unit, compute_derivative(activation, output), remaining)


cdef inline void elman_backward(StepRows rows, Py_ssize_t unit_count) noexcept nogil:
    cdef Py_ssize_t k, remaining
    for k in range(ceil_div(unit_count, LANES)):
        remaining = unit_count - k * LANES
        store_delta(&rows, load_output_delta(&rows, k * LANES, remaining), k * LANES, remaining)


cdef inline void lstm_forward_vector(
    const StepRows* rows, Py_ssize_t unit_count, Py_ssize_t unit, Py_ssize_t remaining
) noexcept nogil:
    cdef vec input_gate = load_gate(rows, SIGMOID, unit, remaining)
    cdef vec forget_gate = load_gate(rows, SIGMOID, unit_count + unit, remaining)
    cdef vec candidate = load_gate(rows, TANH, 2 * unit_count + unit, remaining)
    cdef vec output_gate = load_gate(rows, SIGMOID, 3 * unit_count + unit, remaining)
    cdef vec previous_cell = load_vector(rows.state + unit_count + unit, remaining)
    cdef vec cell = fma(forget_gate, previous_cell, input_gate * candidate)
    cdef vec cell_tanh = apply_activation(TANH, cell)
    store_vector(rows.state + unit, output_gate * cell_tanh, remaining)
    store_vector(rows.state + unit_count + unit, cell, remaining)
    store_vector(rows.output + unit, output_gate * cell_tanh, remaining)
    if rows.factors == NULL:
        return
    cdef vec factors[LSTM_FACTOR_COUNT]
    factors[0] = candidate * compute_derivative(SIGMOID, input_gate)
    factors[1] = previous_cell * compute_derivative(SIGMOID, forget_gate)
    factors[2] = input_gate * compute_derivative(TANH, candidate)
    factors[3] = cell_tanh * compute_derivative(SIGMOID, output_gate)
    factors[4] = output_gate * compute_derivative(TANH, cell_tanh)
    factors[5] = forget_gate
    cdef int part
    for part in range(LSTM_FACTOR_COUNT):
        store_vector(rows.factors + part * unit_count + unit, factors[part], remaining)


cdef inline void lstm_forward(StepRows rows, Py_ssize_t unit_count) noexcept nogil:
    cdef Py_ssize_t tail_start = unit_count // LANES * LANES
    cdef Py_ssize_t k
    for k in range(tail_start // LANES):
        lstm_forward_vector(&rows, unit_count, k * LANES, LANES)
    if tail_start < unit_count:
        lstm_forward_vector(&rows, unit_count, tail_start, unit_count - tail_start)


cdef inline void lstm_backward(StepRows rows, Py_ssize_t unit_count) noexcept nogil:
    cdef Py_ssize_t k, unit, remaining
    cdef vec output_delta, cell_delta, forget_gate
    cdef int gate
    for k in range(ceil_div(unit_count, LANES)):
        unit = k * LANES
        remaining = unit_count - unit
        output_delta = load_output_delta(&rows, unit, remaining)
        cell_delta = fma(
            output_delta,
            load_vector(rows.factors + 4 * unit_count + unit, remaining),
            load_vector(rows.state + unit_count + unit, remaining),
        )
        for gate in range(3):
            store_delta(&rows, cell_delta, gate * unit_count + unit, remaining)
        store_delta(&rows, output_delta, 3 * unit_count + unit, remaining)
        forget_gate = load_vector(rows.factors + 5 * unit_count + unit, remaining)
        store_vector(rows.state + unit_count + unit, cell_delta * forget_gate, remaining)
