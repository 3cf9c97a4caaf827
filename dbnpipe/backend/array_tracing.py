"""NumPy arrays whose operations join the active CPU recording, as a GPU's join a CUDA graph.

Each operation runs at once, and adds a node that repeats it into the same result array. One that
cannot be repeated so, such as a conversion to a Python number, prevents the replay.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .extension import core

# A replay calls their float32 inner loops directly. They round exactly, so no other choice of loop
# by NumPy could differ.
EXACT_UFUNCS = frozenset(
    [np.add, np.subtract, np.multiply, np.divide, np.negative, np.square, np.sqrt, np.copysign]
)
CONSTANT_FUNCTIONS = frozenset(["arange", "full", "ones", "ones_like", "zeros", "zeros_like"])
# The shapes of their results depend only on the shapes of their arguments.
REPEATABLE_FUNCTIONS = CONSTANT_FUNCTIONS.union(
    ["any", "asarray", "astype", "broadcast_to", "clip", "concatenate", "cumsum", "einsum"],
    ["empty", "empty_like", "fill_diagonal", "hstack", "max", "min", "reshape", "stack", "sum"],
    ["take", "tile", "vstack", "where"],
)
REPEATABLE_METHODS = (
    *("argmax", "astype", "clip", "copy", "mean"),
    *("ravel", "repeat", "reshape", "take"),
)
CONVERSION_METHODS = (
    *("__bool__", "__float__", "__index__", "__int__"),
    *("item", "nonzero", "partition", "searchsorted", "sort", "tobytes", "tolist"),
)


class TracedArray(np.ndarray):
    """An array that records its operations. A scalar result is an array without dimensions."""

    def __array_finalize__(self, source: object) -> None:
        if self.flags.owndata:  # the traced operations return views of plain arrays
            _prevent_replay()

    def __array_ufunc__(  # type: ignore[override]
        self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any
    ) -> Any:
        inputs = _unwrap(inputs)
        keywords = _unwrap(keywords)
        function = getattr(ufunc, method)
        result = function(*inputs, **keywords)
        if method == "at" or ufunc.nout != 1:
            _prevent_replay()
            return result
        out = np.asarray(result)
        keywords.pop("out", None)
        if recording := core.get_active_recording():
            is_elementwise = method == "__call__" and not keywords
            if is_elementwise and (operands := _get_matrix_operands(ufunc, inputs, out)):
                recording.add_ufunc(ufunc, operands)
            else:
                recording.add_call(partial(function, *inputs, out=out, **keywords))
        return out.view(TracedArray)

    def __array_function__(
        self, function: Callable[..., Any], types: object, arguments: Any, keywords: Any
    ) -> Any:
        return trace_function(function, *arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        indices = _unwrap(index if isinstance(index, tuple) else (index,))
        array = _unwrap(self)
        index_arrays = [item for item in indices if isinstance(item, np.ndarray | list)]
        if not index_arrays:  # a trailing ellipsis gives a view even of one element
            return array[indices if ... in indices else (*indices, ...)].view(TracedArray)
        if any(np.asarray(item).dtype == bool for item in index_arrays):
            _prevent_replay()
        return _trace_call(operator.getitem, array, indices)

    def __setitem__(self, index: Any, values: Any) -> None:
        indices = _unwrap(index if isinstance(index, tuple) else (index,))
        array = _unwrap(self)
        values = _unwrap(values)
        array[indices] = values
        if not (recording := core.get_active_recording()):
            return
        if any(isinstance(item, np.ndarray | list) for item in indices):
            recording.add_call(partial(operator.setitem, array, indices, values))
        else:
            out = _unwrap(self[index])
            _record_assignment(recording, out, values)

    def fill(self, value: Any) -> None:
        self[...] = value


class TracedNamespace:
    """The NumPy namespace during a capture: its functions are traced even on plain arrays."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(np, name)
        if isinstance(member, np.ufunc):
            return partial(_PROTOTYPE.__array_ufunc__, member, "__call__")
        if callable(member) and not isinstance(member, type):
            return partial(trace_function, member)
        return member


def trace_function(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function of the NumPy namespace, and record it."""
    arguments = _unwrap(arguments)
    keywords = _unwrap(keywords)
    recording = core.get_active_recording()
    name = function.__name__
    if recording is None or name not in REPEATABLE_FUNCTIONS:
        _prevent_replay()
        return function(*arguments, **keywords)
    if name == "fill_diagonal" or "out" in keywords:
        recording.add_call(partial(function, *arguments, **keywords))
        return _wrap(function(*arguments, **keywords))
    if name in ("empty", "empty_like"):
        return _wrap(function(*arguments, **keywords))
    if name in CONSTANT_FUNCTIONS and not (name == "full" and isinstance(arguments[1], np.ndarray)):
        constant = function(*arguments, **keywords)
        recording.add_copy(constant, constant.copy() if constant.any() else None)
        return _wrap(constant)
    return _trace_call(function, *arguments, **keywords)


def _trace_call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `function` on plain arrays, and record it unless it returns a view of the first."""
    result = np.asarray(function(*arguments, **keywords))
    source = arguments[0]
    recording = core.get_active_recording()
    if recording and not (isinstance(source, np.ndarray) and np.may_share_memory(source, result)):
        if function is np.ndarray.copy or function is np.asarray:
            _record_assignment(recording, result, source)
        else:
            recording.add_call(partial(_call_into, result, function, arguments, keywords))
    return _wrap(result)


def _call_into(
    out: NDArray[Any], function: Callable[..., Any], arguments: Any, keywords: Any
) -> None:
    out[...] = function(*arguments, **keywords)


def _record_assignment(recording: core.Recording, out: NDArray[Any], values: Any) -> None:
    source = values if isinstance(values, np.ndarray) else np.full_like(out, values)
    if source.__array_interface__ == out.__array_interface__:  # as in `array[index] += values`
        return
    if source.ndim <= out.ndim:
        source = np.broadcast_to(source, out.shape)
    recording.add_copy(out, source)


def _get_matrix_operands(
    ufunc: np.ufunc, inputs: tuple[Any, ...], out: NDArray[Any]
) -> list[NDArray[Any]] | None:
    """Return the operands of `Recording.add_ufunc`, or None if NumPy must cast or copy them."""
    if ufunc not in EXACT_UFUNCS or out.ndim > 2 or not out.size:
        return None
    arrays = [
        np.asarray(item, np.float32) if type(item) in (int, float) else np.asarray(item)
        for item in (*inputs, out)
    ]
    if any(array.dtype != np.float32 for array in arrays):
        return None
    for array in arrays:
        if np.may_share_memory(array, out) and array.__array_interface__ != out.__array_interface__:
            return None
    operands = [np.broadcast_to(array, np.atleast_2d(out).shape) for array in arrays]
    if all(operand.flags.c_contiguous or not any(operand.strides) for operand in operands):
        return [operand.reshape(1, -1, copy=False) for operand in operands]
    return operands


def _prevent_replay() -> None:
    if recording := core.get_active_recording():
        recording.is_replayable = False


def _wrap(value: Any) -> Any:
    return value.view(TracedArray) if isinstance(value, np.ndarray) else value


def _unwrap(value: Any) -> Any:
    """Replace each `TracedArray` in nested lists, tuples and dicts by a plain view."""
    if isinstance(value, TracedArray):
        return value.view(np.ndarray)
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    if type(value) is dict:
        return {key: _unwrap(item) for key, item in value.items()}
    return value


def _create_repeatable_method(name: str) -> Callable[..., Any]:
    def call_method(self: TracedArray, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(np.ndarray, name)
        return _trace_call(method, _unwrap(self), *_unwrap(arguments), **_unwrap(keywords))

    return call_method


def _create_conversion_method(name: str) -> Callable[..., Any]:
    def call_method(self: TracedArray, *arguments: Any, **keywords: Any) -> Any:
        _prevent_replay()
        return getattr(_unwrap(self), name)(*arguments, **keywords)

    return call_method


for _name in REPEATABLE_METHODS:
    setattr(TracedArray, _name, _create_repeatable_method(_name))
for _name in CONVERSION_METHODS:
    setattr(TracedArray, _name, _create_conversion_method(_name))
_PROTOTYPE = np.empty(0).view(TracedArray)
