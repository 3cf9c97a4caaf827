"""The base class of negative phases.

For a coupling ``W`` between layers ``x`` and ``y``, and the bias ``b`` of ``x``, the gradient of
the negative log-likelihood is ::

    dW = E_model[outer(x, y)] - E_data[outer(x, y)]
    db = E_model[x] - E_data[x]

The positive phase provides the data's statistics, and a negative phase estimates the model's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self

from dbnpipe.backend import Float32Array, Gradient, GradientFactors, Parameter
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.boltzmann.machine import LayerConditionings, LayerState, Machine, MachineState
from dbnpipe.boltzmann.units import DoubleRelu
from dbnpipe.settings import BoltzmannSettings
from dbnpipe.settings.choices import SAMPLING_METHODS

NEGATIVE_PHASES: dict[str, type[NegativePhase]] = {}  # by the value of the `method` setting

# `GradientFactors._make` without its Python frame, which would add 5% to a small RBM's step
_make_factors: Callable[..., GradientFactors] = partial(tuple.__new__, GradientFactors)


class NegativePhase:
    """An estimator of the model's statistics.

    ``class CustomPhase(NegativePhase, method="custom")`` adds a value of the `method` setting. A
    subclass overrides `draw`, or `compute_gradients` if it uses no samples. One whose chains
    persist between steps derives from `Persistent`. The class keyword `is_recordable` is as in
    `Objective`.
    """

    is_recordable = False

    def __init_subclass__(cls, method: str = "", is_recordable: bool = False) -> None:
        cls.is_recordable = is_recordable
        if method:
            NEGATIVE_PHASES[method] = cls
            SAMPLING_METHODS.register_name(method)

    @classmethod
    def from_settings(cls, machine: Machine, settings: BoltzmannSettings, chain_count: int) -> Self:
        """Create an instance. Only persistent methods use `chain_count`."""
        return cls()

    @property
    def persistent_arrays(self) -> Iterable[Parameter]:
        """The arrays that last between steps, and therefore belong in a checkpoint."""
        return ()

    @property
    def learning_rate_factor(self) -> float:
        """See `Objective`."""
        return 1

    def get_diagnostics(self) -> dict[str, float]:
        """Return additional values for each epoch's entry in the history."""
        return {}

    def draw(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        rng: CounterRNG,
    ) -> MachineState:
        """Draw approximate samples from the model.

        Parameters
        ----------
        machine : Machine
        data : sequence of LayerState
            The positive phase: each layer's state on the batch.
        conditionings : sequence of Conditioning or None
            The dropout mask of the positive phase. Empty without dropout.
        rng : CounterRNG

        Returns
        -------
        samples : sequence of LayerState
            One per layer, with any number of chains.
        """
        raise NotImplementedError

    def compute_gradients(
        self,
        machine: Machine,
        data: MachineState,
        conditionings: LayerConditionings,
        scale: float,
        rng: CounterRNG,
    ) -> list[Gradient]:
        """Differentiate `scale` times the batch's summed loss. Other arguments are as in `draw`.

        Returns
        -------
        gradients : list of Gradient
            For each of ``machine.parameters`` but `log_stds`.
        """
        samples = self.draw(machine, data, conditionings, rng)
        # The chain count may differ from the batch size.
        negative_scale = scale * len(data[0].value) / len(samples[0].value)
        model_values = [layer.mean_or_sample for layer in samples]
        return subtract_statistics(machine, data, scale, model_values, negative_scale)


def subtract_statistics(
    machine: Machine,
    data: MachineState,
    positive_scale: float | Float32Array,
    model_values: Sequence[Float32Array],
    negative_scale: float | Float32Array,
) -> list[Gradient]:
    """Return the model's statistics minus the data's, in factored form.

    Parameters
    ----------
    machine : Machine
    data : sequence of LayerState
    positive_scale : float or ndarray of shape (row_count,)
        The weight of each row of `data`.
    model_values : sequence of ndarray of shape (chain_count, unit_count)
        One per layer.
    negative_scale : float or ndarray of shape (chain_count,)
        The weight of each row of `model_values`.

    Returns
    -------
    gradients : list of Gradient
        For each of ``machine.parameters`` but `log_stds`.
    """
    data_values = [layer.mean_or_sample for layer in data]
    gradients: list[Gradient] = []
    for lower, upper, _ in machine.edges:
        positive = _make_factors((data_values[lower], data_values[upper], -positive_scale))
        negative = _make_factors((model_values[lower], model_values[upper], negative_scale))
        gradients.append([positive, negative])
    for index in range(len(data_values)):
        positive = _make_factors((None, data_values[index], -positive_scale))
        negative = _make_factors((None, model_values[index], negative_scale))
        gradients.append([positive, negative])
    if type(top_units := machine.layers[-1]) is DoubleRelu:
        factors = []
        for visible, scale in (data[0].value, -positive_scale), (model_values[0], negative_scale):
            preactivations = machine.compute_preactivations(1, [LayerState(visible)])
            derivatives = top_units.compute_potential_derivatives(preactivations)
            factors.append(GradientFactors(None, derivatives, scale))
        gradients.append(factors)
    return gradients
