"""The restrictions of a GPU, imposed on CPU tensors, so that the interpreter finds violations."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from dbnpipe.backend.cuda.overlap import Readiness, track_accesses

aten = torch.ops.aten
SYNCHRONIZING_OPERATIONS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}


class OperationTape(TorchDispatchMode):
    """Like a CUDA graph, this records operations with their arguments, and defers their effects."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        assert operation.overloadpacket not in SYNCHRONIZING_OPERATIONS, f"captured {operation}"
        if operation.overloadpacket is aten.lift_fresh:
            assert arguments[0].ndim == 0, "captured a transfer from the host"
        if operation.overloadpacket in (aten.index, aten.index_put_):
            has_mask = any(index is not None and index.dtype == bool for index in arguments[1])
            is_fill = len(arguments) > 2 and arguments[2].ndim == 0
            assert is_fill or not has_mask, "captured indexing by a mask"
        if operation._schema.is_mutable:
            self.calls.append(lambda: operation(*arguments, **keywords))
            return keywords.get("out", arguments[0])
        # Outputs are computed from stale inputs here, so indices may be out of range.
        safe_arguments = torch.utils._pytree.tree_map(_zero_indices, arguments)
        if operation.is_view or operation.overloadpacket in (aten._unsafe_view, aten.empty):
            return operation(*arguments, **keywords)
        outputs = operation(*safe_arguments, **keywords)

        def recompute_outputs():
            results = tree_leaves(operation(*arguments, **keywords))
            for output, result in zip(tree_leaves(outputs), results, strict=True):
                if output is not None:
                    output.copy_(result)

        self.calls.append(recompute_outputs)
        return outputs

    def replay(self):
        for call in self.calls:
            call()


def _zero_indices(value):
    is_index = isinstance(value, torch.Tensor) and value.dtype == torch.int64
    return torch.zeros_like(value) if is_index else value


def emulate_gpu_restrictions(monkeypatch):
    """Replace CUDA graphs by tapes, and forbid the implicit conversion of tensors to NumPy."""
    run_kernel = GridExecutor.__call__

    def reject_transfer(*arguments, **keywords):
        raise TypeError("a device tensor cannot be read on the host here")

    def capture_graph(function):
        tape = OperationTape()

        last_waiting_index = 0

        def record_kernel(*arguments, **keywords):
            """A kernel that does not wait overtakes all those that may still be running."""
            nonlocal last_waiting_index
            if keywords.get("readiness") != Readiness.EVERYTHING:
                last_waiting_index = len(tape.calls)
            tape.calls.insert(last_waiting_index, lambda: run_kernel(*arguments, **keywords))

        with monkeypatch.context() as patch, tape, track_accesses(lambda: len(tape.calls)):
            patch.setattr(GridExecutor, "__call__", record_kernel)
            patch.setattr(torch.Tensor, "numpy", reject_transfer)
            patch.setattr(torch.Tensor, "tolist", reject_transfer)
            patch.setattr(torch, "from_numpy", reject_transfer)
            function()
        return tape.replay

    monkeypatch.setattr("dbnpipe.backend.cuda.recording.capture_graph", capture_graph)
    monkeypatch.setattr(torch.Tensor, "__array__", reject_transfer)
