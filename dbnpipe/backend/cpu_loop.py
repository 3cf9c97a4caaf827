"""The `Loop` of the CPU: one iteration is recorded, and compiled code replays it."""

from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .array_tracing import TracedArray
from .extension import core
from .protocol import KeySource

MIN_RECORDED_ITERATIONS = 40  # a recording takes about as long as the Python code of this many


class CpuLoop:
    """The result of `Backend.create_loop`. A function that cannot be replayed runs from Python.

    Attributes
    ----------
    recording : Recording or None
        Set once the loop has been long enough, if `function` can be replayed.
    """

    def __init__(
        self,
        function: Callable[..., None],
        rng: KeySource,
        group_size: int = 16,
        autotuner: core.ThreadAutotuner | None = None,
    ) -> None:
        self.function = function
        self.rng = rng
        self.autotuner = autotuner
        self.recording: core.Recording | None = None
        self._iteration_count = 0
        self._traced_function: Callable[..., None] | None = None
        self._is_recordable = True

    def __call__(self, count: int, *sequences: NDArray[Any]) -> None:
        is_long = self._iteration_count + count >= MIN_RECORDED_ITERATIONS
        may_record = is_long and core.get_active_recording() is None
        index = 0
        while index < count and self.recording is None:
            if self.autotuner is not None:
                self.autotuner.record_step()
            items = [sequence[index, ...] for sequence in sequences]
            if may_record and self._is_recordable and self._iteration_count:
                self._capture_iteration(items)
            else:
                self.function(*items)
            self._iteration_count += 1
            index += 1
        if self.recording is not None:
            remaining = tuple(sequence[index:] for sequence in sequences)
            self.recording.replay(count - index, remaining, self.autotuner)

    def _capture_iteration(self, items: list[NDArray[Any]]) -> None:
        """Run one iteration under a capture. The first allocates buffers, so it is discarded."""
        is_first = self._traced_function is None
        if self._traced_function is None:
            try:
                self._traced_function = create_traced_copy(self.function, self.rng)
            except ForeignCodeError:
                self._is_recordable = False
                self.function(*items)
                return
        recording = core.Recording(TracedArray, self.rng)
        recording.capture(self._traced_function, tuple(map(_copy_to_buffer, items)))
        if not is_first and recording.is_replayable:
            self.recording = recording
        self._is_recordable = recording.is_replayable


class ForeignCodeError(Exception):
    """A function refers to code outside this package, which need not be valid for a `Loop`."""


def create_traced_copy(function: Callable[..., None], rng: KeySource) -> Callable[..., None]:
    """Copy `function` and all that it refers to, with each array as a traced view of its memory.

    The copy shares `rng` and the packed matrices, and starts with empty caches.
    """
    copies: dict[int, Any] = {id(rng): rng}
    originals = []  # keeps their ids unique

    def get_copy(value: Any) -> Any:
        if id(value) not in copies:
            originals.append(value)
            copies[id(value)] = create_copy(value)
        return copies[id(value)]

    def create_copy(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.view(TracedArray)
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(get_copy, value))
        if isinstance(value, dict):
            return {key: get_copy(item) for key, item in value.items()}
        if isinstance(value, partial):
            return partial(get_copy(value.func), *get_copy(value.args), **get_copy(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, get_copy(value.__self__))
        if hasattr(value, "cache_info"):
            return cache(get_copy(value.__wrapped__))
        if _is_immutable(value):
            return value
        module_name = (
            value.__module__ if isinstance(value, FunctionType) else type(value).__module__
        )
        if value is not function and not (module_name or "").startswith("dbnpipe."):
            raise ForeignCodeError(repr(value))
        if isinstance(value, FunctionType):
            cells = [CellType(get_copy(cell.cell_contents)) for cell in value.__closure__ or ()]
            closure = FunctionType(value.__code__, value.__globals__, closure=tuple(cells))
            closure.__defaults__ = get_copy(value.__defaults__)
            closure.__kwdefaults__ = get_copy(value.__kwdefaults__)
            return closure
        if module_name.startswith(("dbnpipe.backend.", "dbnpipe.settings.")):  # no traced state
            return value
        instance = copies[id(value)] = object.__new__(type(value))  # it may refer to itself
        for name in getattr(value, "__slots__", None) or list(vars(value)):
            object.__setattr__(instance, name, get_copy(getattr(value, name)))
        return instance

    traced_function: Callable[..., None] = get_copy(function)
    return traced_function


def _is_immutable(value: object) -> bool:
    return value is None or isinstance(
        value,
        int | float | str | slice | range | np.generic | type | ModuleType | BuiltinFunctionType,
    )


def _copy_to_buffer(item: NDArray[Any]) -> TracedArray:
    is_matrix = item.ndim == 2 and item.dtype == np.float32
    buffer = core.allocate_aligned(*item.shape) if is_matrix else np.empty(item.shape, item.dtype)
    buffer[...] = item
    return buffer.view(TracedArray)
