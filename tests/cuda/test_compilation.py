import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dbnpipe.backend import cuda


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability):
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    kernel_names = set(re.findall(r"def (?!wait|launch|schedule|_)(\w+_kernel)\(", sources))
    process = subprocess.run(
        [sys.executable, "-m", "tests.cuda.compile_kernels", capability],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert set(process.stdout.split()) == kernel_names
