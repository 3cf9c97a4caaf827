"""Runs a job on the OpenMP thread pool.

A kernel consists of a job struct, which holds its arguments, and a worker function, which does one
thread's part of the job. In the structs, IN marks what the worker reads, OUT what it overwrites,
and INOUT what it updates. Shapes count floats for a MatrixView, and vectors for a `vec*`.
"""

from cython.parallel cimport parallel

from runtime.partition cimport ThreadSlot
from runtime.simd cimport FLUSH_DENORMALS_MODE, get_float_mode, set_float_mode
from runtime.thread_count cimport choose_thread_count, read_clock, record_launch

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #define wait_at_barrier() _Pragma("omp barrier")
    #define stop_idle_threads() omp_pause_resource_all(omp_pause_soft)
    #else
    #define HAS_OPENMP 0
    #define wait_at_barrier()
    #define stop_idle_threads()
    #define omp_get_num_threads() 1
    #define omp_get_thread_num() 0
    #endif
    """
    bint HAS_OPENMP
    void wait_at_barrier()
    void stop_idle_threads()
    int omp_get_num_threads()
    int omp_get_thread_num()

# Work is estimated in multiply-adds.
cdef enum:
    LOAD_COST = 4  # of loading one value from memory
    EPILOGUE_COST = 24  # of one activation and one random draw
    MIN_WORK_PER_THREAD = 150000  # amortizes the start of one more thread
    MIN_WORK_TO_RELEASE_GIL = 30000  # less takes about as long as releasing the GIL


cdef struct LaunchStatus:
    bint is_out_of_memory
    double busy_seconds  # of thread 0


# Returns False if it could not allocate its scratch buffer.
ctypedef bint (*Worker)(const void* job, ThreadSlot thread) noexcept nogil


cdef inline void call_worker(
    Worker worker, const void* job, ThreadSlot thread, LaunchStatus* status
) noexcept nogil:
    # volatile prevents inlining, so serial and parallel launches execute the same instructions.
    cdef volatile Worker indirect_worker = worker
    cdef bint is_timed = thread.index == 0 and thread.count > 1
    cdef double start_time = read_clock() if is_timed else 0
    if thread.index < thread.count and not indirect_worker(job, thread):
        status.is_out_of_memory = True
    if is_timed:
        status.busy_seconds += read_clock() - start_time


cdef inline void run_thread(
    Worker worker, Worker reducer, const void* job, ThreadSlot thread, LaunchStatus* status
) noexcept nogil:
    cdef unsigned int caller_mode = get_float_mode()
    set_float_mode(FLUSH_DENORMALS_MODE)  # denormals would make late epochs many times slower
    call_worker(worker, job, thread, status)
    if reducer != NULL:
        if thread.count > 1:
            wait_at_barrier()
        call_worker(reducer, job, thread, status)
    set_float_mode(caller_mode)


cdef inline int launch_with_reduction(
    Worker worker, Worker reducer, const void* job, double work
) except -1:
    """Run `worker`, and after a barrier `reducer`, on as many threads as `work` amortizes."""
    cdef LaunchStatus status = LaunchStatus(is_out_of_memory=False, busy_seconds=0)
    cdef double start_time = 0
    cdef double end_time
    cdef int pool_size = 1
    cdef int active_count
    if work >= 2 * MIN_WORK_PER_THREAD:
        start_time = read_clock()
        pool_size = choose_thread_count(start_time)

    if work < MIN_WORK_TO_RELEASE_GIL:
        run_thread(worker, reducer, job, ThreadSlot(0, 1), &status)
    elif pool_size == 1:
        with nogil:
            run_thread(worker, reducer, job, ThreadSlot(0, 1), &status)
    else:
        active_count = <int>min(pool_size, work / MIN_WORK_PER_THREAD)
        with nogil:
            # The whole pool starts, because libgomp destroys threads that a region leaves out.
            with parallel(num_threads=pool_size):
                run_thread(
                    worker,
                    reducer,
                    job,
                    ThreadSlot(omp_get_thread_num(), min(active_count, omp_get_num_threads())),
                    &status,
                )
            end_time = read_clock()  # before reacquiring the GIL, which is not a stall
        record_launch(pool_size, start_time, end_time, status.busy_seconds)
    if status.is_out_of_memory:
        raise MemoryError("cannot allocate a kernel's scratch buffer")
    return 0
