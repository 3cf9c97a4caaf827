"""Imputation of missing values by Gibbs sampling in the first machine of a stack."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import CPU, Conditioning, Float32Array
from dbnpipe.backend.rng import UNIFORM, CounterRNG, hash_rows
from dbnpipe.boltzmann.collapsed import supports_collapsed_sampling
from dbnpipe.boltzmann.imputation import (
    estimate_means_by_collapsed_sampling,
    estimate_missing_means,
    sample_missing,
)
from dbnpipe.preprocessing.conversion import to_float32
from dbnpipe.stack.conditions import check_can_clamp, encode_clamp
from dbnpipe.stack.machine_stack import MachineStack
from dbnpipe.stack.sampling import constrain_rows, decode_visible, select_visible_output
from dbnpipe.utils.blockwise import Rows, to_dense


def impute_block(
    stack: MachineStack, block: Rows, *, draw: bool, sweep_count: int, seed: int
) -> NDArray[Any]:
    """Return a dense copy of encoded rows in which each NaN is imputed.

    Parameters
    ----------
    stack : MachineStack
    block : ndarray or sparse matrix of shape (row_count, column_count)
    draw : bool
        Whether to use one sample in place of the conditional mean.
    sweep_count : int
    seed : int
        With the row's values, it determines the row's random draws.
    """
    check_can_clamp(stack.preprocessor, "impute")
    level = stack.levels[0]
    values = to_dense(block)
    values = values.astype(np.result_type(values, np.float32))
    incomplete_indices = np.flatnonzero(np.isnan(values).any(axis=1))
    for chunk in stack.iterate_chain_blocks(len(incomplete_indices)):
        indices = incomplete_indices[chunk]
        rows = values[indices]
        visible = encode_clamp(stack, rows)
        uniforms = None
        rng = CounterRNG(seed)  # the same keys in every block: no row depends on its position
        draw_uniforms = partial(_draw_uniforms_by_row, rows, rng if draw else None)
        if draw:
            # Rows in the same bins have equal visible states, but need independent draws.
            seed_rows = to_float32(rows) if stack.preprocessor.is_discretized else None
            state = sample_missing(level.machine, visible, sweep_count, rng, seed_rows)
            visible = select_visible_output(level, state)
            uniforms = draw_uniforms(rows.shape[1])
        elif stack.preprocessor.is_discretized and supports_collapsed_sampling(level.machine):
            visible = estimate_means_by_collapsed_sampling(level.machine, visible, sweep_count, rng)
        else:
            visible = estimate_missing_means(level.machine, visible, sweep_count, rng)
        estimates = stack.preprocessor.postprocess_samples(decode_visible(stack, visible), uniforms)
        values[indices] = constrain_rows(stack, estimates, rows, draw_uniforms)
    return values


def _draw_uniforms_by_row(rows: NDArray[Any], rng: CounterRNG | None, count: int) -> Float32Array:
    """Draw `count` numbers in [0, 1) per row, seeded by its content. Without `rng`, all are 0.5."""
    uniforms = np.full((len(rows), count), 0 if rng else 0.5, np.float32)
    if rng is None:
        return uniforms
    conditioning = Conditioning(row_seeds=hash_rows(to_float32(rows), rng.seed))
    CPU.apply_epilogue(
        uniforms, UNIFORM, sample=uniforms, key=rng.next_key(), conditioning=conditioning
    )
    return uniforms
