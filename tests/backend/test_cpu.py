"""The CPU back end: selection of the instruction set, import cost, and pickling."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dbnpipe.backend import CPU
from dbnpipe.backend.cpu import AVAILABLE_ISAS


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("isa", AVAILABLE_ISAS)
def test_environment_variable_selects_isa(isa):
    code = "from dbnpipe.backend import CPU; print(CPU.matrix_type.__module__)"
    assert run_python(code, DBNPIPE_ISA=isa).stdout.strip() == f"dbnpipe.backend._{isa}"


def test_unknown_isa_fails_import():
    result = run_python("import dbnpipe.kernels", DBNPIPE_ISA="x")
    assert "this CPU runs only the builds baseline" in result.stderr


def test_importing_kernels_loads_no_large_dependency():
    modules = {"luigi", "msgspec", "scipy", "sklearn"}
    code = f"import sys, dbnpipe.kernels; print({modules} & set(sys.modules))"
    assert run_python(code).stdout.strip() == "set()"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_preserve_backend_identity_and_weights(clone):
    assert clone(CPU) is CPU
    matrix = clone(CPU.pack_matrix(np.eye(3, 5)))
    assert matrix.backend is CPU
    assert_array_equal(matrix.to_numpy(), np.eye(3, 5))
