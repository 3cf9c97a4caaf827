"""Inference and inspection for the estimators that consist of a feed-forward network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dbnpipe.backend import CPU, Backend, Float32Array
from dbnpipe.backend.devices import transfer_model
from dbnpipe.layers.base import NetworkCoupling
from dbnpipe.layers.convolution import Convolution
from dbnpipe.layers.network import Layer, Network
from dbnpipe.layers.tiled import TiledWeights
from dbnpipe.networks.losses import SoftmaxCrossEntropy, SquaredError
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.protocols import InputWeights
from dbnpipe.utils.blockwise import Rows, map_blocks


class OutputSpec(NamedTuple):
    """What a supervised network predicts."""

    model_name: str  # in progress lines
    output_count: int
    loss_type: type[SoftmaxCrossEntropy | SquaredError]

    @property
    def has_classes(self) -> bool:
        return self.loss_type is SoftmaxCrossEntropy


def run_network(
    network: Network, preprocessor: Preprocessor, rows: Rows, backend: Backend
) -> Float32Array:
    """Preprocess encoded `rows` and return the host `network`'s outputs, computed on `backend`."""
    csr_rows = preprocessor.make_csr_view(rows)
    if csr_rows and backend is CPU and network.layers[0].coupling.accepts_csr:
        sizes = network.sizes
        return map_blocks(csr_rows, sizes[-1], network.forward, max(sizes[1:]))
    return map_network(network, rows, backend, preprocessor.transform)


def map_network(
    network: Network,
    rows: Rows,
    backend: Backend,
    compute_inputs: Callable[[Rows], Float32Array] | None = None,
    max_width: int = 0,
) -> Float32Array:
    """Apply the host `network` on `backend`, block by block.

    Parameters
    ----------
    network : Network
    rows : Rows
    backend : Backend
    compute_inputs : callable, optional
        Converts a block of `rows` to the network's inputs, on the host.
    max_width : int
        The column count of the widest array of `compute_inputs`.

    Returns
    -------
    outputs : ndarray of shape (row_count, output_count)
    """
    return map_ensemble([network], rows, backend, compute_inputs, max_width)


def map_ensemble(
    networks: Sequence[Network],
    rows: Rows,
    backend: Backend,
    compute_inputs: Callable[[Rows], Float32Array] | None = None,
    max_width: int = 0,
) -> Float32Array:
    """Like `map_network`, but return the mean output of `networks`, which have equal sizes."""
    sizes = networks[0].sizes
    first, *others = transfer_model(networks, CPU, backend)

    def write_outputs(block: Rows, out: Float32Array) -> None:
        inputs = backend.to_device(compute_inputs(block) if compute_inputs else block)
        first.forward(inputs, out)
        if others:
            out += sum(network.forward(inputs) for network in others)
            out /= len(networks)

    return map_blocks(rows, sizes[-1], write_outputs, max(max_width, *sizes), backend)


def compute_layer_activations(
    layers: Sequence[Layer], rows: Float32Array, backend: Backend
) -> list[Float32Array]:
    """Return the output of each of the host `layers`, applied in turn to `rows` on `backend`."""
    activations = []
    for layer in layers:
        rows = map_network(Network([layer]), rows, backend)
        activations.append(rows)
    return activations


def get_coupling_weights(coupling: NetworkCoupling) -> InputWeights:
    """Return a copy of a first layer's weights, for display."""
    if isinstance(coupling, Convolution | TiledWeights):
        return InputWeights(coupling.get_filters(), coupling.filter_shape)
    return InputWeights(coupling.to_numpy().T)
