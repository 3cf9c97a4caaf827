"""Selects the build of the compiled kernels for this CPU's best instruction set.

``ISA``, ``AVAILABLE_ISAS``, ``core``
    The selected instruction set, those that are built and that this CPU runs (slowest first), and
    the selected compiled module. The environment variable DBNPIPE_ISA overrides the selection.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from .isas import list_supported_isas

__all__ = ["AVAILABLE_ISAS", "ISA", "core"]

AVAILABLE_ISAS = [isa for isa in list_supported_isas() if find_spec(f"._{isa}", __package__)]
if not AVAILABLE_ISAS:
    raise ImportError("dbnpipe's kernels are not built for this CPU; install the package again")
ISA = os.environ.get("DBNPIPE_ISA", "").lower() or AVAILABLE_ISAS[-1]
if ISA not in AVAILABLE_ISAS:
    raise ImportError(
        f"DBNPIPE_ISA is {ISA!r}, but this CPU runs only the builds {', '.join(AVAILABLE_ISAS)}"
    )

if TYPE_CHECKING:
    from . import _baseline as core
else:
    core = import_module(f"._{ISA}", __package__)
