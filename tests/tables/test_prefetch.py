"""Order, bounded read-ahead and thread cleanup of `map_with_prefetch`."""

import itertools
import threading

import pytest

from dbnpipe.tables import prefetch
from dbnpipe.tables.prefetch import MAX_THREAD_COUNT, map_with_prefetch


@pytest.fixture(params=[1, 3, 64])
def thread_count(request, monkeypatch):
    """The size of the thread pool, for several sizes of the back end's pool."""
    monkeypatch.setattr(prefetch, "get_thread_count", lambda: request.param)
    return min(request.param, MAX_THREAD_COUNT)


def test_results_are_ordered_and_read_ahead_is_bounded(thread_count):
    items = itertools.count()
    results = map_with_prefetch(lambda item: item * item, items)
    assert list(itertools.islice(results, 20)) == [item * item for item in range(20)]
    results.close()
    consumed_item_count = next(items)
    assert consumed_item_count == 20 + thread_count


@pytest.mark.usefixtures("thread_count")
def test_close_joins_worker_threads():
    results = map_with_prefetch(lambda _: threading.current_thread(), itertools.count())
    workers = set(itertools.islice(results, 20))
    results.close()
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.usefixtures("thread_count")
def test_exception_propagates_in_order_and_joins_worker_threads():
    workers = set()

    def compute_reciprocal(item):
        workers.add(threading.current_thread())
        return 1 / item

    results = map_with_prefetch(compute_reciprocal, itertools.count(-2))
    assert [next(results), next(results)] == [-0.5, -1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert not any(worker.is_alive() for worker in workers)
