"""Weight matrices on the device."""

from typing import TYPE_CHECKING, Any, Self

import torch

from ..types import IDENTITY, CsrBatch, Epilogue, Float32Array
from . import cublas
from .epilogue import apply_epilogue, parse_epilogue
from .indexed_rows import multiply_csr
from .lateral import sample_sequentially
from .matmul import launch_matmul
from .views import view_matrix

if TYPE_CHECKING:
    from ..protocol import Backend

# The precision of the kernels' operands in training. As activations are stored in float32, a
# conversion to bfloat16 would cost as much as it saves.
TRAINING_PRECISION = "tf32"


class CudaMatrix:
    """The `PackedMatrix` of the CUDA back end: row-major, with rows padded by zeros.

    Attributes
    ----------
    storage : Tensor of shape (input_count, padded_output_count)
    values : Tensor of shape (input_count, output_count)
        A view of `storage`.
    precision : str
        `TRAINING_PRECISION` or "float32". See `multiply_tiles`.
    """

    def __init__(self, backend: Backend, storage: torch.Tensor, output_count: int) -> None:
        self.backend = backend
        self.storage = storage
        self.values = storage[:, :output_count]
        self.shape = (len(storage), output_count)
        self.precision = "float32"

    def assign(self, values: Float32Array) -> None:
        self.backend.assign(self.values, values)

    def to_numpy(self) -> Float32Array:
        return self.backend.copy_to_host(self.values)

    def is_finite(self) -> bool:
        return self.backend.is_finite(self.storage)

    def set_training_precision(self, precision: str | None) -> None:
        self.precision = TRAINING_PRECISION if precision else "float32"

    def compute_squared_column_norms(self) -> torch.Tensor:
        return self.values.square().sum(dim=0)

    def clip_column_norms(self, max_norm: float) -> None:
        norms = torch.linalg.vector_norm(self.storage, dim=0)
        self.storage *= max_norm / norms.clamp_(min=max_norm)

    def scale_columns(self, factors: torch.Tensor, out: Self) -> None:
        torch.mul(self.values, factors, out=out.values)

    def get_transposed(self) -> Any:
        return TransposedMatrix(self)

    def symmetrize(self) -> None:
        self.values.copy_((self.values + self.values.T) / 2)
        self.values.diagonal().zero_()

    def matmul(self, x: torch.Tensor, epilogue: Epilogue = IDENTITY, **keywords: Any) -> None:
        if isinstance(x, CsrBatch):
            apply_epilogue(multiply_csr(x, self.values), epilogue, **keywords)
        else:
            self._multiply(False, x, epilogue, **keywords)

    def matmul_transposed(
        self, x: torch.Tensor, epilogue: Epilogue = IDENTITY, **keywords: Any
    ) -> None:
        self._multiply(True, x, epilogue, **keywords)

    def sample_sequentially(
        self,
        preactivations: torch.Tensor,
        states: torch.Tensor,
        epilogue: Epilogue,
        **keywords: Any,
    ) -> None:
        sample_sequentially(self.values, preactivations, states, epilogue, **keywords)

    def _multiply(
        self,
        is_transposed: bool,
        x: torch.Tensor,
        epilogue: Epilogue,
        **keywords: Any,
    ) -> None:
        input_count, unit_count = self.shape[::-1] if is_transposed else self.shape
        x_view = view_matrix(x, "x", column_count=input_count)
        if cublas.is_large_product(len(x), input_count * unit_count, self.precision):
            product = cublas.multiply_matrices(x, self.values.T if is_transposed else self.values)
            apply_epilogue(product, epilogue, **keywords)
            return
        arguments = parse_epilogue(x.device, len(x), unit_count, epilogue, **keywords)
        weights = view_matrix(self.storage, "weights")
        launch_matmul(x_view, weights, is_transposed, unit_count, self.precision, *arguments)


class TransposedMatrix:
    """The result of `get_transposed`. It needs no copy, as the kernel reads either layout."""

    def __init__(self, source: CudaMatrix) -> None:
        self.source = source
        self.backend = source.backend
        self.shape = source.shape[::-1]
        self.values = source.values.T
        self.precision = source.precision
        self.matmul = source.matmul_transposed
