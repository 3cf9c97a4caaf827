"""A check that a unit type from outside the package applies its `Conditioning`.

If it does not, annealing samples from the wrong distributions, and both directions of AIS agree
on a wrong log Z.
"""

from contextlib import suppress

import numpy as np

from dbnpipe.backend import CPU, Conditioning, Float32Array
from dbnpipe.boltzmann.units.elementwise import Units
from dbnpipe.errors import InputError

ROW_COUNT = 4
TOLERANCE = 1e-4


def check_unit_contract(unit_type: type[Units], sizes: list[int]) -> None:
    """Raise `InputError` if a layer of `unit_type` ignores a part of a `Conditioning`."""
    units = unit_type.create_zeroed(sizes, CPU)
    generator = np.random.default_rng(0)
    preactivations = generator.standard_normal((ROW_COUNT, len(units)), np.float32)
    base_bias = generator.standard_normal(len(units), np.float32)
    betas = generator.random(ROW_COUNT, np.float32)
    tempering = Conditioning(betas=betas, base_bias=base_bias)
    tempered = base_bias + betas[:, None] * (preactivations - base_bias)

    def draw(values: Float32Array, key: int, conditioning: Conditioning | None) -> Float32Array:
        outputs = np.empty((2, *values.shape), np.float32)
        units.draw(values, outputs[0], outputs[1], key, conditioning)
        return outputs

    def check_equal(actual: np.ndarray, expected: np.ndarray, method: str, field: str) -> None:
        if not np.allclose(actual, expected, TOLERANCE, TOLERANCE):
            raise InputError(f"{unit_type.__name__}.{method} does not apply conditioning.{field}")

    means, samples = draw(tempered, 1, None)
    check_equal(draw(preactivations, 1, tempering)[0], means, "draw", "betas and base_bias")
    check_equal(draw(preactivations, 2, Conditioning(samples))[1], samples, "draw", "clamp")
    actual = expected = np.zeros(0)
    with suppress(InputError, ValueError, AttributeError):  # the units may have no energy
        actual, expected = (
            units.log_partition(preactivations, tempering),
            units.log_partition(tempered),
        )
    check_equal(actual, expected, "log_partition", "betas and base_bias")
