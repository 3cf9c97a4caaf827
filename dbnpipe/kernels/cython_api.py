"""The run-time half of cython_api.pxd: a module that cimports those functions imports this one."""

from ..backend.cpu import core

# Cython looks up cimported functions here. The prefix avoids name conflicts inside `core`.
__pyx_capi__ = {name.removeprefix("nogil_"): capsule for name, capsule in core.__pyx_capi__.items()}
