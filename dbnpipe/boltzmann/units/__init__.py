"""Unit types: the conditional distribution of a layer's state given its pre-activations."""

from dbnpipe.boltzmann.units.composite import Categorical, Composite, Mixed, Pooled
from dbnpipe.boltzmann.units.double_relu import DoubleRelu
from dbnpipe.boltzmann.units.elementwise import (
    MIN_PROBABILITY,
    UNIT_TYPES,
    Bernoulli,
    Gaussian,
    Rectified,
    Spin,
    Units,
    count_unbounded_units,
    get_unit_mask,
)
from dbnpipe.boltzmann.units.factory import create_units, find_unit_kind
from dbnpipe.boltzmann.units.replicated_softmax import ReplicatedSoftmax

__all__ = [
    "MIN_PROBABILITY",
    "UNIT_TYPES",
    "Bernoulli",
    "Categorical",
    "Composite",
    "DoubleRelu",
    "Gaussian",
    "Mixed",
    "Pooled",
    "Rectified",
    "ReplicatedSoftmax",
    "Spin",
    "Units",
    "count_unbounded_units",
    "create_units",
    "find_unit_kind",
    "get_unit_mask",
]
