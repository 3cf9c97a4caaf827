"""Distribution of the stages that run concurrently in one store over the machine's GPUs."""

import itertools
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from dbnpipe.backend.devices import count_gpus, explain_out_of_memory, select_gpu
from dbnpipe.store.locks import acquire_lock


@contextmanager
def claim_gpu(store: Path) -> Iterator[None]:
    """Select an idle GPU for the block or, if there is none, one that few stages share.

    This is called in the worker process, so a parent that forks workers never initializes CUDA.
    """
    gpu_count = count_gpus()
    with ExitStack() as locks, explain_out_of_memory():
        if gpu_count > 1:
            select_gpu(_lock_first_free_slot(store, locks) % gpu_count)
        yield


def _lock_first_free_slot(store: Path, locks: ExitStack) -> int:
    for slot in itertools.count():
        with suppress(Timeout):
            name = f"gpu-{socket.gethostname()}-{slot}"
            locks.enter_context(acquire_lock(store, name, blocking=False))
            break
    return slot
