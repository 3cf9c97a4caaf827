"""The suites that need a GPU."""

from benchmarks.gpu.suites import run_gpu_recipe_suite, run_gpu_suite

__all__ = ["run_gpu_recipe_suite", "run_gpu_suite"]
