"""The instruction sets that this CPU runs. setup.py executes this file on its own."""

import numpy as np

LEVEL_BY_ISA = {"avx2": "X86_V3", "avx512": "X86_V4"}


def list_supported_isas() -> list[str]:
    """Return the names of the builds of the kernels, slowest first."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    levels = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    return ["baseline", *(isa for isa, level in LEVEL_BY_ISA.items() if level in levels)]
