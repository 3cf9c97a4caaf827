"""Recording of a function as a CUDA graph, whose random keys change from replay to replay."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver

from ..protocol import KeySource
from .launch import IS_INTERPRETED
from .overlap import track_accesses
from .rng import DeferredKey, allocate_key_table, fill_key_table

_active_recording: ContextVar[Any] = ContextVar("active_recording", default=None)


class Recording:
    """A function whose first call runs, whose second is captured, and whose others replay.

    If its `key_count` is known, it has no need to run first.

    Attributes
    ----------
    key_count : int or None
        By how much a call advances the counter of `rng`.
    """

    def __init__(
        self,
        function: Callable[[], None],
        rng: KeySource,
        device: torch.device,
        key_count: int | None = None,
    ) -> None:
        self.function = function
        self.rng = rng
        self.device = device
        self.key_count = key_count
        self._replay_graph: Callable[[], None] | None = None

    def __call__(self) -> None:
        rng = self.rng
        initial_counter = rng.counter
        if self.key_count is None:
            self._run_function()
            self.key_count = rng.counter - initial_counter
            return
        if self._replay_graph is None:
            self._key_table = allocate_key_table(self.key_count, self.device)
            self._replay_graph = self._capture_function(self._key_table)
        fill_key_table(self._key_table, rng.seed, initial_counter + 1)
        self._replay_graph()
        rng.counter = initial_counter + self.key_count

    def _run_function(self) -> None:
        token = _active_recording.set(self)
        try:
            self.function()
        finally:
            _active_recording.reset(token)

    def _capture_function(self, key_table: torch.Tensor) -> Callable[[], None]:
        rng = self.rng
        derive_key = rng.derive_key
        first_counter = rng.counter + 1

        def defer_key(seed: int, counter: int) -> Any:
            return DeferredKey(key_table, counter - first_counter)

        def run_with_deferred_keys() -> None:
            rng.counter = first_counter - 1
            rng.derive_key = defer_key
            try:
                self._run_function()
            finally:
                rng.derive_key = derive_key

        return capture_graph(run_with_deferred_keys)


def get_active_recording() -> Recording | None:
    """Return the recording whose function is running, in its first call or under capture."""
    return _active_recording.get()


def capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Capture the device work of `function` without running it, and return its replay function."""
    if IS_INTERPRETED:
        return function
    stream, pool_owner = _get_capture_resources(torch.cuda.current_device())
    return _capture_on_stream(function, stream, pool_owner.pool()).replay


def _capture_on_stream(
    function: Callable[[], object], stream: torch.cuda.Stream, memory_pool: object
) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would also synchronize and empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack:
        if gc.isenabled():  # destroying an earlier graph would invalidate the capture
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.stream(stream))
        graph.capture_begin(memory_pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        with track_accesses(partial(_get_last_nodes, stream)):
            function()
    return graph


def _get_last_nodes(stream: torch.cuda.Stream) -> tuple[int, ...]:
    """Return the handles of the graph nodes on which the next captured operation will depend."""
    _, _, _, _, nodes, *_ = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
    return tuple(map(int, nodes))


@cache
def _get_capture_resources(device_index: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """All graphs share one pool for their temporary arrays, as they replay one at a time.

    PyTorch cannot reuse a pool whose last graph was destroyed, so one graph is kept.
    """
    stream = torch.cuda.Stream()
    return stream, _capture_on_stream(partial(torch.zeros, 1, device="cuda"), stream, None)
