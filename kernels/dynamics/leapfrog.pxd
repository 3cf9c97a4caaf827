"""One step of the leapfrog integrator of Hamiltonian Monte Carlo."""

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.simd cimport LANES, ceil_div, fma, load_vector, splat, store_vector, sum_lanes, vec


cdef struct LeapfrogJob:
    MatrixView positions  # INOUT (chain_count, dimension_count)
    MatrixView momenta  # INOUT (chain_count, dimension_count); unchanged without `gradients`
    MatrixView gradients  # IN (chain_count, dimension_count), optional
    const float* step_size  # IN (1,); NULL means 0
    float momentum_factor  # of `step_size`
    float position_factor
    float* kinetic_energies  # INOUT (chain_count,), optional
    bint subtracts_previous  # content of `kinetic_energies`


cdef inline bint run_leapfrog_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef const LeapfrogJob* job = <const LeapfrogJob*>job_pointer
    cdef IndexRange chains = partition_range(job.positions.row_count, thread)
    cdef Py_ssize_t dimension_count = job.positions.column_count
    cdef float momentum_step = 0
    cdef float position_step = 0
    if job.step_size != NULL:
        momentum_step = job.step_size[0] * job.momentum_factor
        position_step = job.step_size[0] * job.position_factor
    cdef Py_ssize_t chain, k, remaining
    cdef float previous_energy
    cdef float* positions
    cdef float* momenta
    cdef vec position, momentum, gradient, squares
    for chain in range(chains.start, chains.stop):
        squares = splat(0)
        for k in range(ceil_div(dimension_count, LANES)):
            positions = get_row(&job.positions, chain) + k * LANES
            momenta = get_row(&job.momenta, chain) + k * LANES
            remaining = dimension_count - k * LANES
            momentum = load_vector(momenta, remaining)
            if job.gradients.data != NULL:
                gradient = load_vector(get_row(&job.gradients, chain) + k * LANES, remaining)
                momentum = fma(gradient, splat(-momentum_step), momentum)
                store_vector(momenta, momentum, remaining)
            if position_step:
                position = load_vector(positions, remaining)
                position = fma(momentum, splat(position_step), position)
                store_vector(positions, position, remaining)
            squares = fma(momentum, momentum, squares)
        if job.kinetic_energies != NULL:
            previous_energy = job.kinetic_energies[chain] if job.subtracts_previous else 0
            job.kinetic_energies[chain] = sum_lanes(squares) / 2 - previous_energy
    return True
