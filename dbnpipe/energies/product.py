"""The product of densities, whose energy is the sum of their energies."""

from dataclasses import dataclass

from dbnpipe.backend import Backend, Float32Array, Parameter
from dbnpipe.energies.base import BoundEnergy, Energy, GradientCalls, ParameterGradients
from dbnpipe.serialization.registry import serializable


@serializable("ProductEnergy", ["factors"])
@dataclass(eq=False)
class Product(Energy):
    """``E(x) = sum(factor(x) for factor in factors)``: the product of the factors' densities."""

    factors: list[Energy]

    @property
    def backend(self) -> Backend:
        return self.factors[0].backend

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for factor in self.factors for parameter in factor.parameters]

    def bind_input(self, x: Float32Array) -> BoundEnergy:
        return BoundProduct([factor.bind_input(x) for factor in self.factors])


class BoundProduct:
    """The `BoundEnergy` of `Product`. It never adds in place, as factors return their buffers."""

    def __init__(self, factors: list[BoundEnergy]) -> None:
        self.factors = factors

    def forward(self) -> None:
        for factor in self.factors:
            factor.forward()

    def compute_energies(self) -> Float32Array:
        energies = self.factors[0].compute_energies()
        for factor in self.factors[1:]:
            energies = energies + factor.compute_energies()
        return energies

    def compute_input_gradient(self) -> Float32Array:
        gradient = self.factors[0].compute_input_gradient()
        for factor in self.factors[1:]:
            gradient = gradient + factor.compute_input_gradient()
        return gradient

    def compute_parameter_gradients(self, row_weights: Float32Array) -> ParameterGradients:
        for factor in self.factors:
            yield from factor.compute_parameter_gradients(row_weights)

    def list_gradient_calls(self, out: Float32Array, *, accumulate: bool) -> GradientCalls | None:
        calls: GradientCalls = []
        for index, factor in enumerate(self.factors):
            factor_calls = factor.list_gradient_calls(out, accumulate=accumulate or index > 0)
            if factor_calls is None:
                return None
            calls += factor_calls
        return calls
