"""Backpropagation through a `Network`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from dbnpipe.backend import (
    IDENTITY,
    CsrBatch,
    Float32Array,
    Gradient,
    GradientFactors,
    Matmul,
    Parameter,
)
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.layers.base import NetworkCoupling, ParameterGradients, get_epilogue, sum_bias_gradient
from dbnpipe.layers.buffers import allocate_training_buffers
from dbnpipe.layers.image_layers import BatchNormalization, ImageLayer, view_pixels
from dbnpipe.layers.network import Layer, Network


@dataclass(slots=True)
class _CoupledNode:
    """A `Layer` with its kernels looked up, as a small network's step is mostly Python."""

    level: int  # of its outputs
    source: int  # the level of its inputs
    input_deltas: Float32Array
    coupling: NetworkCoupling
    bias: Float32Array | None
    position_count: int
    propagate_up: Matmul
    propagate_down: Matmul


@dataclass(slots=True)
class _ImageNode:
    level: int
    sources: list[int]
    input_deltas: list[Float32Array]
    layer: ImageLayer


class ForwardBackward:
    """The forward and backward passes of a network, with buffers for a fixed batch size.

    A step calls `forward`, overwrites the returned logits with the derivatives of the loss with
    respect to them, and then calls `compute_parameter_gradients` or `compute_input_gradient`.

    Buffers are listed by level, and have the shape (row_count, network.sizes[level]). Unless the
    network is a chain, they share memory, and are valid only while a pass needs them.

    Parameters
    ----------
    network : Network
    row_count : int
    dropout_rates : sequence of float
        The probability of dropping a value of each level but the last. Empty means no dropout.
    noise_std : float
        The standard deviation of the `noise` of each `BatchNormalization`.

    Attributes
    ----------
    means : list of ndarray
        The activations before dropout, and at the last level the logits. Level 0 is unused.
    activations : list of ndarray
        The activations after dropout, which later layers read.
    deltas : list of ndarray
        The derivatives with respect to the pre-activations of a `Layer`, or to the outputs of an
        `ImageLayer`. The last is the array of the logits.
    """

    def __init__(
        self,
        network: Network[Any],
        row_count: int,
        dropout_rates: Sequence[float] = (),
        noise_std: float = 0.0,
    ) -> None:
        layers = network.layers
        self.backend = network.backend
        self._dropout_rates = [*(dropout_rates or [0] * len(layers)), 0]
        self._noise_std = noise_std
        self._has_dropout = any(self._dropout_rates)
        self._dropout_keys = [0] * len(self._dropout_rates)
        # The last activation belongs to the loss, where its derivative often cancels.
        names = [layer.activation if isinstance(layer, Layer) else "identity" for layer in layers]
        names = ["identity", *names[:-1], "identity"]
        self._epilogues = list(map(get_epilogue, names, self._dropout_rates, strict=True))

        self.means, self.deltas, input_deltas = allocate_training_buffers(network, row_count)
        self.activations = self.means.copy()
        self._dropout_outputs: list[Float32Array | None] = [None] * len(self.means)
        for level, rate in enumerate(self._dropout_rates):
            if rate:
                self.activations[level] = network.allocate_rows(row_count, network.sizes[level])
                self._dropout_outputs[level] = self.activations[level]

        self._nodes: list[_CoupledNode | _ImageNode] = []
        self._normalizations: list[BatchNormalization] = []
        connections = zip(layers, network.list_sources(), input_deltas, strict=True)
        for level, (layer, sources, targets) in enumerate(connections, 1):
            if isinstance(layer, ImageLayer):
                bound_layer = layer.bind_training_buffers(row_count)
                self._nodes.append(_ImageNode(level, sources, targets, bound_layer))
                if isinstance(bound_layer, BatchNormalization):
                    self._normalizations.append(bound_layer)
                continue
            coupling = layer.coupling.bind_training_buffers(row_count)
            node = _CoupledNode(
                level,
                sources[0],
                targets[0],
                coupling,
                layer.bias if len(layer.bias) else None,
                coupling.position_count,
                coupling.propagate_up,
                coupling.propagate_down,
            )
            self._nodes.append(node)

    def forward(
        self, x: Float32Array, rng: CounterRNG | None = None, *, is_perturbed: bool = False
    ) -> Float32Array:
        """Compute the logits of `x`. `rng` draws new masks and noise; without it they are reused.

        If `is_perturbed`, the running averages of batch normalization ignore these rows.
        """
        if self._has_dropout and rng:
            self._dropout_keys = [rng.next_key() if rate else 0 for rate in self._dropout_rates]
        if self._noise_std and rng:
            for layer in self._normalizations:
                shape = len(x), layer.output_count
                noise = rng.sample_normal(shape, self._noise_std, self.backend)
                layer.noise = view_pixels(noise, layer.image_shape)
        self._propagate_forward(x, self._nodes)
        if not is_perturbed:
            for layer in self._normalizations:
                layer.update_running_averages(len(x))
        return self.means[-1]

    def compute_parameter_gradients(self, scale: float) -> Iterator[tuple[Parameter, Gradient]]:
        """Yield the parameters of each layer with their gradients, times `scale`.

        Layers come last to first, each after the deltas have passed through its weights, so the
        caller may update them at once. A dense layer's gradients refer to this object's buffers.
        """
        for node in reversed(self._nodes):
            if isinstance(node, _ImageNode):
                yield from self._backpropagate_images(node, scale)
                continue
            if node.source:
                self._propagate_backward(node, node.propagate_down)
            deltas = self.deltas[node.level]
            # A coupling averages over positions, but the derivative of the loss is their sum.
            fields = (self.activations[node.source], deltas, scale * node.position_count)
            factors = [tuple.__new__(GradientFactors, fields)]  # this skips a Python frame
            yield node.coupling.weights, node.coupling.compute_weight_gradient(factors)
            if node.bias is None:
                continue
            factors = [tuple.__new__(GradientFactors, (None, deltas, scale))]
            if node.position_count == 1:
                yield node.bias, factors
            else:
                unit_gradients = sum_bias_gradient(factors, deltas.shape[1], self.backend)
                yield node.bias, unit_gradients.reshape(-1, len(node.bias)).sum(axis=0)

    def compute_input_gradient(self) -> Float32Array:
        """Return the derivatives with respect to the inputs, which only a first `Layer` reads."""
        first_node, *other_nodes = self._nodes
        assert isinstance(first_node, _CoupledNode)
        for node in reversed(other_nodes):
            if isinstance(node, _ImageNode):
                self._backpropagate_images(node, scale=1)
            else:
                self._propagate_backward(node, node.propagate_down)
        first_node.propagate_down(self.deltas[1], mean=self.deltas[0])
        return self.deltas[0]

    def list_input_gradient_calls(
        self, x: Float32Array, *, out: Float32Array, offset: Float32Array | None = None
    ) -> list[Callable[[], None]]:
        """Return the calls of both passes for the gradient of a chain's summed logits by `x`.

        They are for many runs with the same weights, as in a leapfrog trajectory. They skip the
        logits, and multiply by transposed copies of the weights.

        Parameters
        ----------
        x : ndarray of shape (row_count, input_count)
            Read in each run.
        out : ndarray of the shape of `x`
            Output of a run: the gradient plus `offset`.
        offset : ndarray of the shape of `x`, optional
            May be the same array as `out`.
        """
        nodes = cast(list[_CoupledNode], self._nodes)
        transposes = [node.coupling.weights.get_transposed() for node in nodes[:-1]]
        # Packing the output weights anew covers both values of `Dense.transposed`.
        transposes.append(self.backend.pack_matrix(nodes[-1].coupling.to_numpy().T))
        self.deltas[-1][:] = 1

        calls = [partial(self._propagate_forward, x, nodes[:-1])]
        for node in reversed(nodes[1:]):
            calls.append(partial(self._propagate_backward, node, transposes[node.source].matmul))
        return [*calls, partial(transposes[0].matmul, self.deltas[1], bias=offset, mean=out)]

    def _propagate_forward(
        self, x: Float32Array, nodes: Sequence[_CoupledNode | _ImageNode]
    ) -> None:
        activations = self.activations
        if self._dropout_rates[0] and isinstance(x, CsrBatch):
            data = self.backend.apply_elementwise(x.data, self._epilogues[0], self._dropout_keys[0])
            activations[0] = cast(Float32Array, replace(x, data=data))
        elif self._dropout_rates[0]:
            self._apply_dropout(x, level=0)
        else:
            activations[0] = x
        for node in nodes:
            level = node.level
            if isinstance(node, _ImageNode):
                inputs = [activations[source] for source in node.sources]
                node.layer.forward(inputs, self.means[level])
                if self._dropout_rates[level]:
                    self._apply_dropout(self.means[level], level)
                continue
            node.propagate_up(
                activations[node.source],
                self._epilogues[level],
                bias=node.bias,
                mean=self.means[level],
                sample=self._dropout_outputs[level],
                key=self._dropout_keys[level],
            )

    def _apply_dropout(self, values: Float32Array, level: int) -> None:
        """Write the activations of a level that no coupling's epilogue computes."""
        self.backend.apply_epilogue(
            values,
            self._epilogues[level],
            sample=self.activations[level],
            key=self._dropout_keys[level],
        )

    def _propagate_backward(self, node: _CoupledNode, matmul: Matmul) -> None:
        """Pass deltas to the inputs of `node`. The forward pass's key drops the same units."""
        level = node.source
        matmul(
            self.deltas[node.level],
            self._epilogues[level],
            sample=node.input_deltas,
            key=self._dropout_keys[level],
            forward_output=self.means[level],
        )
        if node.input_deltas is not self.deltas[level]:
            self._add_deltas(node.input_deltas, level)

    def _backpropagate_images(self, node: _ImageNode, scale: float) -> ParameterGradients:
        inputs = [self.activations[source] for source in node.sources]
        gradients = node.layer.backward(inputs, self.deltas[node.level], node.input_deltas, scale)
        for level, deltas in zip(node.sources, node.input_deltas, strict=True):
            if level and self._epilogues[level] != IDENTITY:
                self.backend.apply_epilogue(
                    deltas,
                    self._epilogues[level],
                    sample=deltas,
                    key=self._dropout_keys[level],
                    forward_output=self.means[level],
                )
            if deltas is not self.deltas[level]:
                self._add_deltas(deltas, level)
        return gradients

    def _add_deltas(self, deltas: Float32Array, level: int) -> None:
        """Add the contribution of one more of the layers that read `level`."""
        self.backend.axpy(1, deltas.reshape(-1), self.deltas[level].reshape(-1))
