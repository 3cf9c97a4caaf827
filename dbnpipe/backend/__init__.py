"""The back-end interface, its data types, and the CPU implementation. See also `devices`."""

from .cpu import CPU
from .protocol import (
    Backend,
    ConvolutionPlan,
    Gradient,
    IncrementalMatmul,
    KernelGraph,
    Matmul,
    PackedMatrix,
    Parameter,
)
from .types import (
    IDENTITY,
    BoolArray,
    Conditioning,
    CsrBatch,
    Epilogue,
    Float32Array,
    Float64Array,
    GradientFactors,
    IndexArray,
    MarkovState,
    OptimizerStep,
    RowSeeds,
)

__all__ = [
    "CPU",
    "IDENTITY",
    "Backend",
    "BoolArray",
    "Conditioning",
    "ConvolutionPlan",
    "CsrBatch",
    "Epilogue",
    "Float32Array",
    "Float64Array",
    "Gradient",
    "GradientFactors",
    "IncrementalMatmul",
    "IndexArray",
    "KernelGraph",
    "MarkovState",
    "Matmul",
    "OptimizerStep",
    "PackedMatrix",
    "Parameter",
    "RowSeeds",
]
