"""Bindings for spiking neurons."""

from dynamics.spiking cimport LifJob, SpikeEncodingJob, run_lif_job, run_spike_encoding_job


def encode_spikes(
    values, phases, *, Py_ssize_t step_count, float rate, Py_ssize_t max_spikes, out
):
    if not 0 < step_count < 2 ** 24:
        raise ValueError(f"step_count must be in [1, 2**24), got {step_count}")
    if max_spikes < 0:
        raise ValueError(f"max_spikes must be at least 0, got {max_spikes}")
    cdef SpikeEncodingJob job
    job.values = view_matrix(values, "values", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t train_count = job.values.row_count
    cdef Py_ssize_t unit_count = job.values.column_count
    job.phases = view_matrix(phases, "phases", train_count, unit_count, READ)
    job.spikes = view_matrix(out, "out", train_count * step_count, unit_count, WRITE)
    job.step_count = step_count
    job.rate = rate
    job.max_spikes = max_spikes
    cdef double work = <double>job.spikes.row_count * unit_count * 2 * LOAD_COST
    launch_job(run_spike_encoding_job, &job, sizeof(job), work)


def simulate_lif(
    currents, *, Py_ssize_t step_count, float decay, float threshold, int refractory_steps
):
    cdef LifJob job
    job.currents = view_matrix(currents, "currents", ANY_SIZE, ANY_SIZE, WRITE)
    cdef Py_ssize_t row_count = job.currents.row_count
    if not 0 < step_count < 2 ** 24 or row_count % step_count:
        raise ValueError(
            f"step_count must be in [1, 2**24) and divide len(currents)={row_count}, "
            f"got {step_count}"
        )
    job.step_count = step_count
    job.decay = decay
    job.threshold = threshold
    job.refractory_steps = refractory_steps
    launch_job(
        run_lif_job, &job, sizeof(job),
        <double>row_count * job.currents.column_count * 4 * LOAD_COST,
    )
