"""An embedding as a product with an explicit design matrix."""

import numpy as np
from numpy.testing import assert_allclose

from dbnpipe.backend import EmbeddingFactors, EmbeddingKind, EmbeddingLayout, OptimizerStep


def create_random_problem(rng, row_count, input_count):
    """Return a layout with inputs of every kind, and rows that include invalid values."""
    kinds = (np.arange(input_count) + rng.integers(3)) % 3
    sizes = np.choose(
        kinds, [1, 2 ** rng.integers(6, size=input_count) + 1, rng.integers(1, 40, input_count)]
    )
    groups = np.unique_inverse(rng.integers(input_count, size=input_count)).inverse_indices
    inputs = np.column_stack([kinds, groups, sizes.cumsum() - sizes, sizes])
    shape = (row_count, input_count)
    candidates = [
        rng.normal(size=shape),
        rng.uniform(-0.2, 1.2, shape),
        rng.integers(-1, 42, shape),
    ]
    return EmbeddingLayout(inputs, 1.5, 0.7), np.choose(kinds, candidates).astype(np.float32)


def compute_design_matrices(layout, x):
    """Return the factor of each table row, of shape (row_count, group_count, table_row_count)."""
    inputs = layout.inputs
    design = np.zeros((len(x), inputs[:, 1].max() + 1, inputs[:, 3].sum()))
    for values, (kind, group, first_row, size) in zip(x.T, inputs, strict=True):
        for index in range(size):
            if kind == EmbeddingKind.LINEAR:
                factors = values
            elif kind == EmbeddingKind.LOOKUP:
                factors = values == index
            else:
                factors = evaluate_hat_function(values.clip(0, 1), index / (size - 1), layout)
            design[:, group, first_row + index] = layout.gain * factors
    return design


def evaluate_hat_function(values, center, layout):
    denominator = float(center).as_integer_ratio()[1]
    support = [center - 1 / denominator, center, center + 1 / denominator]
    return np.interp(values, support, [0, layout.level_decay ** np.log2(denominator), 0])


def check_embedding_kernels(backend, rng, row_count, input_count, size):
    """Compare the forward pass and one step with momentum and weight decay against NumPy."""
    to_device = getattr(backend, "to_device", np.asarray)
    layout, x = create_random_problem(rng, row_count, input_count)
    design = compute_design_matrices(layout, x)
    values, velocity = rng.standard_normal((2, design.shape[2], size), np.float32)
    table = backend.pack_matrix(values)
    out = backend.allocate_aligned(row_count + 1, design.shape[1] * size + 1)
    out[:] = 7
    backend.embed_rows(table, layout, to_device(x), out[:-1, :-1])
    result = backend.copy_to_host(out)
    assert_allclose(result[:-1, :-1], (design @ values).reshape(row_count, -1), atol=1e-4)
    assert (result[-1] == 7).all() and (result[:, -1] == 7).all()

    deltas = rng.standard_normal((row_count, design.shape[1], size), np.float32)
    factors = EmbeddingFactors(layout, to_device(x), to_device(deltas.reshape(row_count, -1)), 0.5)
    moment = backend.pack_matrix(velocity)
    backend.apply_optimizer_step(OptimizerStep(0.1, 0.2, 0.9), table, factors, moment)
    direction = 0.5 * np.einsum("rgt,rgs->ts", design, deltas) + 0.2 * values + 0.9 * velocity
    is_lookup = layout.inputs[:, 0].repeat(layout.inputs[:, 3]) == EmbeddingKind.LOOKUP
    is_skipped = (is_lookup & ~design.any(axis=(0, 1)))[:, None]
    assert_allclose(moment.to_numpy(), np.where(is_skipped, velocity, direction), atol=5e-4)
    expected = np.where(is_skipped, values, values - 0.1 * direction)
    assert_allclose(table.to_numpy(), expected, atol=1e-4)

    # The step must have left the table's padding at zero, or neighboring groups would change.
    backend.embed_rows(table, layout, to_device(x), out[:-1, :-1])
    result = backend.copy_to_host(out)
    assert_allclose(result[:-1, :-1], (design @ expected).reshape(row_count, -1), atol=1e-3)
