"""The `Loop` of the CUDA back end: each group of iterations is one CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch

from ..protocol import KeySource
from .recording import Recording, get_active_recording


class CudaLoop:
    """The result of `Backend.create_loop`."""

    def __init__(
        self, function: Callable[..., None], rng: KeySource, group_size: int, device: torch.device
    ) -> None:
        self.function = function
        self.rng = rng
        self.group_size = group_size
        self.device = device
        self._buffers: list[torch.Tensor] = []  # a graph reads fixed addresses
        self._recordings: dict[int, Recording] = {}  # by iteration count: the last group is short

    def __call__(self, count: int, *sequences: torch.Tensor) -> None:
        if get_active_recording():  # the enclosing recording includes all iterations
            self._run_iterations(count, *sequences)
            return
        self._buffers = self._buffers or [
            sequence.new_empty((self.group_size, *sequence.shape[1:])) for sequence in sequences
        ]
        start = 0
        while start < count:
            # One iteration suffices to compile the kernels and to count the keys.
            size = min(self.group_size if self._recordings else 1, count - start)
            for buffer, sequence in zip(self._buffers, sequences, strict=True):
                buffer[:size] = sequence[start : start + size]
            if size not in self._recordings:
                self._recordings[size] = self._create_recording(size)
            self._recordings[size]()
            start += size

    def _create_recording(self, size: int) -> Recording:
        """A full group is captured at once. A shorter one may never recur, so it runs first."""
        key_count = None
        if size == self.group_size and self._recordings:
            key_count = size * cast(int, self._recordings[1].key_count)
        run_group = partial(self._run_iterations, size, *self._buffers)
        return Recording(run_group, self.rng, self.device, key_count)

    def _run_iterations(self, count: int, *sequences: torch.Tensor) -> None:
        for index in range(count):
            self.function(*(sequence[index] for sequence in sequences))
