"""What an RBM's weights say about its columns: effective couplings and single-mutant scores."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dbnpipe.backend import Float32Array, Float64Array, IndexArray
from dbnpipe.boltzmann.machine import LayerState, Machine
from dbnpipe.boltzmann.pseudo_likelihood import Neighborhood
from dbnpipe.boltzmann.units import Categorical
from dbnpipe.errors import InputError
from dbnpipe.layers.dense import Dense
from dbnpipe.limits import MAX_COUPLED_UNITS, check_limit
from dbnpipe.preprocessing.bins import Bins
from dbnpipe.preprocessing.levels import CategoryLevels, Levels
from dbnpipe.stack.machine_stack import MachineStack
from dbnpipe.tables.codecs import decode_column
from dbnpipe.tables.fasta import GAP
from dbnpipe.tables.schema import OTHER_CATEGORY, Column, make_positional_name
from dbnpipe.utils.blockwise import Rows

MISSING_STATE = "(missing)"
OTHER_STATE = OTHER_CATEGORY
DIFFERENCE_STEP = 0.05  # of a pre-activation


class VisibleUnits:
    """The column and the state of each feature unit of a stack's first machine, an RBM.

    Attributes
    ----------
    machine : Machine
    columns : ndarray of shape (unit_count,)
        The index of each unit's raw column.
    column_names : list of str
        By raw column.
    states : list of str
        Empty for a unit that holds a number.
    """

    def __init__(self, stack: MachineStack) -> None:
        level = stack.levels[0]
        preprocessor = stack.preprocessor
        encoder = preprocessor.column_encoder
        self.machine: Machine = level.machine
        is_dense_rbm = self.machine.is_restricted and type(self.machine.couplings[0]) is Dense
        if not (is_dense_rbm and encoder) or preprocessor.whitener or self.machine.lateral_weights:
            raise InputError("this requires an RBM with dense weights, and no whitening or PCA")
        columns = [Column(make_positional_name(i), "number") for i in range(len(encoder.means))]
        if preprocessor.schema:
            columns = preprocessor.schema.columns
        states = [""] * len(encoder.numeric_columns)
        for levels in encoder.levels:
            states += _describe_levels(levels, columns[levels.column])
        states += [MISSING_STATE] * len(encoder.incomplete_columns)

        indices = level.visible_encoder.source_columns
        indices = np.arange(encoder.width) if indices is None else indices
        self.columns: IndexArray = encoder.source_columns[indices]
        self.column_names = [column.name for column in columns]
        self.states = [states[index] for index in indices]

    def to_table(self) -> pa.Table:
        """Return the columns `column` and `state`, with one row per unit."""
        names = pa.array(self.column_names).take(self.columns)
        return pa.table({"column": names, "state": pa.array(self.states)})

    @property
    def weights(self) -> Float32Array:
        """Of shape (unit_count, hidden_count)."""
        return self.machine.couplings[0].to_numpy()[: len(self.columns)]


def _describe_levels(levels: Levels, column: Column) -> list[str]:
    if isinstance(levels, Bins):
        edges = levels.edges.tolist()
        if column.kind not in ("number", "integer"):
            edges = decode_column(column, levels.edges).to_pylist()
        texts = [f"{edge:.6g}" if isinstance(edge, float) else str(edge) for edge in edges]
        return [f"({lower}, {upper}]" for lower, upper in pairwise(["-inf", *texts, "inf"])]
    assert isinstance(levels, CategoryLevels)
    values: list[Any] = decode_column(column, levels.codes.astype(float)).to_pylist()
    texts = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in values]
    return texts + [OTHER_STATE] * levels.has_other


def create_weight_table(stack: MachineStack) -> pa.Table:
    """Return one row per visible unit: `column`, `state`, `bias`, `hidden1` and so on."""
    units = VisibleUnits(stack)
    bias = units.machine.layers[0].bias[: len(units.columns)]
    weights = {f"hidden{number}": values for number, values in enumerate(units.weights.T, 1)}
    return pa.table({**units.to_table().to_pydict(), "bias": bias, **weights})


def compute_effective_couplings(stack: MachineStack) -> Float32Array:
    """Return the pairwise couplings that approximate the RBM, of shape (unit_count, unit_count).

    They are the mean second derivatives of the log probability, ``W @ Var(h | v) @ W.T``
    (Tubiana, Cocco and Monasson, 2019). A categorical column's couplings sum to zero over its
    states, without the other level. Those within a column are zero.
    """
    units = VisibleUnits(stack)
    check_limit(MAX_COUPLED_UNITS, len(units.columns), "visible units", "for couplings, the RBM")
    weights = _center_weights(units, excluded_states=(OTHER_STATE,))
    couplings = weights * _average_hidden_variances(stack) @ weights.T
    couplings[units.columns[:, None] == units.columns] = 0
    return couplings


def compute_contact_scores(stack: MachineStack) -> Float64Array:
    """Return the strength of each pair of columns' couplings, of shape (column_count,) * 2.

    It is their Frobenius norm without the gap state, minus the average product correction of
    Dunn, Wahl and Gloor (2008).
    """
    units = VisibleUnits(stack)
    weights = _center_weights(units, excluded_states=(OTHER_STATE, GAP))
    weights = weights * np.sqrt(_average_hidden_variances(stack))
    column_count = len(units.column_names)
    check_limit(MAX_COUPLED_UNITS, column_count, "columns", "for contact scores, the RBM")
    norms = np.zeros((column_count, column_count))
    for column in range(column_count):
        squared_sums = np.square(weights[units.columns == column] @ weights.T).sum(axis=0)
        norms[column] = np.sqrt(np.bincount(units.columns, squared_sums, column_count))
    np.fill_diagonal(norms, 0)
    sums = norms.sum(axis=0)
    scores = norms - np.outer(sums, sums) / (sums.sum() or 1)
    np.fill_diagonal(scores, 0)
    return (scores + scores.T) / 2


def _center_weights(units: VisibleUnits, excluded_states: tuple[str, ...]) -> Float32Array:
    """Return the weights in the zero-sum gauge, and zero for `excluded_states`."""
    states = np.array(units.states)
    is_included = ~np.isin(states, excluded_states)
    weights = units.weights * is_included[:, None]
    is_level = is_included & ~np.isin(states, ("", MISSING_STATE))
    for column in np.unique(units.columns[is_level]):
        in_group = is_level & (units.columns == column)
        weights[in_group] -= weights[in_group].mean(axis=0)
    return weights


def _average_hidden_variances(stack: MachineStack) -> Float32Array:
    """Average ``Var(h | v)``, the derivative of the mean, over any stored chains."""
    level = stack.levels[0]
    machine = level.machine
    hidden = machine.layers[1]
    if isinstance(hidden, Categorical):
        raise InputError("effective couplings are not defined for categorical hidden units")
    visible = machine.impute_means(np.full((1, len(machine.layers[0])), np.nan, np.float32))
    if level.chains:
        visible = level.chains.state[0].value
    preactivations = machine.compute_preactivations(1, [LayerState(visible)])
    lower, upper = (preactivations + step for step in (-DIFFERENCE_STEP, DIFFERENCE_STEP))
    for values in (lower, upper):
        hidden.draw(values, values)
    return (upper - lower).mean(axis=0).clip(min=0) / (2 * DIFFERENCE_STEP)


def score_mutants(stack: MachineStack, block: Rows) -> Float64Array:
    """Return ``log p(mutant) - log p(row)`` for each encoded row and each visible unit.

    A categorical unit's mutant has that state, and a binary unit's has that unit flipped.
    """
    level = stack.levels[0]
    machine = VisibleUnits(stack).machine
    if reason := machine.get_energy_blocker():
        raise InputError(f"this model has no likelihood: {reason}")
    visible, has_nan = level.encode_visible(*stack.without_bounds.preprocess_block(block))
    if has_nan:
        raise InputError("scoring mutants requires rows without missing values, and labels=False")
    return np.vstack([item.log_ratios for item in Neighborhood(machine).iterate_blocks(visible)])
