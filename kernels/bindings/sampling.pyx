"""Bindings for the epilogue, and for the kernels that sample or marginalize units."""

from cpython.tuple cimport PyTuple_GET_ITEM

from sampling.categorical cimport CategoricalJob, run_categorical_job
from sampling.epilogue cimport (
    RELU, SOFTPLUS, UNITS_PER_SEGMENT, Activation, EpilogueArgs, EpilogueJob, Noise,
    get_activation_names, get_noise_names, run_epilogue_job,
)
from sampling.log_partition cimport LogPartitionJob, run_log_partition_job
from sampling.probabilistic_pooling cimport PoolingJob, run_pooling_job

cdef tuple ACTIVATION_NAMES = get_activation_names()
cdef tuple NOISE_NAMES = get_noise_names()
cdef tuple NO_CONDITIONING = (None, None, None, None)


def derive_key(uint64_t seed, uint64_t counter):
    return derive_call_key(seed, counter)


cdef int find_choice(tuple choices, value, str name) except -1:
    """Return the index of `value` in `choices`."""
    cdef int index
    # String literals are interned, so comparing pointers usually suffices.
    for index in range(len(choices)):
        if PyTuple_GET_ITEM(choices, index) == <PyObject*>value:
            return index
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return choices.index(value)


cdef Activation parse_activation(epilogue) except *:
    activation = check_tuple(epilogue, "epilogue", 3)[0]
    return <Activation>find_choice(ACTIVATION_NAMES, activation, "activation")


cdef int parse_epilogue(
    EpilogueArgs* args, epilogue, Py_ssize_t row_count, Py_ssize_t unit_count, bias, mean, sample,
    uint64_t key, forward_output, conditioning,
) except -1:
    """Validate the arguments of `apply_epilogue` for outputs of shape (row_count, unit_count).

    args : OUT. Returning a struct of this size would copy it several times in each call.
    """
    activation, noise, keep_probability = check_tuple(epilogue, "epilogue", 3)
    args.activation = <Activation>find_choice(ACTIVATION_NAMES, activation, "activation")
    args.noise = <Noise>find_choice(NOISE_NAMES, noise, "noise")
    args.keep_probability = keep_probability
    args.key = key

    if cnp.PyArray_Check(bias) and cnp.PyArray_NDIM(bias) == 2:
        args.bias = view_matrix(bias, "bias", row_count, unit_count, READ)
    else:
        args.bias = MatrixView(
            data=view_floats(bias, "bias", unit_count, READ),
            row_count=row_count,
            column_count=unit_count,
            row_stride=0,
        )
    args.mean = view_optional_matrix(mean, "mean", row_count, unit_count, WRITE)
    args.sample = view_optional_matrix(sample, "sample", row_count, unit_count, WRITE)
    args.forward_output = view_optional_matrix(
        forward_output, "forward_output", row_count, unit_count, READ
    )
    if forward_output is not None and args.activation == SOFTPLUS:
        raise ValueError("forward_output is not supported with activation='softplus'")

    if conditioning is None:
        conditioning = NO_CONDITIONING
    clamp, betas, base_bias, row_seeds = check_tuple(conditioning, "conditioning", 4)
    args.clamp = view_optional_matrix(clamp, "clamp", row_count, unit_count, READ)
    args.betas = view_floats(betas, "betas", row_count, READ)
    args.base_bias = view_floats(base_bias, "base_bias", unit_count, READ)
    args.row_seeds = <uint64_t*>view_vector(row_seeds, "row_seeds", cnp.NPY_UINT64, row_count, READ)
    return 0


def apply_epilogue(
    preactivations, epilogue, *, bias=None, mean=None, sample=None, uint64_t key=0,
    forward_output=None, conditioning=None,
):
    cdef EpilogueJob job
    job.preactivations = view_matrix(preactivations, "preactivations", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    parse_epilogue(
        &job.epilogue, epilogue, row_count, unit_count, bias, mean, sample, key, forward_output,
        conditioning,
    )
    cdef double work = <double>row_count * unit_count * EPILOGUE_COST
    if unit_count <= UNITS_PER_SEGMENT:
        launch_by_rows(run_epilogue_job, &job, sizeof(job), work, row_count)
    else:
        launch_job(run_epilogue_job, &job, sizeof(job), work)


def apply_elementwise(values, epilogue, uint64_t key=0):
    cdef cnp.ndarray inputs = require_float32_rows(values)
    if not cnp.PyArray_IS_C_CONTIGUOUS(inputs):
        inputs = copy_as_float32(inputs)
    retain_if_recording(inputs)
    cdef cnp.ndarray samples = cnp.PyArray_EMPTY(
        cnp.PyArray_NDIM(inputs), cnp.PyArray_DIMS(inputs), cnp.NPY_FLOAT32, 0
    )
    cdef Py_ssize_t size = cnp.PyArray_SIZE(inputs)
    cdef EpilogueJob job  # treats the array as a single row
    job.preactivations = MatrixView(<float*>cnp.PyArray_DATA(inputs), 1, size, 0)
    parse_epilogue(
        &job.epilogue, epilogue, 1, size, bias=None, mean=None, sample=None, key=key,
        forward_output=None, conditioning=None,
    )
    job.epilogue.sample.data = <float*>cnp.PyArray_DATA(samples)
    launch_job(run_epilogue_job, &job, sizeof(job), <double>size * EPILOGUE_COST)
    return wrap_result(samples)


def compute_log_partition(preactivations, epilogue, *, bias=None, conditioning=None):
    cdef LogPartitionJob job
    job.preactivations = view_matrix(preactivations, "preactivations", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    parse_epilogue(
        &job.epilogue, epilogue, row_count, unit_count, bias, mean=None, sample=None, key=0,
        forward_output=None, conditioning=conditioning,
    )
    if job.epilogue.activation in (RELU, SOFTPLUS):
        raise ValueError(f"units with activation={epilogue[0]!r} have no energy function")
    cdef cnp.ndarray log_partitions = np.empty(row_count)
    job.log_partitions = <double*>cnp.PyArray_DATA(log_partitions)
    launch_job(
        run_log_partition_job, &job, sizeof(job), <double>row_count * unit_count * EPILOGUE_COST
    )
    return wrap_result(log_partitions)


def sample_categorical(
    preactivations, group_ends, *, bias=None, mean=None, sample=None, uint64_t key=0,
    conditioning=None, log_partitions=None,
):
    cdef CategoricalJob job
    job.preactivations = view_matrix(preactivations, "preactivations", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    parse_epilogue(
        &job.epilogue, IDENTITY, row_count, unit_count, bias, mean, sample, key,
        forward_output=None, conditioning=conditioning,
    )
    job.log_partitions = view_doubles(log_partitions, "log_partitions", row_count, WRITE)
    job.group_count = len(group_ends)
    job.group_ends = view_indices(group_ends, "group_ends", job.group_count, unit_count + 1)

    cdef Py_ssize_t previous_end = 0
    cdef Py_ssize_t group
    for group in range(job.group_count):
        if job.group_ends[group] <= previous_end:
            raise ValueError(f"group_ends must be positive and increasing, got {group_ends}")
        previous_end = job.group_ends[group]
    if job.group_count == 0 or previous_end != unit_count:
        raise ValueError(f"group_ends must end at the unit count {unit_count}, got {group_ends}")
    launch_job(
        run_categorical_job, &job, sizeof(job), <double>row_count * unit_count * 2 * EPILOGUE_COST
    )


def sample_pooled(
    preactivations, Py_ssize_t pool_size, Py_ssize_t filter_count, *, mean=None, sample=None,
    uint64_t key=0, conditioning=None, log_partitions=None,
):
    cdef PoolingJob job
    job.preactivations = view_matrix(preactivations, "preactivations", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    cdef bint is_in_range = 0 < pool_size <= unit_count and 0 < filter_count <= unit_count
    if not is_in_range or unit_count % (pool_size * filter_count):
        raise ValueError(
            f"pool_size={pool_size} and filter_count={filter_count} must be positive, "
            f"and their product must divide the unit count {unit_count}"
        )
    job.pool_size = pool_size
    job.filter_count = filter_count
    parse_epilogue(
        &job.epilogue, IDENTITY, row_count, unit_count, bias=None, mean=mean, sample=sample,
        key=key, forward_output=None, conditioning=conditioning,
    )
    job.log_partitions = view_doubles(log_partitions, "log_partitions", row_count, WRITE)
    launch_job(run_pooling_job, &job, sizeof(job), <double>row_count * unit_count * EPILOGUE_COST)
