"""Spike encoding and leaky integrate-and-fire (LIF) neurons.

A spike train is step_count adjacent rows, with 1 where a unit fires and 0 elsewhere.
"""

from runtime.layout cimport MatrixView, get_row
from runtime.partition cimport IndexRange, ThreadSlot, partition_range
from runtime.scratch cimport PRIVATE_SCRATCH, get_scratch
from runtime.simd cimport (
    LANES, ceil_div, count_set_bits, fma, get_nonzero_mask, load_vector, mask_tail, select_less,
    splat, store_vector, sum_lanes, vec,
)
from runtime.vector_math cimport vector_max


cdef struct SpikeEncodingJob:
    MatrixView values  # IN (train_count, unit_count)
    MatrixView phases  # IN (train_count, unit_count)
    MatrixView spikes  # OUT (train_count * step_count, unit_count)
    Py_ssize_t step_count
    Py_ssize_t max_spikes  # per train
    float rate  # spikes per step for the value 1


cdef struct LifJob:
    MatrixView currents  # INOUT (train_count * step_count, unit_count): replaced by the spikes
    Py_ssize_t step_count
    float decay  # the factor on the membrane potential at each step
    float threshold
    float refractory_steps


cdef inline void encode_spike_train(
    vec* scratch, const SpikeEncodingJob* job, Py_ssize_t train
) noexcept nogil:
    """Each unit fires whenever its phase reaches 1. `scratch` holds two rows."""
    cdef Py_ssize_t unit_count = job.values.column_count
    cdef Py_ssize_t vector_count = ceil_div(unit_count, LANES)
    cdef vec* intensities = scratch
    cdef vec* phases = scratch + vector_count
    cdef vec intensity_sum = splat(0)
    cdef vec value, fired
    cdef Py_ssize_t step, k, remaining, lane_count, spike_count
    for k in range(vector_count):
        remaining = unit_count - k * LANES
        value = load_vector(get_row(&job.values, train) + k * LANES, remaining)
        intensities[k] = select_less(splat(1), value, splat(1), vector_max(splat(0), value))
        phases[k] = load_vector(get_row(&job.phases, train) + k * LANES, remaining)
        intensity_sum = intensity_sum + intensities[k]

    # Lower the rate of an intense input, so that max_spikes does not merely truncate its train.
    cdef float max_rate = job.max_spikes / (job.step_count * sum_lanes(intensity_sum) + <float>1e-9)
    cdef float rate = min(job.rate, max_rate)
    cdef Py_ssize_t spike_budget = job.max_spikes
    cdef float* spikes
    for step in range(job.step_count):
        spikes = get_row(&job.spikes, train * job.step_count + step)
        for k in range(vector_count):
            remaining = unit_count - k * LANES
            phases[k] = fma(intensities[k], splat(rate), phases[k])
            fired = select_less(phases[k], splat(1), splat(0), splat(1))
            phases[k] = phases[k] - fired
            spike_count = count_set_bits(get_nonzero_mask(fired))
            lane_count = remaining
            while spike_count > spike_budget:  # drop spikes, from the last lane down
                lane_count = min(lane_count, LANES) - 1
                fired = mask_tail(fired, lane_count)
                spike_count = count_set_bits(get_nonzero_mask(fired))
            spike_budget -= spike_count
            store_vector(spikes + k * LANES, fired, remaining)


cdef inline bint run_spike_encoding_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef SpikeEncodingJob job = (<const SpikeEncodingJob*>job_pointer)[0]
    cdef vec* scratch = get_scratch(PRIVATE_SCRATCH, 2 * ceil_div(job.values.column_count, LANES))
    if scratch == NULL:
        return False
    cdef IndexRange trains = partition_range(job.values.row_count, thread)
    cdef Py_ssize_t train
    for train in range(trains.start, trains.stop):
        encode_spike_train(scratch, &job, train)
    return True


cdef inline void simulate_neurons(
    const LifJob* job, Py_ssize_t train, Py_ssize_t first_unit
) noexcept nogil:
    """Simulate LANES neurons through all steps of one train."""
    cdef Py_ssize_t remaining = job.currents.column_count - first_unit
    cdef vec potential = splat(0)
    cdef vec refractory_end = splat(-1)  # the last step whose input is ignored
    cdef vec current, fired
    cdef float* address
    cdef Py_ssize_t step
    for step in range(job.step_count):
        address = get_row(&job.currents, train * job.step_count + step) + first_unit
        current = load_vector(address, remaining)
        current = select_less(refractory_end, splat(step), current, splat(0))
        potential = fma(potential, splat(job.decay), current)
        fired = select_less(splat(job.threshold), potential, splat(1), splat(0))
        refractory_end = select_less(
            splat(0), fired, splat(step + job.refractory_steps), refractory_end
        )
        potential = select_less(splat(0), fired, splat(0), potential)
        store_vector(address, fired, remaining)


cdef inline bint run_lif_job(const void* job_pointer, ThreadSlot thread) noexcept nogil:
    cdef LifJob job = (<const LifJob*>job_pointer)[0]
    cdef IndexRange trains = partition_range(job.currents.row_count // job.step_count, thread)
    cdef Py_ssize_t train, k
    for train in range(trains.start, trains.stop):
        for k in range(ceil_div(job.currents.column_count, LANES)):
            simulate_neurons(&job, train, k * LANES)
    return True
