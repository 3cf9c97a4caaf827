"""Conversion between Python objects and the nodes of `model.json`."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, runtime_checkable

import msgspec
import numpy as np

from dbnpipe.backend import CPU
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.serialization.registry import STORED_TYPES, StoredType, find_stored_type, serializable
from dbnpipe.serialization.schema import (
    ArrayNode,
    DictNode,
    EstimatorNode,
    MatrixNode,
    Node,
    ObjectNode,
    StringArrayNode,
    Tensors,
    Value,
)

serializable("CounterRNG", ["seed", "counter"])(CounterRNG)  # its package cannot import this one


@runtime_checkable
class SavableEstimator(Protocol):
    """An object that is stored as its settings and its fitted attributes."""

    def export_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON-compatible values."""

    @classmethod
    def from_saved(cls, settings: Mapping[str, Any], attributes: Mapping[str, Any]) -> Self:
        """Create a fitted estimator."""


def encode_value(value: object, path: str, tensors: Tensors) -> Value:
    """Convert `value` to a JSON value or a node.

    Parameters
    ----------
    value : object
    path : str
        The position of `value` in the model, which names its tensors.
    tensors : dict
        Receives every numeric array in `value`.
    """
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value)  # a NumPy float64 is a subclass
    if isinstance(value, CPU.matrix_type):
        tensors[path] = value.to_numpy()
        return MatrixNode(path)
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            if value.dtype.kind == "T":  # NumPy cannot parse the name of a StringDType
                value = value.astype(object)
            return StringArrayNode(value.dtype.str, value.astype(str).tolist())
        tensors[path] = np.ascontiguousarray(value)
        return ArrayNode(path)
    if isinstance(value, list) or type(value) is tuple:
        return [encode_value(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return DictNode(_encode_items(value, path, tensors))

    stored_type = find_stored_type(value)
    fields = {name: getattr(value, name) for name in stored_type.required_fields}
    if not isinstance(value, SavableEstimator):
        return ObjectNode(stored_type.name, _encode_items(fields, path, tensors))
    # This adds the optional fields, and any fitted attribute that a user has set.
    fields |= {name: item for name, item in vars(value).items() if name.endswith("_")}
    encoded_fields = _encode_items(fields, path, tensors)
    return EstimatorNode(stored_type.name, value.export_settings(), encoded_fields)


def _encode_items(items: Mapping[str, object], path: str, tensors: Tensors) -> dict[str, Value]:
    return {name: encode_value(item, f"{path}.{name}", tensors) for name, item in items.items()}


def decode_value(value: Value, tensors: Tensors) -> Any:
    """Convert parsed JSON of the current format to objects. Only registered types are created."""
    if isinstance(value, list):
        return [decode_value(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    match node := msgspec.convert(value, Node):
        case MatrixNode():
            return CPU.pack_matrix(tensors[node.tensor])
        case ArrayNode():
            return tensors[node.tensor].copy()
        case StringArrayNode():
            return np.array(node.values, node.dtype)
        case DictNode():
            return _decode_items(node.items, tensors)
        case ObjectNode():
            return _get_stored_type(node).cls(**_decode_items(node.fields, tensors))
        case EstimatorNode():
            estimator_type = _get_stored_type(node).cls
            return estimator_type.from_saved(node.settings, _decode_items(node.fields, tensors))


def _decode_items(items: Mapping[str, Value], tensors: Tensors) -> dict[str, Any]:
    return {name: decode_value(item, tensors) for name, item in items.items()}


def _get_stored_type(node: ObjectNode | EstimatorNode) -> StoredType:
    stored_type = STORED_TYPES.get(node.type)
    if stored_type is None:
        raise ValueError(f"type {node.type!r} is unknown; import the module that defines it")
    for name in stored_type.fields or ():
        if name not in node.fields:
            raise ValueError(f"field {name!r} of {node.type} is missing")
    return stored_type
