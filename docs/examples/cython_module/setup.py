"""Builds parallel_gibbs.pyx with `python setup.py build_ext --inplace`."""

import sys

from Cython.Build import cythonize
from setuptools import Extension, setup

import dbnpipe.kernels

# Only `prange` needs these flags; without them it runs serially.
OPENMP_FLAGS = ["-fopenmp"] if sys.platform == "linux" else []

extension = Extension(
    "parallel_gibbs",
    ["parallel_gibbs.pyx"],
    extra_compile_args=OPENMP_FLAGS,
    extra_link_args=OPENMP_FLAGS,
)
setup(ext_modules=cythonize(extension, include_path=[dbnpipe.kernels.get_include()]))
