"""Construction and lookup of unit types by the names that settings use."""

from collections.abc import Sequence

from dbnpipe.backend import CPU, Backend, IndexArray
from dbnpipe.boltzmann.units.composite import Composite
from dbnpipe.boltzmann.units.contract import check_unit_contract
from dbnpipe.boltzmann.units.elementwise import UNIT_TYPES, Units


def create_units(kind: str, sizes: Sequence[int] | IndexArray, *, backend: Backend = CPU) -> Units:
    """Create a layer with zero bias.

    Parameters
    ----------
    kind : str
        A key of `UNIT_TYPES`.
    sizes : sequence of int
        The group sizes of categorical units. Other kinds use only the sum, as the unit count.
    backend : Backend
    """
    unit_type = UNIT_TYPES[kind]
    group_sizes = list(map(int, sizes))
    if not unit_type.__module__.startswith(f"{__package__}."):
        check_unit_contract(unit_type, group_sizes)
    return unit_type.create_zeroed(group_sizes, backend)


def find_unit_kind(activation: str) -> str | None:
    """Return the first elementwise unit kind whose mean is `activation`, or None."""
    for kind, unit_type in UNIT_TYPES.items():
        if not issubclass(unit_type, Composite) and unit_type.activation == activation:
            return kind
    return None
