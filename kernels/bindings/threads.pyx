"""Bindings for the thread count and the thread pool."""

from runtime.parallel cimport stop_idle_threads
from runtime.thread_count cimport (
    AutotuneState, advance_autotune_state, omp_set_num_threads, read_clock,
    reset_autotune_state, swap_autotuned_limit,
)


def get_thread_count():
    return get_thread_limit()


def set_thread_count(int thread_count):
    omp_set_num_threads(max(thread_count, 1))


def release_thread_pool():
    stop_idle_threads()


@cython.final
@cython.auto_pickle(False)
cdef class ThreadAutotuner:
    cdef AutotuneState state
    cdef object clock
    cdef int outer_thread_limit  # of an enclosing autotuner, or 0
    cdef bint is_active

    def __init__(self, *, clock=None):
        self.clock = clock

    def __enter__(self):
        if self.is_active:
            raise RuntimeError("ThreadAutotuner is not reentrant")
        reset_autotune_state(&self.state)
        self.outer_thread_limit = swap_autotuned_limit(self.state.preferred_thread_count)
        self.is_active = True
        return self

    def __exit__(self, *exception_info):
        swap_autotuned_limit(self.outer_thread_limit)
        self.is_active = False

    cpdef record_step(self):
        if not self.is_active:
            raise RuntimeError("record_step() must be called inside `with ThreadAutotuner()`")
        cdef double time = read_clock() if self.clock is None else self.clock()
        advance_autotune_state(&self.state, time)
