"""Array aliases and the immutable records that model code passes to any back end."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
type RowSeeds = NDArray[np.uint64]


class Epilogue(NamedTuple):
    """The elementwise stage after a matrix multiplication: an activation, then noise.

    Attributes
    ----------
    activation : {"identity", "sigmoid", "tanh", "relu", "softplus"}
        Maps pre-activations to means.
    noise : str
        Maps means to samples:

        - ``"none"``: the mean.
        - ``"bernoulli"``: 0 or 1.
        - ``"spin"``: -1 or 1.
        - ``"uniform"``: the mean plus a draw from [0, 1).
        - ``"gaussian"``: the mean plus a standard normal draw.
        - ``"rectified"``: ``relu(z + n)`` for the pre-activation ``z``, where ``n`` is normal
          with variance ``sigmoid(z)``.
        - ``"dropout"``: ``mean / keep_probability``, or 0.
    keep_probability : float
        The probability that dropout keeps a unit.
    """

    activation: str = "identity"
    noise: str = "none"
    keep_probability: float = 1.0


IDENTITY = Epilogue()


class Conditioning(NamedTuple):
    """Clamping, tempering and per-row seeds for an epilogue. Every field is optional.

    Attributes
    ----------
    clamp : ndarray of shape (row_count, unit_count)
        Values that replace the means and samples. NaN leaves a unit free.
    betas : ndarray of shape (row_count,)
        Inverse temperatures. A pre-activation ``z`` becomes ``base_bias + beta * (z - base_bias)``.
    base_bias : ndarray of shape (unit_count,)
        The pre-activations at ``beta = 0``. None means zero.
    row_seeds : ndarray of shape (row_count,)
        Replace the row indices in the random hash, so that the draws of a row do not depend on
        its position in the batch.
    """

    clamp: Float32Array | None = None
    betas: Float32Array | None = None
    base_bias: Float32Array | None = None
    row_seeds: RowSeeds | None = None


class WeightingConditioning(NamedTuple):
    """A `Conditioning` whose epilogue also updates the importance weights of annealed chains.

    Only a back end with `fuses_importance_weights` accepts it.

    Attributes
    ----------
    betas, base_bias
        As in `Conditioning`.
    log_weights : float64 ndarray of shape (row_count,)
        Updated.
    previous_betas : ndarray of shape (row_count,), optional
        For marginalized units: add their log partition function at `betas`, minus that at these.
    next_betas : ndarray of shape (row_count,), optional
        For sampled units: add ``(next_betas - betas) * sample @ (bias - base_bias)``.
    """

    betas: Float32Array
    base_bias: Float32Array
    log_weights: Float64Array
    previous_betas: Float32Array | None = None
    next_betas: Float32Array | None = None


class ConvolutionGeometry(NamedTuple):
    """The shapes of a convolution, followed by max-pooling. Pairs are (vertical, horizontal).

    Attributes
    ----------
    image_shape : (height, width, channel_count)
    filter_shape, strides : (int, int)
    padding : (int, int)
        The number of zeros on each side. A negative number crops the image.
    pool_size : int
        The side of a square pool, at most 14.
    unpooled : bool
        Keep every patch's output, ordered pool by pool, instead of each pool's maximum.
    """

    image_shape: tuple[int, ...]
    filter_shape: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    pool_size: int = 1
    unpooled: bool = False

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The number of pools along each axis."""
        axes = zip(self.image_shape[:2], self.filter_shape, self.strides, self.padding, strict=True)
        return tuple(
            ((side + 2 * padding - filter_side) // stride + 1) // self.pool_size
            for side, filter_side, stride, padding in axes
        )


class OptimizerStep(NamedTuple):
    """The hyperparameters of one optimizer step.

    Attributes
    ----------
    learning_rate : float
        The step size.
    weight_decay : float
        The L2 coefficient, decoupled under AdamW. Biases do not decay.
    momentum : float
        The decay rate of the first moment (AdamW's beta1).
    beta2 : float
        The decay rate of AdamW's second moment.
    step_count : float
        The number of this step, from 1, for AdamW's bias correction.
    l1_threshold : float
        The soft threshold applied to weights after the step.
    variables : ndarray of shape (4,), optional
        The learning rate, the soft threshold and AdamW's two bias corrections. They replace those
        above, and are read when the kernel runs, so that a recorded step can vary them.
    is_rms_rule : bool
        If True, one moment selects RMSProp and two select Adadelta, with the decay rate `beta2`.
    """

    learning_rate: float
    weight_decay: float = 0.0
    momentum: float = 0.0
    beta2: float = 0.0
    step_count: float = 1
    l1_threshold: float = 0.0
    variables: Float32Array | None = None
    is_rms_rule: bool = False


class GradientFactors(NamedTuple):
    """The gradient ``inputs.T * scale @ deltas``, in factored form.

    Attributes
    ----------
    inputs : ndarray of shape (row_count, input_count) or None
        Ignored for a bias, whose input is always 1.
    deltas : ndarray of shape (row_count, output_count)
        Derivatives with respect to the pre-activations.
    scale : float or ndarray of shape (row_count,)
        One factor for all rows, or one per row.
    """

    inputs: Float32Array | None
    deltas: Float32Array
    scale: float | Float32Array


class EmbeddingKind(IntEnum):
    """How an input value ``x`` selects from its rows ``T`` of an embedding table.

    ``LINEAR``
        ``x * T[0]``.
    ``SPLINE``
        Linear interpolation between ``2**k + 1`` evenly spaced knots, for ``x`` clipped to [0, 1].
        The end knots equal their rows. A knot of level ``j`` in the repeated bisection of [0, 1]
        is the mean of its two neighbors of lower levels, plus ``level_decay**j`` times its row
        (the Faber-Schauder basis). Training therefore learns the coarse shape first.
    ``LOOKUP``
        ``T[x]``, or zero if there is no such row.
    """

    LINEAR = 0
    SPLINE = 1
    LOOKUP = 2


class EmbeddingLayout(NamedTuple):
    """The assignment of a table's rows to inputs, and of inputs to groups of outputs.

    Attributes
    ----------
    inputs : intp ndarray of shape (input_count, 4)
        For each input: its `EmbeddingKind`, its group, and the first index and the count of its
        table rows. The row ranges are increasing and disjoint.
    gain : float
        A factor of all outputs, and so of the table's effective learning rate.
    level_decay : float
        See `EmbeddingKind`.
    """

    inputs: IndexArray
    gain: float
    level_decay: float


class EmbeddingFactors(NamedTuple):
    """The gradient of ``scale * sum(embed_rows(x) * deltas)`` with respect to the table.

    An optimizer step skips the ``LOOKUP`` rows that `x` does not select, with their moments.

    Attributes
    ----------
    layout : EmbeddingLayout
    x : ndarray of shape (row_count, input_count)
    deltas : ndarray of shape (row_count, group_count * embedding_size)
    scale : float
    """

    layout: EmbeddingLayout
    x: Float32Array
    deltas: Float32Array
    scale: float


class MarkovState(NamedTuple):
    """The positions of Markov chains, with the energy and its gradient there.

    Attributes
    ----------
    positions : ndarray of shape (chain_count, dimension_count)
    energies : ndarray of shape (chain_count,)
    gradients : ndarray of shape (chain_count, dimension_count) or None
        None for a sampler that uses no gradients.
    """

    positions: Float32Array
    energies: Float32Array
    gradients: Float32Array | None


@dataclass(frozen=True, eq=False)
class CsrBatch:
    """Sparse rows in CSR format, which `PackedMatrix.matmul` accepts in place of an array.

    Attributes
    ----------
    indptr : ndarray of shape (row_count + 1,)
        Row ``i`` occupies ``indptr[i]:indptr[i + 1]`` of `indices` and `data`.
    indices : ndarray of shape (nonzero_count,)
        Column indices.
    data : ndarray of shape (nonzero_count,)
        The nonzero values.
    update_intervals : ndarray of shape (column_count,), optional
        The mean number of steps between batches that contain each column. Required as the `inputs`
        of `GradientFactors`: an optimizer step then updates only the weights of the batch's
        columns, each as if by that many steps.
    """

    indptr: IndexArray
    indices: IndexArray
    data: Float32Array
    update_intervals: Float32Array | None = None

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, rows: slice) -> CsrBatch:
        start, stop, _ = rows.indices(len(self))
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return CsrBatch(
            indptr - indptr[0], self.indices[entries], self.data[entries], self.update_intervals
        )
