"""The readiness of captured kernels, from their accesses."""

import torch

from dbnpipe.backend.cuda.overlap import Accesses, AccessTracker, Readiness


def test_readiness_follows_from_kernels_in_flight():
    weights, x, first, second, third = torch.zeros(5, 4)
    operations = []
    tracker = AccessTracker(lambda: len(operations))

    def schedule_kernel(*tensors):
        with tracker.schedule_kernel(Accesses(*tensors)) as readiness:
            operations.append(tensors)
        return readiness

    assert schedule_kernel(weights, x, first) == Readiness.NOTHING
    assert schedule_kernel(weights, x, second) == Readiness.EVERYTHING
    assert schedule_kernel(weights, [x, (first[3:],)], third) == Readiness.WEIGHTS
    assert schedule_kernel((), (), x) == Readiness.WEIGHTS  # it overwrites an input
    assert schedule_kernel(x, (), first) == Readiness.NOTHING
    operations.append("an operation of PyTorch")
    assert schedule_kernel((), (), second) == Readiness.NOTHING
