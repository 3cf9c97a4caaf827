"""How far a captured kernel may run ahead of the earlier ones, from the memory that each accesses.

With programmatic dependent launch, a kernel starts while its predecessor runs, and chooses when to
wait for it. Every kernel waits before it exits, so one wait covers all earlier kernels.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch

type AddressRanges = list[tuple[int, int]]


class Readiness(IntEnum):
    """What a kernel may access before it waits."""

    NOTHING = 0
    WEIGHTS = 1
    EVERYTHING = 2


class Accesses(NamedTuple):
    """All memory of a kernel, as tensors in nested tuples. It reads `weights` first."""

    weights: object
    inputs: object
    outputs: object


@dataclass
class AccessTracker:
    """The accesses of the kernels that may still be running when the next one starts.

    Attributes
    ----------
    get_last_operation : callable
        Identifies the latest captured operation, which reveals those of other libraries.
    """

    get_last_operation: Callable[[], Hashable]
    _last_declared_operation: Hashable = field(default_factory=object)
    _read_ranges: AddressRanges = field(default_factory=list)
    _written_ranges: AddressRanges = field(default_factory=list)

    @contextmanager
    def schedule_kernel(self, accesses: Accesses) -> Iterator[Readiness]:
        """Yield the readiness of the kernel that the block launches."""
        weights, inputs, outputs = map(_list_address_ranges, accesses)
        is_tracked = self.get_last_operation() == self._last_declared_operation
        written_ranges = self._written_ranges
        if not is_tracked or _has_overlap(weights, written_ranges):
            readiness = Readiness.NOTHING
        elif _has_overlap(inputs + outputs, written_ranges) or _has_overlap(
            outputs, self._read_ranges
        ):
            readiness = Readiness.WEIGHTS
        else:
            readiness = Readiness.EVERYTHING
        if readiness != Readiness.EVERYTHING:  # the next kernel starts only after this one's wait
            self._read_ranges = []
            self._written_ranges = []
        self._read_ranges += weights + inputs
        self._written_ranges += outputs
        yield readiness
        self._last_declared_operation = self.get_last_operation()


_active_tracker: ContextVar[AccessTracker | None] = ContextVar("active_tracker", default=None)
get_active_tracker = _active_tracker.get


@contextmanager
def track_accesses(get_last_operation: Callable[[], Hashable]) -> Iterator[None]:
    """Let the kernels that the block captures overlap. See `AccessTracker`."""
    token = _active_tracker.set(AccessTracker(get_last_operation))
    try:
        yield
    finally:
        _active_tracker.reset(token)


def _list_address_ranges(value: object) -> AddressRanges:
    if isinstance(value, tuple | list):
        return [pair for item in value for pair in _list_address_ranges(item)]
    if not isinstance(value, torch.Tensor):
        return []
    axes = zip(value.shape, value.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in axes)
    return [(value.data_ptr(), value.data_ptr() + (last_offset + 1) * value.itemsize)]


def _has_overlap(first: Iterable[tuple[int, int]], second: Sequence[tuple[int, int]]) -> bool:
    return any(start < end and begin < stop for start, stop in first for begin, end in second)
