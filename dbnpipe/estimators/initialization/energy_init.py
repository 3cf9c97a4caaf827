"""The initial energy of an `EnergyModel`, and the properties of the rows that it depends on."""

import math
from copy import deepcopy

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend import CPU, Float32Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann import units
from dbnpipe.energies import Energy, Gaussian, Neural, Product, Softplus, StudentT
from dbnpipe.errors import InputError
from dbnpipe.estimators.initialization.unrolling import create_encoder_layer
from dbnpipe.estimators.rbm import RBM
from dbnpipe.layers.network import Layer
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.settings import EnergySettings, to_tuple

MIN_RELATIVE_STD = 0.01  # of the Gaussian in any direction, relative to that of the data


def find_point_masses(rows: Float32Array) -> Float32Array:
    """Return each value that fills over a tenth of its column, where a density would diverge.

    Returns
    -------
    point_masses : ndarray of shape (point_count, column_count)
        Columns with fewer such values than others are padded with infinity.
    """
    sorted_rows = np.sort(rows, axis=0)
    lag = max(len(rows) // 10, 1)
    is_repeated = sorted_rows[lag:] == sorted_rows[:-lag]
    is_repeated[1:] &= sorted_rows[1:-lag] != sorted_rows[: -lag - 1]  # only the first occurrence
    point_masses = np.sort(np.where(is_repeated, sorted_rows[lag:], np.inf), axis=0)
    return point_masses[: is_repeated.sum(axis=0).max(initial=0)].copy()


def list_discrete_columns(preprocessor: Preprocessor) -> list[slice]:
    """Return the preprocessed columns of each one-hot code and of each missing-value indicator."""
    encoder = preprocessor.column_encoder
    if encoder is None or preprocessor.whitener:
        return []
    code_slices = [columns for columns in encoder.level_slices if columns.stop > columns.start]
    indicators = range(encoder.first_indicator, encoder.width)
    return code_slices + [slice(index, index + 1) for index in indicators]


def get_smoothing_std(settings: EnergySettings, data_std: float) -> float:
    """Return the standard deviation of the noise with which a Gaussian or a mixture is fitted."""
    return math.hypot(float(settings.noise), MIN_RELATIVE_STD) * data_std


def fit_noise_gaussian(rows: Float32Array, noise_std: float) -> Gaussian:
    """Fit a Gaussian to `rows`, as if noise of standard deviation `noise_std` were added."""
    row_count, column_count = rows.shape
    mean = rows.mean(axis=0, dtype=float)
    centered = rows - mean
    covariance = centered.T @ centered / row_count + noise_std**2 * np.eye(column_count)
    return Gaussian.of(mean, covariance)


def create_builtin_energy(settings: EnergySettings, gaussian: Gaussian, rng: CounterRNG) -> Energy:
    """Create the product of the factors in ``settings.kind``, scaled to the data's `gaussian`."""
    kinds = to_tuple(settings.kind)
    column_count = len(gaussian.bias)
    factors: list[Energy] = []
    if "gaussian" in kinds or "student" not in kinds:  # a network alone is not normalizable
        factors.append(deepcopy(gaussian))
    for kind in kinds:
        if kind == "student":
            expert_count = settings.n_experts or 2 * column_count
            if expert_count < column_count and not factors:
                raise InputError(
                    f"n_experts={expert_count} is less than the {column_count} columns, so the "
                    "density is not normalizable; raise n_experts"
                )
            factors.append(_create_student_factor(expert_count, gaussian, rng))
        elif kind == "network":
            factors.append(create_neural_factor(settings, gaussian, rng))
    return Product(factors) if len(factors) > 1 else factors[0]


def _create_student_factor(expert_count: int, gaussian: Gaussian, rng: CounterRNG) -> StudentT:
    """Create experts along random directions of the whitened rows."""
    shape = (len(gaussian.bias), expert_count)
    directions = rng.sample_normal(shape, (2 / expert_count) ** 0.5 / 2)
    return StudentT.of(gaussian.weights.to_numpy() @ directions, gaussian.bias @ directions)


def create_neural_factor(settings: EnergySettings, gaussian: Gaussian, rng: CounterRNG) -> Neural:
    """Create a random network whose first layer standardizes the columns."""
    energy = Neural.create_random(len(gaussian.bias), settings.layers, rng.next_key())
    layers = energy.network.layers
    column_stds = np.sqrt(np.diag(gaussian.covariance))
    weights = layers[0].coupling.to_numpy() / column_stds[:, None]
    layers[0] = Layer.from_arrays(weights, layers[0].bias - gaussian.mean @ weights, "tanh")
    return energy


def convert_rbm_to_energy(rbm: RBM) -> Energy:
    """Return a Gaussian-Bernoulli RBM's free energy of preprocessed rows, up to a constant."""
    check_is_fitted(rbm)
    machine = rbm.machine_
    visible_encoder = rbm.visible_encoder_
    visible_units, hidden_units = machine.layers
    is_gaussian_bernoulli = (
        units.get_unit_mask(visible_units, units.Gaussian).all()
        and visible_encoder.unit_count == visible_encoder.width
        and isinstance(hidden_units, units.Bernoulli)
    )
    if not is_gaussian_bernoulli or machine.get_energy_blocker():
        raise InputError(
            "only an RBM of Gaussian visible and Bernoulli hidden units gives a smooth energy, "
            "without labels, missing values or dropout"
        )
    # In standardized states, the mean is the bias and the standard deviation is 1.
    states = np.vstack([visible_units.bias, visible_units.bias + 1])
    means, means_plus_std = visible_encoder.decode(machine.unstandardize(states))
    variances = np.square(means_plus_std - means, dtype=float)
    layer = create_encoder_layer(rbm)
    hidden_term = Softplus(CPU.pack_matrix(layer.coupling.to_numpy()), layer.bias)
    return Product([Gaussian.of(means, np.diag(variances)), hidden_term])
