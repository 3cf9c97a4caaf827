"""Timing of competing implementations, each in a separate process, in alternating rounds."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

ROUND_SECONDS = 0.3  # a shorter case is repeated for this long in each round
MIN_SAMPLE_SECONDS = 0.005  # shorter calls are timed in groups
BLAS_SPIN_SECONDS = 0.2  # idle BLAS threads spin for up to this long


class Case(NamedTuple):
    """The call to time and, optionally, an untimed call that returns the quality of its result.

    `run` does the workload `repetition_count` times, by which its time is divided.
    """

    run: Callable
    evaluate: Callable | None = None
    repetition_count: int = 1


@dataclass
class Implementation:
    """One side of a comparison.

    Attributes
    ----------
    prepare : callable
        Picklable, and called without arguments in the worker process. It does the untimed setup
        and returns a `Case`, or None if the library does not support the workload.
    environment : dict
        Environment variables for the worker process.
    """

    prepare: Callable
    environment: dict = field(default_factory=dict)


class Measurement(NamedTuple):
    """The time of one call, and the quality of its result if the case reports one."""

    seconds: float
    quality: Any


def measure_implementations(implementations, round_count=3, statistic=min):
    """Time each implementation after a warm-up, which excludes compilation.

    Parameters
    ----------
    implementations : dict of str to Implementation
    round_count : int
        The number of turns that each implementation gets.
    statistic : callable
        Reduces the timings of all rounds to one number.

    Returns
    -------
    measurements : dict of str to Measurement
        Without the implementations that do not support the workload.
    """
    workers = {}
    for name, implementation in implementations.items():
        worker = get_worker(name, *implementation.environment.items())
        if worker.call_method(CaseRunner.prepare_case, implementation.prepare):
            workers[name] = worker
    timings: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(round_count):
        for name, worker in workers.items():
            timings[name] += worker.call_method(CaseRunner.time_round)
    return {
        name: Measurement(statistic(timings[name]), worker.call_method(CaseRunner.evaluate_quality))
        for name, worker in workers.items()
    }


def measure_without_warmup(implementations, round_count):
    """Run each implementation once per round, and return its fastest `Measurement` by name.

    This is for cases that take minutes. The quality is the return value of `Case.run`.
    """
    measurements: dict[str, list[Measurement]] = {name: [] for name in implementations}
    for _ in range(round_count):
        for name, implementation in implementations.items():
            worker = get_worker(name, *implementation.environment.items())
            measurements[name].append(
                worker.call_method(CaseRunner.run_once, implementation.prepare)
            )
    return {name: min(runs, key=attrgetter("seconds")) for name, runs in measurements.items()}


def time_call(function, *arguments):
    """Call `function` once in this process, and return its result and the elapsed seconds."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start_time


def time_repeated_calls(function, call_count):
    """Return the mean seconds per call of `function`."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start_time) / call_count


@contextlib.contextmanager
def override_environment(variables):
    """Set environment `variables` for the processes that start inside the block."""
    original_variables = dict(os.environ)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # if inherited, they slow the baselines
        os.environ.pop(name, None)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_variables)


class CaseRunner:
    """The state of a worker process: its current case."""

    case: Case
    calls_per_sample: int

    def prepare_case(self, prepare):
        """Set up and warm up a case. Return False if the workload is unsupported."""
        case = prepare()
        if case is None:
            return False
        self.case = case
        self.calls_per_sample = 1
        warmup_seconds = time_repeated_calls(case.run, 1)
        if warmup_seconds < 1:
            call_seconds = time_repeated_calls(case.run, 1)
            self.calls_per_sample = max(1, int(MIN_SAMPLE_SECONDS / call_seconds))
        time.sleep(BLAS_SPIN_SECONDS)  # the setup may have used BLAS
        return True

    def time_round(self):
        """Repeat the case for `ROUND_SECONDS`, and return each sample's seconds per call."""
        deadline = time.perf_counter() + ROUND_SECONDS
        timings = []
        while time.perf_counter() < deadline:
            seconds = time_repeated_calls(self.case.run, self.calls_per_sample)
            timings.append(seconds / self.case.repetition_count)
        return timings

    def evaluate_quality(self):
        if self.case.evaluate is None:
            return None
        return float(self.case.evaluate())

    def run_once(self, prepare):
        quality, seconds = time_call(prepare().run)
        return Measurement(seconds, quality)


class Worker:
    """A process that is suspended between calls, so that its spinning threads use no CPU time."""

    def __init__(self, environment):
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        process = context.Process(target=serve_requests, args=(child_connection,))
        with override_environment(environment):
            process.start()
        atexit.register(process.kill)
        child_connection.close()
        assert process.pid is not None
        self.pid = process.pid

    def call_method(self, method, *arguments):
        """Call a `method` of the worker's `CaseRunner`, and return its result."""
        os.kill(self.pid, signal.SIGCONT)
        self.connection.send((method, arguments))
        result = self.connection.recv()
        os.kill(self.pid, signal.SIGSTOP)
        return result


@cache
def get_worker(name, *environment_items):
    """Return the worker for an implementation's `name` and environment, starting it if needed."""
    return Worker(dict(environment_items))


def serve_requests(connection):
    """Execute the requests of `Worker.call_method` until the process is killed."""
    warnings.simplefilter("ignore")  # scikit-learn warns that one epoch did not converge
    runner = CaseRunner()
    while True:
        method, arguments = connection.recv()
        connection.send(method(runner, *arguments))
