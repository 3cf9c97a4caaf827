"""A builder of ONNX graphs, whose tensors have NumPy's operators."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from dbnpipe.errors import InputError

OPSET_VERSIONS = {"": 20, "ai.onnx.ml": 3}  # 20 is the first with StringSplit
IR_VERSION = 9  # that of opset 20; a runtime rejects any version that is newer than itself
MAX_CONSTANT_BYTES = 2_000_000_000  # Protocol Buffers cannot serialize 2 GiB
ROW_DIMENSION = "rows"
STRING = np.dtype(object)

type Operand = Tensor | ArrayLike


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a `Graph`. The other operand of an operator may be a constant of any dtype."""

    graph: Graph
    name: str
    dtype: np.dtype[Any]

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Apply an ONNX operator whose operands and result all have this tensor's dtype."""
        inputs = [self, *map(self._convert, operands)]
        return self.graph.add_node(operator, inputs, self.dtype, **attributes)

    def _convert(self, operand: Operand) -> Tensor:
        return self.graph.to_tensor(operand, self.dtype)

    def _compare(self, operator: str, other: Operand) -> Tensor:
        return self.graph.add_node(operator, [self, self._convert(other)], bool)

    def _apply_with_indices(self, operator: str, *indices: Operand, **attributes: Any) -> Tensor:
        inputs = [self, *(self.graph.to_tensor(item, np.int64) for item in indices)]
        return self.graph.add_node(operator, inputs, self.dtype, **attributes)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("StringConcat" if self.dtype == STRING else "Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("Div", other)

    def __floordiv__(self, other: Operand) -> Tensor:
        return (self / other).apply("Floor")

    def __mod__(self, other: Operand) -> Tensor:
        return self - self // other * other

    def __matmul__(self, other: Operand) -> Tensor:
        return self.apply("MatMul", other)

    def __lt__(self, other: Operand) -> Tensor:
        return self._compare("Less", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self._compare("Greater", other)

    def equals(self, other: Operand) -> Tensor:
        return self._compare("Equal", other)

    def is_nan(self) -> Tensor:
        return self.graph.add_node("IsNaN", [self], bool)

    def cast(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.graph.add_node("Cast", [self], dtype, to=element_type)

    def replace_where(self, condition: Operand, replacement: Operand) -> Tensor:
        """Return ``np.where(condition, replacement, self)``."""
        inputs = [self.graph.to_tensor(condition, bool), self._convert(replacement), self]
        return self.graph.add_node("Where", inputs, self.dtype)

    def clip(self, lower: Operand, upper: Operand) -> Tensor:
        """Clip to bounds by column. NaN stays NaN, which Min and Max do not guarantee."""
        return self.replace_where(self < lower, lower).replace_where(self > upper, upper)

    def take(self, indices: Operand, axis: int = 1) -> Tensor:
        return self._apply_with_indices("Gather", indices, axis=axis)

    def slice(self, start: int, stop: int, axis: int) -> Tensor:
        return self._apply_with_indices("Slice", [start], [stop], [axis])

    def reshape_rows(self, *row_shape: int) -> Tensor:
        """Reshape each row, keeping the first dimension."""
        return self._apply_with_indices("Reshape", [0, *row_shape])

    def expand_dims(self, axis: int) -> Tensor:
        return self._apply_with_indices("Unsqueeze", [axis])

    def transpose(self, *axes: int) -> Tensor:
        return self.apply("Transpose", perm=axes)

    def pad_end(self, counts: Sequence[int], value: float = 0) -> Tensor:
        """Append `counts` entries of `value` to the dimensions, of which it has one each."""
        pads = self.graph.to_tensor([0] * len(counts) + list(counts), np.int64)
        return self.graph.add_node("Pad", [self, pads, self._convert(value)], self.dtype)

    def sum(self, axis: int) -> Tensor:
        return self._apply_with_indices("ReduceSum", [axis], keepdims=0)

    def argmax(self) -> Tensor:
        """Return the index of each row's first maximum."""
        return self.graph.add_node("ArgMax", [self], np.int64, axis=1, keepdims=0)


class Output(NamedTuple):
    """A result of a graph, whose first dimension counts the rows."""

    name: str
    tensor: Tensor
    row_shape: Sequence[int] = ()


class Graph:
    """A graph under construction. Equal constants and equal nodes are created only once."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._constants: dict[object, Tensor] = {}
        self._results: dict[object, Tensor] = {}  # of the nodes that are in scope
        self._names: set[str] = set()
        self._domains = {""}
        self._constant_bytes = 0

    def add_input(
        self, name: str, dtype: DTypeLike, row_shape: Sequence[int], description: str
    ) -> Tensor:
        """Declare an input. All inputs must be declared before the first node."""
        assert name not in self._names
        self._names.add(name)
        tensor = Tensor(self, name, np.dtype(dtype))
        self._inputs.append(_describe_tensor(tensor, [ROW_DIMENSION, *row_shape], description))
        return tensor

    def to_tensor(self, operand: Operand, dtype: DTypeLike) -> Tensor:
        """Return a tensor of `dtype` as it is, and store anything else as a constant."""
        if isinstance(operand, Tensor):
            assert operand.dtype == dtype, f"{operand.name} is {operand.dtype}, not {dtype}"
            return operand
        values = np.asarray(operand, dtype, order="C")
        content = repr(values.tolist()).encode() if values.dtype == STRING else values.tobytes()
        key = (values.dtype, values.shape, hashlib.sha256(content).digest())
        if key not in self._constants:
            self._constant_bytes += len(content)
            if self._constant_bytes > MAX_CONSTANT_BYTES:
                raise InputError(
                    f"the weights exceed the {MAX_CONSTANT_BYTES:,} bytes that an ONNX file holds"
                )
            tensor = self._constants[key] = self._create_tensor("constant", values.dtype)
            self._initializers.append(numpy_helper.from_array(values, tensor.name))
        return self._constants[key]

    def add_node(
        self,
        operator: str,
        inputs: Sequence[Tensor],
        dtype: DTypeLike,
        *,
        domain: str = "",
        output_count: int = 1,
        **attributes: Any,
    ) -> Tensor:
        """Add a node, and return its first output, which has the type `dtype`."""
        input_names = [tensor.name for tensor in inputs]
        key = (operator, *input_names, repr(attributes))
        if key not in self._results:
            outputs = [self._create_tensor(operator, dtype) for _ in range(output_count)]
            output_names = [tensor.name for tensor in outputs]
            self._domains.add(domain)
            self._nodes.append(
                helper.make_node(operator, input_names, output_names, domain=domain, **attributes)
            )
            self._results[key] = outputs[0]
        return self._results[key]

    def add_conditional(
        self,
        condition: Tensor,
        build_if_true: Callable[[], Tensor],
        build_if_false: Callable[[], Tensor],
    ) -> Tensor:
        """Add two branches that return float32, of which the scalar `condition` selects one."""
        result = self._create_tensor("If", np.float32)
        node = helper.make_node(
            "If",
            [condition.name],
            [result.name],
            then_branch=self._build_branch(build_if_true),
            else_branch=self._build_branch(build_if_false),
        )
        self._nodes.append(node)
        return result

    def _build_branch(self, build: Callable[[], Tensor]) -> onnx.GraphProto:
        outer_scope = self._nodes, self._results
        self._nodes, self._results = [], dict(self._results)
        result = build().apply("Identity")  # a branch cannot return a tensor of the outer scope
        branch = helper.make_graph(self._nodes, result.name, [], [_describe_tensor(result, None)])
        self._nodes, self._results = outer_scope
        return branch

    def build_model(
        self, name: str, outputs: Sequence[Output], metadata: Mapping[str, str]
    ) -> onnx.ModelProto:
        """Complete the graph. An output with the name of an input gets the suffix "_"."""
        descriptions = []
        for output in outputs:
            result = Tensor(self, self._reserve_name(output.name), output.tensor.dtype)
            self._nodes.append(helper.make_node("Identity", [output.tensor.name], [result.name]))
            descriptions.append(_describe_tensor(result, [ROW_DIMENSION, *output.row_shape]))
        model = helper.make_model(
            helper.make_graph(self._nodes, name, self._inputs, descriptions, self._initializers),
            ir_version=IR_VERSION,
            opset_imports=[
                helper.make_opsetid(domain, OPSET_VERSIONS[domain])
                for domain in sorted(self._domains)
            ],
            producer_name="dbnpipe",
            producer_version=importlib.metadata.version("dbnpipe"),
        )
        helper.set_model_props(model, dict(metadata))
        return model

    def _create_tensor(self, prefix: str, dtype: DTypeLike) -> Tensor:
        return Tensor(self, self._reserve_name(f"{prefix}_{len(self._names)}"), np.dtype(dtype))

    def _reserve_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Join matrices side by side."""
    first, *others = tensors
    return first.apply("Concat", *others, axis=1) if others else first


def stack_columns(columns: Sequence[Tensor]) -> Tensor:
    """Join vectors as the columns of a matrix."""
    return concatenate([column.expand_dims(1) for column in columns])


def merge_columns(parts: Sequence[tuple[ArrayLike, Tensor]]) -> Tensor:
    """Join matrices, each paired with its column indices in the result. A later one overwrites."""
    indices = np.concatenate([np.asarray(part_indices) for part_indices, _ in parts])
    position_by_index = {index: position for position, index in enumerate(indices.tolist())}
    positions = [position_by_index[index] for index in range(len(position_by_index))]
    return select_columns(concatenate([tensor for _, tensor in parts]), positions, len(indices))


def select_columns(matrix: Tensor, indices: ArrayLike, column_count: int) -> Tensor:
    """Return the columns `indices` of `matrix`, without a node if those are all of its columns."""
    return matrix if np.array_equal(indices, np.arange(column_count)) else matrix.take(indices)


def make_unsupported_error(feature: str) -> InputError:
    """Create the error for a model, or a part of one, that has no ONNX form."""
    return InputError(f"{feature} cannot be exported to ONNX")


def _describe_tensor(
    tensor: Tensor, shape: Sequence[int | str] | None, description: str = ""
) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, element_type, shape, description)
