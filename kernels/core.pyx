"""The root of the extension module, which setup.py compiles once per instruction set.

The included bindings validate their arguments, fill a job struct and launch its worker from one of
the .pxd files. They share the imports below, and dbnpipe/backend/protocol.py documents them.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from runtime.layout cimport MatrixView, PanelMatrix, count_vectors, get_row
from runtime.parallel cimport EPILOGUE_COST, HAS_OPENMP, LOAD_COST, MIN_WORK_PER_THREAD
from runtime.scratch cimport get_shared_scratch, initialize_scratch
from runtime.simd cimport (
    BUILD_HAS_INT16, CACHE_LINE_FLOATS, LANES, align_to_cache_line, ceil_div, cpu_has_bfloat16,
    cpu_has_fast_int16, vec,
)
from runtime.thread_count cimport get_thread_limit

import numpy as np

from dbnpipe.backend.types import IDENTITY, CsrBatch

cnp.import_array()
initialize_scratch()

OPENMP = HAS_OPENMP
REDUCED_PRECISION = "int16" if BUILD_HAS_INT16 else "bfloat16" if cpu_has_bfloat16() else "float32"
FASTEST_PRECISION = "float32" if BUILD_HAS_INT16 and not cpu_has_fast_int16() else REDUCED_PRECISION

include "bindings/array_checks.pyx"
include "bindings/threads.pyx"
include "bindings/recording.pyx"
include "bindings/memory.pyx"
include "bindings/sampling.pyx"
include "bindings/double_relu.pyx"
include "bindings/multinomial.pyx"
include "bindings/losses.pyx"
include "bindings/packed_matrix.pyx"
include "bindings/incremental_matmul.pyx"
include "bindings/sampled_matmul.pyx"
include "bindings/parameters.pyx"
include "bindings/embedding.pyx"
include "bindings/optimizers.pyx"
include "bindings/sparse_update.pyx"
include "bindings/tiled_convolution.pyx"
include "bindings/convolution.pyx"
include "bindings/images.pyx"
include "bindings/hmc.pyx"
include "bindings/spiking.pyx"
include "bindings/recurrence.pyx"
include "bindings/nogil_api.pyx"
