"""Fast float32 kernels on ordinary arrays. Seeded results do not depend on the thread count.

A kernel runs on a GPU, and returns tensors there, if its `PackedWeights` were packed from a PyTorch
tensor on that GPU or, without packed weights, if its first argument is such a tensor.

An `out` argument must be a writable, C-contiguous array of the result's shape and dtype. It may
overlap the inputs. A Generator as `seed` advances with each call, whereas an int repeats its draws.
"""

lazy from pathlib import Path

from ..backend.cpu import ISA
from .elementwise import (
    sample_bernoulli,
    sample_categorical,
    sample_gaussian,
    sample_spin,
    sigmoid,
    softplus,
)
from .gibbs_sampling import gibbs
from .propagation import compute_free_energy, propagate_down, propagate_up
from .training import run_cd_step, update_weights
from .weights import PackedWeights

__all__ = [
    "ISA",
    "PackedWeights",
    "compute_free_energy",
    "get_include",
    "gibbs",
    "propagate_down",
    "propagate_up",
    "run_cd_step",
    "sample_bernoulli",
    "sample_categorical",
    "sample_gaussian",
    "sample_spin",
    "sigmoid",
    "softplus",
    "update_weights",
]


def get_include() -> str:
    """Return the directory in which Cython finds ``dbnpipe/kernels/cython_api.pxd``.

    Pass it in the `include_path` of `Cython.Build.cythonize`, or as ``cython -I``.
    """
    return str(Path(__file__).resolve().parents[2])
