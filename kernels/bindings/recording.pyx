"""Launching of kernels, which a `Recording` may capture, and the replay of that recording."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy

from runtime.parallel cimport Worker, launch_with_reduction
from runtime.partition cimport MIN_ROWS_PER_THREAD, ThreadSlot
from runtime.replay cimport (
    ARRAY_OPERATION, KERNEL, MAX_UFUNC_OPERANDS, PYTHON_CALL, CopyJob, FusedJob, InnerLoop, Node,
    UfuncJob, run_copy_job, run_fused_job, run_ufunc_job,
)
from sampling.rng cimport derive_call_key

from functools import partial

cdef extern from *:
    """
    static _Thread_local PyObject* active_recording;
    """
    PyObject* active_recording  # borrowed; NULL outside of `Recording.capture`

cdef enum:
    KEY_VARIANT_BITS = 16  # callers may derive a key from another by flipping this many low bits
    MAX_LIGHT_ROW_WORK = 16384  # per node: such weights leave room for rows in the L1 cache
    LIGHT_ROWS_PER_BLOCK = 64
    HEAVY_ROWS_PER_BLOCK = 208

# Stored transposes are valid within one generation. A replay changes weights without a binding,
# so it starts a new one, as does a capture, which must record each transposition that it needs.
cdef Py_ssize_t transpose_generation = 1


# The location of a random key in a recorded job.
cdef struct KeySlot:
    uint64_t* address
    uint64_t counter_offset  # from the counter before the iteration
    uint64_t flipped_bits


cdef int launch_node(Node node, size_t job_size) except -1:
    launch_with_reduction(node.worker, node.reducer, node.job, node.work)
    if active_recording != NULL:
        (<Recording>active_recording).add_node(node, job_size)
    return 0


cdef int launch_stages(
    Worker worker, Worker reducer, const void* job, size_t job_size, double work
) except -1:
    """Run `worker` and then `reducer`. `work` is in multiply-adds."""
    return launch_node(Node(KERNEL, worker, reducer, <void*>job, work, NULL, 0), job_size)


cdef int launch_job(Worker worker, const void* job, size_t job_size, double work) except -1:
    return launch_stages(worker, NULL, job, job_size, work)


cdef int launch_by_rows(
    Worker worker, const void* job, size_t job_size, double work, Py_ssize_t row_count
) except -1:
    """`launch_job` for a worker that is also a `Node.row_worker`."""
    return launch_node(Node(KERNEL, worker, NULL, <void*>job, work, worker, row_count), job_size)


cdef int retain_if_recording(owner) except -1:
    """Keep `owner` alive with the active recording, whose jobs point to its memory."""
    if active_recording != NULL:
        (<Recording>active_recording).owners.append(owner)
    return 0


cdef inline void prevent_replay() noexcept:
    """Mark the active recording as invalid, because Python receives a computed value."""
    if active_recording != NULL:
        (<Recording>active_recording).is_replayable = False


cdef object wrap_result(cnp.ndarray array):
    """Return a new `array` as a type whose operations the active recording captures."""
    if active_recording == NULL:
        return array
    retain_if_recording(array)
    return array.view((<Recording>active_recording).array_type)


cdef vec* get_launch_scratch(Py_ssize_t vector_count) except NULL:
    """Return memory for all workers of one launch. The shared buffer may move between replays."""
    if active_recording == NULL:
        return get_shared_scratch(vector_count)
    cdef cnp.ndarray buffer = np.empty(vector_count * LANES + CACHE_LINE_FLOATS, np.float32)
    retain_if_recording(buffer)
    return <vec*>align_to_cache_line(cnp.PyArray_DATA(buffer))


cdef CopyJob plan_copy(cnp.ndarray out, cnp.ndarray source) except *:
    """`out` has contiguous rows and at most 2 dimensions. `source` has the same, or is None."""
    cdef bint is_matrix = cnp.PyArray_NDIM(out) == 2
    cdef CopyJob job = CopyJob(NULL, cnp.PyArray_BYTES(out), 1, cnp.PyArray_NBYTES(out), 0, 0)
    if source is not None:
        job.source = cnp.PyArray_BYTES(source)
    if is_matrix and not (
        cnp.PyArray_IS_C_CONTIGUOUS(out) and (source is None or cnp.PyArray_IS_C_CONTIGUOUS(source))
    ):
        job.row_count = cnp.PyArray_DIM(out, 0)
        job.row_bytes //= max(job.row_count, 1)
        job.out_stride = cnp.PyArray_STRIDE(out, 0)
        job.source_stride = 0 if source is None else cnp.PyArray_STRIDE(source, 0)
    return job


cdef bint has_contiguous_rows(cnp.ndarray array) noexcept:
    cdef int ndim = cnp.PyArray_NDIM(array)
    return ndim == 0 or ndim <= 2 and (
        cnp.PyArray_DIM(array, ndim - 1) == 1
        or cnp.PyArray_STRIDE(array, ndim - 1) == cnp.PyArray_ITEMSIZE(array)
    )


def get_active_recording():
    return None if active_recording == NULL else <object>active_recording


@cython.final
@cython.auto_pickle(False)
cdef class Recording:
    cdef Node* nodes
    cdef Py_ssize_t node_count
    cdef KeySlot* key_slots
    cdef Py_ssize_t key_slot_count
    cdef list job_sizes
    cdef list owners
    cdef tuple arguments
    cdef object array_type
    cdef object rng
    cdef uint64_t key_count  # per iteration
    cdef public bint is_replayable

    def __cinit__(self, array_type, rng):
        self.array_type = array_type
        self.rng = rng
        self.job_sizes = []
        self.owners = []

    def __dealloc__(self):
        PyMem_Free(self.nodes)
        PyMem_Free(self.key_slots)

    def capture(self, function, tuple arguments):
        global active_recording, transpose_generation
        if self.arguments is not None or active_recording != NULL:
            raise RuntimeError("capture() must be called once, and not during another capture")
        first_counter = self.rng.counter
        self.arguments = arguments
        self.owners.append(function)
        self.is_replayable = True
        transpose_generation += 1
        active_recording = <PyObject*>self
        set_retained_arrays(<PyObject*>self.owners)
        try:
            function(*arguments)
        finally:
            active_recording = NULL
            set_retained_arrays(NULL)
        self.key_count = self.rng.counter - first_counter
        self.locate_keys(self.rng.seed, first_counter)

    def add_call(self, call):
        self.owners.append(call)
        self.add_node(Node(PYTHON_CALL, NULL, NULL, <void*>call, 0, NULL, 0), 0)

    def add_copy(self, cnp.ndarray out not None, cnp.ndarray source):
        cdef CopyJob job
        if source is None:
            is_plain_copy = has_contiguous_rows(out)
        else:
            is_plain_copy = (
                has_contiguous_rows(out)
                and has_contiguous_rows(source)
                and cnp.PyArray_SAMESHAPE(out, source)
                and out.dtype == source.dtype
                and not np.may_share_memory(out, source)
            )
        if not is_plain_copy:
            self.add_call(partial(out.__setitem__, ..., 0 if source is None else source))
            return
        job = plan_copy(out, source)
        self.owners.append((out, source))
        self.add_node(Node(ARRAY_OPERATION, run_copy_job, NULL, &job, 0, NULL, 0), sizeof(job))

    def add_ufunc(self, cnp.ufunc ufunc not None, list operands not None):
        signature = "f" * ufunc.nin + "->f"
        cdef int loop_index = (<object>ufunc).types.index(signature)
        cdef int inner_axis = len(operands[0][0]) >= len(operands[0])
        cdef UfuncJob job
        cdef cnp.ndarray operand
        cdef int index
        if len(operands) != ufunc.nargs or ufunc.nargs > MAX_UFUNC_OPERANDS:
            raise ValueError(f"{ufunc} cannot be recorded with {len(operands)} operands")
        for index in range(MAX_UFUNC_OPERANDS):
            operand = operands[min(index, ufunc.nin)]
            check_array(operand, "operand", cnp.NPY_FLOAT32, READ)
            if cnp.PyArray_NDIM(operand) != 2 or not cnp.PyArray_SAMESHAPE(operand, operands[0]):
                raise ValueError("operands must be matrices of the same shape")
            job.operands[index] = cnp.PyArray_BYTES(operand)
            job.inner_strides[index] = cnp.PyArray_STRIDE(operand, inner_axis)
            job.outer_strides[index] = cnp.PyArray_STRIDE(operand, 1 - inner_axis)
        job.inner_count = cnp.PyArray_DIM(operand, inner_axis)
        job.outer_count = cnp.PyArray_DIM(operand, 1 - inner_axis)
        job.inner_loop = <InnerLoop><void*>ufunc.functions[loop_index]
        job.loop_data = NULL if ufunc.data == NULL else ufunc.data[loop_index]
        self.owners.append(operands)
        self.add_node(Node(ARRAY_OPERATION, run_ufunc_job, NULL, &job, 0, NULL, 0), sizeof(job))

    cdef int add_node(self, Node node, size_t job_size) except -1:
        """Append `node`, with a copy of its job."""
        cdef void* nodes = PyMem_Realloc(self.nodes, (self.node_count + 1) * sizeof(Node))
        if nodes == NULL:
            raise MemoryError(f"cannot allocate a recording of {self.node_count + 1} nodes")
        self.nodes = <Node*>nodes
        cdef bytearray job_copy = bytearray(job_size)
        if job_size:
            node.job = memcpy(<char*>job_copy, node.job, job_size)
        self.owners.append(job_copy)
        self.job_sizes.append(job_size)
        self.nodes[self.node_count] = node
        self.node_count += 1
        return 0

    cdef int locate_keys(self, uint64_t seed, uint64_t first_counter) except -1:
        """Find the captured keys in the jobs. As 64-bit hashes, their values identify them."""
        cdef dict offsets = {}
        cdef set used_offsets = set()
        cdef uint64_t offset, key
        cdef uint64_t* words
        cdef Py_ssize_t node, index
        cdef void* slots
        for offset in range(1, self.key_count + 1):
            offsets[derive_call_key(seed, first_counter + offset) >> KEY_VARIANT_BITS] = offset
        for node in range(self.node_count if offsets else 0):
            words = <uint64_t*>self.nodes[node].job
            for index in range(self.job_sizes[node] // sizeof(uint64_t)):
                offset = offsets.get(words[index] >> KEY_VARIANT_BITS, 0)
                if not offset:
                    continue
                slots = PyMem_Realloc(self.key_slots, (self.key_slot_count + 1) * sizeof(KeySlot))
                if slots == NULL:
                    raise MemoryError("cannot allocate the keys of a recording")
                key = derive_call_key(seed, first_counter + offset)
                self.key_slots = <KeySlot*>slots
                self.key_slots[self.key_slot_count] = KeySlot(
                    words + index, offset, words[index] ^ key
                )
                self.key_slot_count += 1
                used_offsets.add(offset)
        if len(used_offsets) < len(offsets):  # Python code has used a key
            self.is_replayable = False
        return 0

    def replay(self, Py_ssize_t count, tuple sequences, ThreadAutotuner autotuner=None):
        global transpose_generation
        if not self.is_replayable:
            raise RuntimeError("this recording is not replayable")
        cdef Py_ssize_t argument_count = len(self.arguments)
        cdef bytearray copy_storage = bytearray((argument_count + 1) * sizeof(CopyJob))
        cdef CopyJob* copies = <CopyJob*><char*>copy_storage
        cdef cnp.ndarray buffer, item
        cdef Py_ssize_t index, _
        if count < 1:
            return
        for index, (buffer, sequence) in enumerate(zip(self.arguments, sequences, strict=True)):
            item = sequence[0, ...]
            if not (
                len(sequence) >= count
                and cnp.PyArray_SAMESHAPE(item, buffer)
                and item.dtype == buffer.dtype
                and has_contiguous_rows(item)
                and has_contiguous_rows(buffer)
            ):
                raise ValueError(
                    f"sequences[{index}] must have {count} items with contiguous rows, of shape "
                    f"{(<object>buffer).shape} and dtype {buffer.dtype}"
                )
            copies[index] = plan_copy(buffer, item)

        cdef uint64_t seed = self.rng.seed
        cdef uint64_t counter = self.rng.counter
        cdef KeySlot slot
        try:
            for _ in range(count):
                if autotuner is not None:
                    autotuner.record_step()
                for index in range(argument_count):
                    run_copy_job(&copies[index], ThreadSlot(0, 1))
                    copies[index].source += cnp.PyArray_STRIDE(<cnp.ndarray>sequences[index], 0)
                for index in range(self.key_slot_count):
                    slot = self.key_slots[index]
                    slot.address[0] = (
                        derive_call_key(seed, counter + slot.counter_offset) ^ slot.flipped_bits
                    )
                self.run_nodes()
                counter += self.key_count
                PyErr_CheckSignals()
        finally:
            self.rng.counter = counter
            transpose_generation += 1

    cdef int run_nodes(self) except -1:
        cdef Py_ssize_t min_fused_rows = MIN_ROWS_PER_THREAD * get_thread_limit()
        cdef const Node* node = self.nodes
        cdef const Node* end = self.nodes + self.node_count
        while node < end:
            if node.kind == PYTHON_CALL:
                (<object>node.job)()
            elif node.kind == ARRAY_OPERATION:
                node.worker(node.job, ThreadSlot(0, 1))
            elif node.row_count >= min_fused_rows:
                node += launch_fused_nodes(node, end) - 1
            else:  # with few rows, threads must split the weights instead
                launch_with_reduction(node.worker, node.reducer, node.job, node.work)
            node += 1
        return 0


cdef Py_ssize_t launch_fused_nodes(const Node* first, const Node* end) except -1:
    """Run the nodes from `first` on that have its row count, and return their number."""
    cdef FusedJob job = FusedJob(first, 0, LIGHT_ROWS_PER_BLOCK)
    cdef const Node* node = first
    cdef double work = 0
    while node < end and node.row_count == first.row_count:
        work += node.work
        if node.work > MAX_LIGHT_ROW_WORK * node.row_count:
            job.rows_per_block = HEAVY_ROWS_PER_BLOCK
        node += 1
    job.node_count = node - first
    launch_with_reduction(run_fused_job, NULL, &job, work)
    return job.node_count
