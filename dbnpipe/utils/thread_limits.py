"""Temporary limits on the threads of BLAS and of the kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from dbnpipe.backend.cpu import get_thread_count, set_thread_count


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context manager under which BLAS uses one thread.

    With more, the last bits of a result would depend on the thread count, and the BLAS threads
    would busy-wait afterwards, competing with the kernels' threads.
    """
    return _get_controller().limit(limits=1, user_api="blas")


@contextmanager
def limit_kernel_threads(thread_count: int) -> Iterator[None]:
    """Run the calling thread's kernels on at most `thread_count` threads."""
    previous_count = get_thread_count()
    set_thread_count(min(thread_count, previous_count))
    try:
        yield
    finally:
        set_thread_count(previous_count)


@cache  # scanning the loaded libraries takes a millisecond
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()
