"""Independence from the thread count, the thread autotuner, and forking."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from dbnpipe import kernels
from dbnpipe.backend import Epilogue, OptimizerStep
from dbnpipe.backend.cpu import ThreadAutotuner, get_thread_count
from dbnpipe.backend.cpu import core as selected_core
from tests.support.numpy_reference import to_float32

requires_openmp = pytest.mark.skipif(not selected_core.OPENMP, reason="built without OpenMP")


@pytest.mark.parametrize(
    ("row_count", "input_count", "output_count"),
    [(10, 784, 500), (201, 333, 30), (1, 900, 1900), (97, 70, 650), (150, 130, 140), (700, 90, 99)],
)
@pytest.mark.parametrize("use_16_bits", [False, True])
def test_training_kernels_are_independent_of_thread_count(
    core, use_16_bits, row_count, input_count, output_count
):
    def run_training_step(thread_count):
        rng = np.random.default_rng(0)
        x = to_float32(rng, row_count, input_count, density=0.6)
        bias = to_float32(rng, output_count)
        matrix = core.pack_matrix(to_float32(rng, input_count, output_count) / 20)
        matrix.set_training_precision(core.REDUCED_PRECISION if use_16_bits else None)
        moments = [core.zeros_like(matrix), core.zeros_like(matrix)]
        mean = core.allocate_aligned(row_count, output_count)
        sample = core.allocate_aligned(row_count, output_count)
        reconstruction = core.allocate_aligned(row_count, input_count)
        with threadpool_limits(thread_count):
            assert core.get_thread_count() == (thread_count if core.OPENMP else 1)
            binary = Epilogue("sigmoid", "bernoulli")
            matrix.matmul(x, binary, bias=bias, mean=mean, sample=sample, key=1)
            matrix.matmul_transposed(mean, Epilogue(noise="gaussian"), sample=reconstruction, key=2)
            factors = [(x, mean, 1), (reconstruction, sample, -1)]
            adamw = OptimizerStep(0.1, weight_decay=0.01, momentum=0.9, beta2=0.99)
            core.apply_optimizer_step(OptimizerStep(0.1), matrix, factors)
            core.apply_optimizer_step(adamw, matrix, factors, *moments)
            core.apply_optimizer_step(OptimizerStep(0.1), bias, factors)
            return mean, sample, reconstruction, matrix.get_transposed().to_numpy(), bias

    expected_arrays = run_training_step(1)
    for thread_count in (2, 3, 7, 64):
        for actual, expected in zip(run_training_step(thread_count), expected_arrays, strict=True):
            assert actual.tobytes() == expected.tobytes()


class SimulatedClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds

    def simulate_steps(self, autotuner, step_count, seconds_by_thread_count):
        """Return the thread count of each step."""
        thread_counts = []
        for _ in range(step_count):
            autotuner.record_step()
            thread_counts.append(get_thread_count())
            self.seconds += seconds_by_thread_count[get_thread_count()]
        return thread_counts


@requires_openmp
@pytest.mark.parametrize(
    ("seconds_by_thread_count", "expected"),
    [
        ({1: 2e-5, 4: 3e-5}, [4] * 7 + [1] * (7 + 400 + 7) + [4] * 7 + [1] * 10),
        ({1: 2e-5, 4: 1e-5}, [4] * 7 + [1] * 7 + [4] * (400 + 7) + [1] * 7 + [4] * 10),
        ({1: 1e-3, 4: 3e-3}, [4] * 438),
    ],
    ids=["serial_is_faster", "parallel_is_faster", "long_steps_skip_trials"],
)
def test_autotuner_alternates_trials_with_faster_choice(seconds_by_thread_count, expected):
    clock = SimulatedClock()
    with threadpool_limits(4), ThreadAutotuner(clock=clock) as autotuner:
        assert clock.simulate_steps(autotuner, 438, seconds_by_thread_count) == expected


@requires_openmp
def test_autotuner_limit_is_thread_local_and_restored_on_exit():
    clock = SimulatedClock()
    with threadpool_limits(4), ThreadPoolExecutor(1) as executor:
        executor.submit(selected_core.set_thread_count, 3).result()
        with pytest.raises(InterruptedError), ThreadAutotuner(clock=clock) as autotuner:
            clock.simulate_steps(autotuner, 20, {1: 2e-5, 4: 3e-5})
            with ThreadAutotuner() as nested:
                nested.record_step()
            assert get_thread_count() == 1
            assert executor.submit(get_thread_count).result() == 3
            raise InterruptedError
        assert get_thread_count() == 4


def test_autotuner_rejects_step_outside_context():
    with pytest.raises(RuntimeError, match="inside `with"):
        ThreadAutotuner().record_step()


def sum_large_sigmoid(_):
    return kernels.sigmoid(np.zeros(10**6)).sum()


def test_fork_after_parallel_kernel_does_not_deadlock():
    with threadpool_limits(2):
        expected = sum_large_sigmoid(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(sum_large_sigmoid, range(2)).get(timeout=30) == [expected] * 2
