"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import numpy as np
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined

from dbnpipe.backend.devices import get_backend  # noqa: E402
from tests.cuda.graph_emulation import emulate_gpu_restrictions  # noqa: E402

requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _emulate_gpu(monkeypatch):
    if HAS_GPU:
        yield
        return
    emulate_gpu_restrictions(monkeypatch)
    with np.errstate(all="ignore"):  # the interpreter also computes the masked lanes
        yield


@pytest.fixture
def cuda():
    return get_backend("cuda")


@pytest.fixture
def full_precision(monkeypatch):
    """Train in float32 instead of TF32 and float16, so that every sample equals the CPU's."""
    from dbnpipe.backend.cuda import matrix

    monkeypatch.setattr(matrix, "TRAINING_PRECISION", "float32")
    monkeypatch.setattr(
        get_backend("cuda"), "create_incremental_matmul", lambda weights, _: weights
    )
