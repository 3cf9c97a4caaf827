"""Adaptation of the thread count during training."""

import os
import subprocess
import sys

import pytest
from threadpoolctl import threadpool_limits

from dbnpipe.backend.cpu import ThreadAutotuner, core, get_thread_count

OVERSUBSCRIPTION_SCRIPT = """
import os, time, numpy as np, threadpoolctl
from dbnpipe import RBM

x = np.random.default_rng(0).random((3000, 500))

def measure_fit_seconds(thread_count):
    with threadpoolctl.threadpool_limits(thread_count):
        start = time.perf_counter()
        RBM(500, n_iter=4).fit(x)
        return time.perf_counter() - start

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(measure_fit_seconds(2) / measure_fit_seconds(1))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.system
def test_two_threads_on_one_core_do_not_stall():
    command = [sys.executable, "-c", OVERSUBSCRIPTION_SCRIPT]
    slowdown = float(subprocess.run(command, capture_output=True, check=True).stdout)
    assert slowdown < 5  # about 100 if the thread count never backs off


@pytest.mark.skipif(not core.OPENMP, reason="needs OpenMP")
def test_autotuner_selects_faster_thread_count():
    elapsed_seconds = 0.0

    def measure_serial_fraction(autotuner, seconds_by_thread_count):
        nonlocal elapsed_seconds
        thread_counts = []
        for _ in range(5000):
            autotuner.record_step()
            thread_counts.append(get_thread_count())
            elapsed_seconds += seconds_by_thread_count[get_thread_count()]
        return thread_counts[500:].count(1) / 4500

    with threadpool_limits(4):
        with ThreadAutotuner(clock=lambda: elapsed_seconds) as autotuner:
            assert measure_serial_fraction(autotuner, {1: 2e-5, 4: 3e-5}) > 0.97
            assert 0 < measure_serial_fraction(autotuner, {1: 2e-5, 4: 1e-5}) < 0.03
            assert measure_serial_fraction(autotuner, {1: 1e-2, 4: 3e-3}) == 0  # long steps
        assert get_thread_count() == 4
