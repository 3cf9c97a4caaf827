"""The CPU's `Loop`: a replay has the results of direct calls, or does not take place."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from dbnpipe.backend import CPU, Epilogue, GradientFactors
from dbnpipe.backend.rng import CounterRNG

BINARY = Epilogue("sigmoid", "bernoulli")
ITERATION_COUNT = 70  # passes the full recomputation of an incremental matmul


def compare_with_direct_calls(create_function, *sequences):
    """Assert that a loop equals direct calls, and return whether it was replayed.

    `create_function(rng)` returns the function and the arrays that it updates.
    """
    direct_rng, loop_rng = CounterRNG(3, counter=5), CounterRNG(3, counter=5)
    function, expected_arrays = create_function(direct_rng)
    for index in range(ITERATION_COUNT):
        function(*(sequence[index, ...] for sequence in sequences))

    function, actual_arrays = create_function(loop_rng)
    loop = CPU.create_loop(function, loop_rng)
    loop(50, *sequences)
    loop(ITERATION_COUNT - 50, *(sequence[50:] for sequence in sequences))
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert_array_equal(CPU.copy_to_host(actual), CPU.copy_to_host(expected))
    assert loop_rng.counter == direct_rng.counter
    return loop.recording is not None


@pytest.mark.parametrize(("chain_count", "thread_count"), [(1, 1), (5, 2), (150, 1), (150, 3)])
def test_replayed_sweeps_use_new_keys(chain_count, thread_count):
    weights = np.random.default_rng(0).normal(size=(70, 130))

    def create_sweep(rng):
        matrix = CPU.pack_matrix(weights)
        incremental = CPU.create_incremental_matmul(matrix, chain_count)
        visible = CPU.allocate_aligned(chain_count, 70)
        hidden = CPU.allocate_aligned(chain_count, 130)

        def run_sweep():
            incremental.matmul(visible, BINARY, sample=hidden, key=rng.next_key() ^ 3)
            matrix.matmul_transposed(hidden, BINARY, sample=visible, key=rng.next_key())

        return run_sweep, [visible, hidden]

    with threadpool_limits(thread_count):
        assert compare_with_direct_calls(create_sweep)


def test_replay_reads_each_item_and_transposes_updated_weights():
    generator = np.random.default_rng(0)
    batches = generator.normal(size=(ITERATION_COUNT, 300, 9)).astype(np.float32)
    row_scales = generator.normal(size=(ITERATION_COUNT, 300)).astype(np.float32) / 300

    def create_step(_):
        matrix = CPU.create_matrix(9, 9)
        out = CPU.allocate_aligned(300, 9)

        def take_step(batch, scales):
            matrix.get_transposed().matmul(batch, Epilogue("sigmoid"), mean=out)
            CPU.accumulate_gradient(matrix, [GradientFactors(batch, out, scales)])

        return take_step, [matrix, out]

    assert compare_with_direct_calls(create_step, batches, row_scales)


def scatter_rows(state, item):
    order = CPU.xp.astype(item[:, 0] > 0, np.intp)
    state[order] = state[order] * 0.5 + 1


REPLAYABLE_OPERATIONS = {
    "in place": lambda state, item: state.__imul__(0.5).__iadd__(item),
    "denormal": lambda state, item: state.__imul__(0.25),
    "broadcast": lambda state, item: state.__setitem__(..., item[0] / 3 - state[:, :1] * 0.5),
    "overlap": lambda state, item: state[1:].__isub__(state[:-1] * 0.1 + item[1:]),
    "shift": lambda state, item: state.__setitem__(slice(1, None), state[:-1]),
    "reduction": lambda state, item: state.__iadd__(item.mean(axis=0) + item.sum() + item[1, 2]),
    "float64": lambda state, item: state.__iadd__(item.astype(float) / 3),
    "function": lambda state, item: state.__iadd__(np.where(item > 0, CPU.xp.exp(item), 2)),
    "constant": lambda state, item: state.__iadd__(CPU.xp.ones(3, np.float32).__iadd__(item[0])),
    "copy": lambda state, item: state.__iadd__(item.T.reshape(4, 3).copy()),
    "kernel result": lambda state, item: state.__iadd__(CPU.apply_elementwise(item.T, BINARY).T),
    "index array": scatter_rows,
}
UNREPLAYABLE_OPERATIONS = {
    "number": lambda state, item: state.__iadd__(float(item[0, 0])),
    "branch": lambda state, item: state.__iadd__(1 if item.sum() > 0 else 2),
    "mask": lambda state, item: state.__iadd__(item[item > 0].sum()),
    "variable shape": lambda state, item: state.__iadd__(len(np.flatnonzero(item > 0))),
    "unknown method": lambda state, item: state.__iadd__(item.flatten()[:3]),
    "kernel number": lambda state, item: state.__iadd__(CPU.compute_value_range(item)[0]),
}


@pytest.mark.parametrize("name", REPLAYABLE_OPERATIONS | UNREPLAYABLE_OPERATIONS)
def test_array_operations_are_replayed_only_if_that_is_exact(name):
    items = np.random.default_rng(0).normal(size=(ITERATION_COUNT, 4, 3)).astype(np.float32)

    def create_step(_):
        state = np.arange(12, dtype=np.float32).reshape(4, 3)

        def take_step(item):
            (REPLAYABLE_OPERATIONS | UNREPLAYABLE_OPERATIONS)[name](state, item)

        return take_step, [state]

    assert compare_with_direct_calls(create_step, items) == (name in REPLAYABLE_OPERATIONS)


def test_key_that_python_uses_prevents_the_replay():
    def create_step(rng):
        counts = np.zeros(5, np.float32)

        def take_step():
            counts[rng.next_key() % 5] += 1

        return take_step, [counts]

    assert not compare_with_direct_calls(create_step)


def test_code_from_outside_the_package_is_not_replayed():
    class Counter:
        count = 0

    def create_step(_):
        counter = Counter()
        total = np.zeros(1, np.float32)

        def take_step():
            counter.count += 1
            total[:] += counter.count

        return take_step, [total]

    assert not compare_with_direct_calls(create_step)


def test_replay_is_interrupted_by_a_signal():
    def raise_timeout(signal_number, frame):
        raise TimeoutError

    matrix = CPU.create_matrix(3, 3)
    x = CPU.allocate_aligned(2, 3)
    loop = CPU.create_loop(lambda: matrix.matmul(x), CounterRNG(0))
    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            loop(2**60)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def test_replay_rejects_a_short_or_misshapen_sequence():
    loop = CPU.create_loop(lambda item: None, CounterRNG(0))
    loop(50, np.zeros((50, 3)))
    for sequence in np.zeros((4, 3)), np.zeros((5, 4)), np.zeros((5, 3), np.float32):
        with pytest.raises(ValueError, match=r"sequences\[0\] must have 5 items"):
            loop(5, sequence)
