"""Builds kernels/core.pyx once for each instruction set. The rest is in pyproject.toml.

DBNPIPE_BUILD selects the instruction sets: "all", which is the default, the "fastest" one that this
CPU runs, or the "slower" ones.
"""

import os
import platform
import runpy
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

type Flags = tuple[list[str], list[str]]  # for compiling, and for linking

AVX2_FLAGS = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mpopcnt"]
ISA_FLAGS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    ISA_FLAGS["avx2"] = AVX2_FLAGS
    ISA_FLAGS["avx512"] = [
        *AVX2_FLAGS,
        "-mavx512f",
        "-mavx512vl",
        "-mavx512bw",
        "-mavx512dq",
        "-mprfchw",
    ]

COMPILE_FLAGS = ["-O3", "-g0", "-fno-trapping-math", "-fno-math-errno", "-fno-wrapv"]
MACROS = [
    ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
    # Tile sizes are function arguments, and must be inlined as constants to fit in registers.
    ("CYTHON_INLINE", "inline __attribute__((always_inline))"),
]
KERNEL_SOURCES = sorted(str(path) for path in Path("kernels").rglob("*.p[xy][dx]"))
DIRECTIVES = {"language_level": 3, "cdivision": True, "nonecheck": True}
# For GCC and Clang, then for Apple Clang
OPENMP_CANDIDATES = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_pause_resource_all(omp_pause_soft); }"
# GCC then compiles the one translation unit on all cores. Clang rejects the second flag.
PARALLEL_FLAGS = ["-flto=auto", "-flto-partition=balanced"]
EMPTY_PROBE = "int main(void) { return 0; }"


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        flags = [self.find_supported_flags(OPENMP_CANDIDATES, OPENMP_PROBE)]
        if not any(flags[0]):
            print("This compiler has no OpenMP, so dbnpipe will use one thread.", file=sys.stderr)
        if len(self.extensions) == 1:  # several extensions already compile in parallel
            flags.append(self.find_supported_flags([(PARALLEL_FLAGS, PARALLEL_FLAGS)], EMPTY_PROBE))
        for extension in self.extensions:
            extension.sources = generate_c_sources(extension)
            for compile_flags, link_flags in flags:
                extension.extra_compile_args += compile_flags
                extension.extra_link_args += link_flags
        self.parallel = self.parallel or os.cpu_count()
        super().build_extensions()

    def find_supported_flags(self, candidates: list[Flags], program: str) -> Flags:
        """Return the first of `candidates` that builds the C `program`, or no flags."""
        with tempfile.TemporaryDirectory() as directory:
            probe = Path(directory, "probe.c")
            probe.write_text(program)
            for compile_flags, link_flags in candidates:
                try:
                    objects = self.compiler.compile(
                        [str(probe)], directory, extra_postargs=compile_flags
                    )
                    self.compiler.link_executable(
                        objects, "probe", directory, extra_postargs=link_flags
                    )
                except CompileError, LinkError:
                    continue
                return compile_flags, link_flags
        return [], []


def generate_c_sources(extension: Extension) -> list[str]:
    """Run Cython. This is not done at import, because pip imports this file several times."""
    (translated,) = cythonize(
        extension,
        include_path=["kernels"],
        build_dir=f"build/{extension.name}",
        compiler_directives=DIRECTIVES,
    )
    return translated.sources


def select_isas() -> list[str]:
    *slower, fastest = runpy.run_path("dbnpipe/backend/isas.py")["list_supported_isas"]()
    choices = {"all": list(ISA_FLAGS), "fastest": [fastest], "slower": slower}
    return choices[os.environ.get("DBNPIPE_BUILD", "all")]


def create_extension(isa: str) -> Extension:
    return Extension(
        f"dbnpipe.backend._{isa}",
        ["kernels/core.pyx"],
        depends=KERNEL_SOURCES,
        include_dirs=[numpy.get_include()],
        define_macros=MACROS,
        extra_compile_args=COMPILE_FLAGS + ISA_FLAGS[isa],
    )


setup(
    # pyproject.toml maps dbnpipe.tasks to the top-level directory tasks/.
    packages=[
        *find_packages(include=["dbnpipe", "dbnpipe.*"]),
        *(f"dbnpipe.{name}" for name in find_packages(include=["tasks", "tasks.*"])),
    ],
    ext_modules=list(map(create_extension, select_isas())),
    cmdclass={"build_ext": BuildKernels},
)
