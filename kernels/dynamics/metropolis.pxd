"""The Metropolis test, and the adaptation of a sampler's step size to its acceptance rate."""

from libc.math cimport exp, expf
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport ThreadSlot
from runtime.simd cimport LANES, get_lane, splat, vec
from sampling.rng cimport draw_uniform

cdef enum:  # indices of `adaptation_state`
    STEP_SIZE, LAST_ACCEPTANCE, CROSSING_COUNT


cdef struct ChainState:
    MatrixView positions  # (chain_count, dimension_count)
    MatrixView gradients  # (chain_count, dimension_count), optional
    float* energies  # (chain_count,)


cdef struct MetropolisJob:
    ChainState current  # INOUT
    ChainState proposed  # IN
    const float* kinetic_changes  # IN (chain_count,)
    uint64_t key
    float* adaptation_state  # INOUT (3,)
    float target_acceptance  # 0 keeps the step size


cdef inline void adapt_step_size(float* state, float acceptance, float target) noexcept nogil:
    """Increase the step size if `acceptance` is above `target`, and otherwise decrease it.

    The Deep Learning Tutorials use a fixed factor. Here the gain decays each time that the
    acceptance crosses the target (Kesten, 1958), to a minimum that can track a changing energy.
    """
    cdef double initial_gain = 4
    cdef double min_gain = 0.05
    if (acceptance > target) != (state[<int>LAST_ACCEPTANCE] > target):
        state[<int>CROSSING_COUNT] += 1
    cdef double gain = max(initial_gain / (1 + state[<int>CROSSING_COUNT]), min_gain)
    cdef double step_size = state[<int>STEP_SIZE] * exp(max(gain * (acceptance - target), -1))
    state[<int>STEP_SIZE] = min(max(step_size, 1e-20), 1e20)


cdef inline bint run_metropolis_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    """Copy the accepted rows of `proposed` to `current`, on a single thread."""
    cdef const MetropolisJob* job = <const MetropolisJob*>job_pointer
    cdef ChainState current = job.current
    cdef ChainState proposed = job.proposed
    cdef Py_ssize_t row_bytes = current.positions.column_count * sizeof(float)
    cdef bint has_gradients = current.gradients.data != NULL and proposed.gradients.data != NULL
    cdef double probability_sum = 0
    cdef vec uniforms = splat(0)
    cdef float energy_change, probability
    cdef Py_ssize_t row
    for row in range(current.positions.row_count):
        if row % LANES == 0:
            uniforms = draw_uniform(job.key, row)
        energy_change = proposed.energies[row] - current.energies[row] + job.kinetic_changes[row]
        if energy_change <= 0:
            probability = 1
        elif energy_change < 80:
            probability = expf(-energy_change)
        else:  # negligible, or NaN
            probability = 0
        probability_sum += probability
        if get_lane(&uniforms, row % LANES) < probability:
            current.energies[row] = proposed.energies[row]
            memcpy(get_row(&current.positions, row), get_row(&proposed.positions, row), row_bytes)
            if has_gradients:
                memcpy(
                    get_row(&current.gradients, row), get_row(&proposed.gradients, row), row_bytes
                )
    cdef float acceptance = probability_sum / max(current.positions.row_count, 1)
    if job.target_acceptance:
        adapt_step_size(job.adaptation_state, acceptance, job.target_acceptance)
    job.adaptation_state[<int>LAST_ACCEPTANCE] = acceptance
    return True
