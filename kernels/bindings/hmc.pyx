"""Bindings for Hamiltonian Monte Carlo."""

from dynamics.leapfrog cimport LeapfrogJob, run_leapfrog_job
from dynamics.metropolis cimport ChainState, MetropolisJob, run_metropolis_job


def run_leapfrog(
    positions, momenta, gradients, step_size not None, *, float momentum_factor,
    float position_factor, kinetic_energies=None,
):
    cdef LeapfrogJob job
    job.positions = view_matrix(positions, "positions", ANY_SIZE, ANY_SIZE, WRITE)
    cdef Py_ssize_t chain_count = job.positions.row_count
    cdef Py_ssize_t dimension_count = job.positions.column_count
    job.momenta = view_matrix(momenta, "momenta", chain_count, dimension_count, WRITE)
    job.gradients = view_optional_matrix(gradients, "gradients", chain_count, dimension_count, READ)
    job.kinetic_energies = view_floats(kinetic_energies, "kinetic_energies", chain_count, WRITE)
    job.step_size = view_floats(step_size, "step_size", 1, READ)
    job.momentum_factor = momentum_factor
    job.position_factor = position_factor
    job.subtracts_previous = True
    cdef double work = <double>chain_count * dimension_count * 2 * LOAD_COST
    launch_by_rows(run_leapfrog_job, &job, sizeof(job), work, chain_count)


def compute_half_squared_norms(rows):
    # These are the kinetic energies of `rows` as momenta, after a leapfrog step of size 0.
    cdef LeapfrogJob job
    job.momenta = view_matrix(rows, "rows", ANY_SIZE, ANY_SIZE, READ)
    cdef cnp.npy_intp row_count = job.momenta.row_count
    cdef cnp.ndarray half_squared_norms = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT32, 0)
    job.positions = job.momenta
    job.gradients.data = NULL
    job.kinetic_energies = <float*>cnp.PyArray_DATA(half_squared_norms)
    job.step_size = NULL
    job.subtracts_previous = False
    cdef double work = <double>row_count * job.momenta.column_count * LOAD_COST
    launch_by_rows(run_leapfrog_job, &job, sizeof(job), work, row_count)
    return wrap_result(half_squared_norms)


cdef ChainState view_markov_state(
    value, str name, Py_ssize_t chain_count, Py_ssize_t dimension_count, Access access
) except *:
    positions, energies, gradients = check_tuple(value, name, 3)
    if energies is None:
        raise TypeError(f"{name}.energies must be an array of float32, got None")
    cdef ChainState state
    state.positions = view_matrix(positions, "positions", chain_count, dimension_count, access)
    chain_count = state.positions.row_count
    dimension_count = state.positions.column_count
    state.gradients = view_optional_matrix(
        gradients, "gradients", chain_count, dimension_count, access
    )
    state.energies = view_floats(energies, "energies", chain_count, access)
    return state


def accept_proposals(
    current, proposed, kinetic_changes not None, uint64_t key, adaptation_state not None,
    target_acceptance=None,
):
    cdef MetropolisJob job
    job.current = view_markov_state(current, "current", ANY_SIZE, ANY_SIZE, WRITE)
    cdef Py_ssize_t chain_count = job.current.positions.row_count
    job.proposed = view_markov_state(
        proposed, "proposed", chain_count, job.current.positions.column_count, READ
    )
    job.kinetic_changes = view_floats(kinetic_changes, "kinetic_changes", chain_count, READ)
    job.key = key
    job.adaptation_state = view_floats(adaptation_state, "adaptation_state", 3, WRITE)
    job.target_acceptance = target_acceptance or 0
    launch_job(run_metropolis_job, &job, sizeof(job), work=0)  # on one thread
