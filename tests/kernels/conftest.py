import pytest

from dbnpipe import kernels
from dbnpipe.backend import CPU, cpu


@pytest.fixture
def public(core, monkeypatch):
    """`dbnpipe.kernels`, running on each instruction set that this CPU supports."""
    monkeypatch.setattr(cpu, "core", core)
    for name, value in vars(cpu.CpuBackend()).items():
        monkeypatch.setattr(CPU, name, value)
    previous_backend = core.create_matrix(1, 1).backend
    core.register_backend(CPU)
    yield kernels
    core.register_backend(previous_backend)
