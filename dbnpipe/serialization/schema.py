"""The structure of `model.json`. docs/model-format.md documents it for users."""

from typing import Any

import msgspec
from numpy.typing import NDArray

FORMAT_VERSION = 10

type Tensors = dict[str, NDArray[Any]]
# JSON null, a boolean, a number, a string, a list of values, or one of the nodes below.
type Value = Any


class Document(msgspec.Struct):
    """The top level. All formats share it."""

    format: int
    sha256: str = ""  # of the safetensors file
    model: Value = None


class _Node(msgspec.Struct, tag_field="node", forbid_unknown_fields=True):
    pass


class ArrayNode(_Node, tag="array"):
    """A numeric array."""

    tensor: str


class MatrixNode(_Node, tag="matrix"):
    """A weight matrix, which is packed into the kernels' layout when it is loaded."""

    tensor: str


class StringArrayNode(_Node, tag="strings"):
    """An array of class names or column names."""

    dtype: str
    values: list[str]


class DictNode(_Node, tag="dict"):
    """A dictionary with string keys."""

    items: dict[str, Value]


class ObjectNode(_Node, tag="object"):
    """An instance of a registered class, created by passing `fields` to its constructor."""

    type: str
    fields: dict[str, Value]


class EstimatorNode(_Node, tag="estimator"):
    """A registered estimator: its constructor's arguments and its fitted attributes."""

    type: str
    settings: dict[str, Any]
    fields: dict[str, Value]


type Node = ArrayNode | MatrixNode | StringArrayNode | DictNode | ObjectNode | EstimatorNode
