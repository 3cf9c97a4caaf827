"""An ordered parallel map with bounded memory, which overlaps parsing with its consumer."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from dbnpipe.backend.cpu import get_thread_count

MAX_THREAD_COUNT = 8  # each thread holds one item and its result


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` in order, computing at most one result per thread in advance.

    If `function` raises or the generator is closed, queued calls are canceled and the threads
    are joined.
    """
    thread_count = min(get_thread_count(), MAX_THREAD_COUNT)
    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from executor.map(function, items, buffersize=thread_count)
    finally:
        executor.shutdown(cancel_futures=True)
