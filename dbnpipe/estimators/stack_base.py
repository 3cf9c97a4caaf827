"""The public methods that RBMs, DBMs and DBNs share. Each delegates to `dbnpipe.stack`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, cast

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
lazy import pyarrow as pa

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike, Transformer
from dbnpipe.boltzmann.enumeration import compute_enumeration_cost, compute_exact_log_z
from dbnpipe.errors import InputError
from dbnpipe.estimators.model import Model
from dbnpipe.preprocessing.labels import NO_CLASS
from dbnpipe.protocols import LogZ, RandomStateLike, SampleBlock
from dbnpipe.settings import BoltzmannSettings, Count, IntAtLeastTwo, SettingsDict, validate_value
from dbnpipe.stack import imputation, sampling
from dbnpipe.stack.conditions import check_can_clamp, encode_conditions
from dbnpipe.stack.levels import Level, MachineLevel
from dbnpipe.stack.log_likelihood import (
    check_has_likelihood,
    compute_log_weights,
    create_independent_stack,
)
from dbnpipe.stack.log_partition import estimate_by_trajectory, estimate_log_partition
from dbnpipe.stack.machine_stack import (
    MachineStack,
    Stack,
    compute_class_probabilities,
    compute_free_energies,
    transform_rows,
)
from dbnpipe.stack.sampling import DEFAULT_SWEEP_COUNT
from dbnpipe.utils.blockwise import Rows, to_dense
lazy from dbnpipe.stack import interactions
lazy from dbnpipe.tables.dataframes import complete_table

LogZMethod = Literal["auto", "exact", "ais", "trajectory"]
Temperature = Annotated[float, Meta(ge=0.01, le=100)]
MAX_AUTO_ENUMERATION_COST = 2**30

# Hides a method unless the estimator has the setting `labels`, and it is true.
requires_labels = available_if(lambda estimator: getattr(estimator, "labels", False))


class StackEstimator[Settings: BoltzmannSettings](Transformer, Model[Settings]):
    """An estimator whose fitted state is a stack of one or more levels."""

    def _get_levels(self) -> Sequence[Level]:
        """Return the fitted levels, from the bottom up."""
        raise NotImplementedError

    def _get_stack(self) -> Stack[Level]:
        return Stack(self.preprocessor_, self._get_levels())

    def _get_machine_stack(self) -> MachineStack:
        if "preprocessor_" not in self.__dict__:
            check_is_fitted(self)
        levels = self._get_levels()
        if not all(isinstance(level, MachineLevel) for level in levels):
            raise InputError(
                "this DBN has autoencoder layers, so it defines no distribution; it needs RBMs"
            )
        classes = getattr(self, "classes_", None)
        return Stack(self.preprocessor_, cast(Sequence[MachineLevel], levels), classes)

    def _get_device_stack(self) -> MachineStack:
        return self._get_machine_stack().transfer_to(self._get_backend())

    def transform(self, X: MatrixLike) -> Float32Array:
        """Compute the means of the top hidden layer.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        features : ndarray of shape (n_samples, n_outputs)
        """
        rows = self.check_input(X)
        return transform_rows(self._get_stack().transfer_to(self._get_backend()), rows)

    def sample(
        self,
        n_samples: int | None = None,
        y: LabelsLike = None,
        *,
        n_sweeps: int | None = None,
        start: MatrixLike = "chains",
        temperature: float = 1.0,
        conditions: MatrixLike = None,
        random_state: RandomStateLike = None,
    ) -> MatrixLike:
        """Generate samples, each from a Gibbs chain of its own.

        Parameters
        ----------
        n_samples : int, optional
            By default, the number of rows of `start` or `conditions`, or else 1.
        y : label or array-like of shape (n_samples,), optional
            The class of all samples, or of each. Requires ``labels=True``.
        n_sweeps : int, optional
            The number of Gibbs sweeps in the top machine: by default 1,000 for fresh chains, 30 for
            stored ones with a condition or a class, and otherwise 100.
        start : {"chains", "fresh"}, array-like or data frame
            "chains" starts from the persistent chains of training if there are at least 100, and
            is otherwise like "fresh". "fresh" starts from independent units, and anneals or, after
            ``method="trajectory"``, tempers along the checkpoints. Raw rows, one or `n_samples`,
            are the initial states; earlier samples therefore continue their chains.
        temperature : float
            The divisor of the top machine's energy. Below 1, samples are more typical.
        conditions : dict, array-like or data frame, optional
            Values that the samples must have: one or `n_samples` by column name or index, or raw
            rows whose missing values are free.
        random_state : int, RandomState or None
            None uses the estimator's `random_state`.

        Returns
        -------
        samples : ndarray or data frame of shape (n_samples, n_features)
            In the units of the raw data. A data frame if the model was fitted on one.
        """
        blocks = self.iterate_samples(
            n_samples,
            y,
            sweep_count=n_sweeps,
            random_state=random_state,
            start=start,
            temperature=temperature,
            conditions=conditions,
        )
        return self._decode_samples(np.vstack([block.rows for block in blocks]))

    def complete(
        self,
        X: MatrixLike,
        *,
        draw: bool = False,
        n_sweeps: int = DEFAULT_SWEEP_COUNT,
        random_state: RandomStateLike = 0,
    ) -> MatrixLike:
        """Impute the missing values of each row, given its observed ones.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.
        draw : bool
            If False, a number becomes its conditional mean, and a category its most probable
            value. If True, the missing values of a row are one joint sample.
        n_sweeps : int
            The number of Gibbs sweeps in the first machine.
        random_state : int, RandomState or None
            None uses the estimator's `random_state`.

        Returns
        -------
        completed : ndarray or data frame of shape (n_samples, n_features)
        """
        sweep_count = validate_value(n_sweeps, Count, "n_sweeps")
        rng = self._create_rng(random_state)
        stack = self._get_device_stack()
        impute = partial(
            imputation.impute_block, stack, draw=draw, sweep_count=sweep_count, seed=rng.seed
        )
        if schema := self.preprocessor_.schema:
            return complete_table(X, schema, partial(stack.apply_by_block, impute))
        return stack.apply_by_block(impute, self.check_input(X))

    def free_energy(self, X: MatrixLike) -> Float64Array:
        """Compute the free energy, the negative unnormalized log-probability, in the first machine.

        For a deep machine or a row with missing values, this is the mean-field upper bound.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        free_energy : ndarray of shape (n_samples,)
        """
        rows = self.check_input(X)
        return compute_free_energies(self._get_device_stack(), rows)

    def log_partition(
        self,
        X: MatrixLike = None,
        *,
        method: LogZMethod = "auto",
        n_runs: int = 100,
        n_temperatures: int | None = None,
        random_state: RandomStateLike = 0,
    ) -> LogZ:
        """Compute or estimate the log partition function of the top machine.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features), optional
            Held-out rows from which reverse AIS starts. Not needed for an exact result.
        method : {"auto", "exact", "ais", "trajectory"}
            "auto" enumerates the states if that is fast. Otherwise it runs parallel trajectory
            tempering twice, if that was the training method, or else annealed importance sampling
            (AIS) in both directions.
        n_runs : int
            The number of AIS chains in each direction.
        n_temperatures : int, optional
            By default, a small model gets as many as a precise estimate needs, and a large one
            fewer. For "trajectory", it is the number of sweeps, 200 by default.
        random_state : int, RandomState or None

        Returns
        -------
        log_z : LogZ
            The fields `forward` and `reverse` with their standard errors, and `value`.

        Warns
        -----
        ConvergenceWarning
            If the two directions differ by more than 2 nats.
        """
        stack = self._get_machine_stack()
        method = validate_value(method, LogZMethod, "method")
        run_count = validate_value(n_runs, IntAtLeastTwo, "n_runs")
        temperature_count = validate_value(n_temperatures, Count | None, "n_temperatures")
        check_has_likelihood(stack)
        rng = self._create_rng(random_state)
        machine = stack.levels[-1].machine
        if method == "auto" and compute_enumeration_cost(machine) <= MAX_AUTO_ENUMERATION_COST:
            method = "exact"
        if method == "exact":
            value = compute_exact_log_z(machine)
            return LogZ(forward=value, forward_error=0, reverse=value, reverse_error=0)
        trajectory = stack.levels[-1].trajectory
        if method == "trajectory" and not trajectory:
            raise InputError("method='trajectory' requires a model that was trained with it")
        if trajectory and method != "ais":
            log_z = estimate_by_trajectory(trajectory, temperature_count, rng)
        elif X is None:
            raise InputError("reverse AIS needs rows to start from; pass held-out rows as X")
        else:
            rows = self.check_input(X)
            stack = stack.transfer_to(self._get_backend())
            log_z = estimate_log_partition(stack, rows, run_count, temperature_count, rng)
        if log_z.convergence_warning:
            warnings.warn(log_z.convergence_warning, ConvergenceWarning, stacklevel=2)
        return log_z

    def log_likelihood(
        self, X: MatrixLike, y: LabelsLike = None, *, log_z: LogZ | None = None
    ) -> Float64Array:
        """Compute each row's log-likelihood. For a DBN or a DBM, this is a lower bound.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        y : label or array-like of shape (n_samples,), optional
            If given, the result is the joint log-likelihood of the row and its class.
        log_z : LogZ, optional
            A result of `log_partition`. By default, ``log_partition(X)`` is computed.

        Returns
        -------
        log_likelihood : ndarray of shape (n_samples,)
            In nats.
        """
        rows = self.check_input(X)
        stack = self._get_device_stack()
        check_has_likelihood(stack)
        class_indices = stack.encode_classes(y, rows.shape[0])
        log_weights = [
            compute_log_weights(stack, rows[block], class_indices[block])
            for block in stack.iterate_blocks(rows)
        ]
        return np.concatenate(log_weights) - (log_z or self.log_partition(X)).value

    def get_weight_table(self) -> pa.Table:
        """Return the first RBM's weights, labeled by column and state.

        Returns
        -------
        weights : pyarrow.Table
            One row per visible unit, with the columns `column`, `state`, `bias`, `hidden1`,
            `hidden2` and so on.
        """
        return interactions.create_weight_table(self._get_machine_stack())

    def compute_effective_couplings(self) -> Float32Array:
        """Compute the pairwise couplings between visible units that approximate the RBM.

        Returns
        -------
        couplings : ndarray of shape (n_visible, n_visible)
            In the order of `get_weight_table` and the zero-sum gauge. Zero within a column.
        """
        return interactions.compute_effective_couplings(self._get_machine_stack())

    def compute_contact_scores(self) -> Float64Array:
        """Compute how strongly each pair of columns is coupled, as for predicting contacts.

        Returns
        -------
        scores : ndarray of shape (n_columns, n_columns)
            The norms of the effective couplings, with the average product correction.
        """
        return interactions.compute_contact_scores(self._get_machine_stack())

    def score_mutants(self, X: MatrixLike) -> Float64Array:
        """Score every change of one column in each row. The visible units must be discrete.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Rows without missing values.

        Returns
        -------
        scores : ndarray of shape (n_samples, n_visible)
            ``log p(mutant) - log p(row)``, where the mutant has that unit's state, or a binary
            unit flipped. The units are in the order of `get_weight_table`.
        """
        stack = self._get_machine_stack()
        return stack.apply_by_block(partial(interactions.score_mutants, stack), self.check_input(X))

    @requires_labels
    def predict_proba(self, X: MatrixLike) -> Float64Array:
        """Compute class probabilities from the free energy of each row joined with each class.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        rows = self.check_input(X)
        return compute_class_probabilities(self._get_device_stack(), rows)

    @requires_labels
    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the most probable class of each row, as an array of shape (n_samples,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    @requires_labels
    def score(self, X: MatrixLike, y: LabelsLike) -> float:
        """Return the accuracy of `predict` on the rows `X` with the labels `y`."""
        return float(np.mean(self.predict(X) == np.ravel(y)))

    # The protocols of `dbnpipe.protocols`, which documents them.

    @property
    def max_width(self) -> int:
        return self._get_stack().max_width

    @property
    def can_generate(self) -> bool:
        return all(isinstance(level, MachineLevel) for level in self._get_levels())

    def iterate_samples(
        self,
        sample_count: int | None,
        y: LabelsLike = None,
        *,
        sweep_count: int | None = None,
        random_state: RandomStateLike = None,
        start: MatrixLike = "chains",
        temperature: float = 1.0,
        conditions: MatrixLike = None,
    ) -> Iterator[SampleBlock]:
        """Yield the rows of `sample` in blocks, with integer codes for categories."""
        sample_count = validate_value(sample_count, Count | None, "n_samples")
        stack = self._get_machine_stack()
        given_rows = {}
        is_fresh = False
        if isinstance(start, str):
            is_fresh = validate_value(start, Literal["chains", "fresh"], "start") == "fresh"
        else:
            given_rows["start"] = to_dense(self.check_input(start)[:])
        if isinstance(conditions, Mapping):
            given_rows["conditions"] = encode_conditions(conditions, self.preprocessor_)
        elif conditions is not None:
            given_rows["conditions"] = to_dense(self.check_input(conditions)[:]).astype(float)
        sample_count = sample_count or max(map(len, given_rows.values()), default=1)
        for name, rows in given_rows.items():
            if len(rows) not in (1, sample_count):
                raise InputError(f"{name} has {len(rows)} rows, but n_samples is {sample_count}")
        options = sampling.SamplingOptions(
            sweep_count=validate_value(sweep_count, Count | None, "n_sweeps"),
            start=given_rows.get("start"),
            is_fresh=is_fresh,
            temperature=validate_value(temperature, Temperature, "temperature"),
            conditions=given_rows.get("conditions"),
            class_indices=None if y is None else stack.encode_classes(y, sample_count),
        )
        rng = self._create_rng(random_state)
        return sampling.iterate_samples(stack, sample_count, options, rng, self._get_backend())

    def check_can_impute(self) -> None:
        """Raise `InputError` if the preprocessing makes imputation impossible."""
        check_can_clamp(self.preprocessor_, "impute")

    def compute_independent_log_likelihood(self, X: MatrixLike) -> Float64Array:
        """Return each row's log-likelihood under independent visible units, as a baseline."""
        stack = create_independent_stack(self._get_machine_stack())
        log_weights = stack.apply_by_block(
            lambda block: compute_log_weights(stack, block, np.full(block.shape[0], NO_CLASS)),
            self.check_input(X),
        )
        return log_weights - compute_exact_log_z(stack.levels[0].machine)

    def impute_block(
        self, block: Rows, rng: CounterRNG, *, draw: bool = False, sweep_count: int | None = None
    ) -> NDArray[Any]:
        """Apply `complete` to rows that have integer codes for categories."""
        return imputation.impute_block(
            self._get_device_stack(),
            block,
            draw=draw,
            sweep_count=sweep_count or DEFAULT_SWEEP_COUNT,
            seed=rng.seed,
        )

    def describe_auto_settings(self) -> SettingsDict:
        values = super().describe_auto_settings()
        if self.can_generate:
            visible_units = self._get_machine_stack().levels[0].machine.layers[0]
            kinds = [type(units).__name__.lower() for _, units in visible_units.iterate_segments()]
            values["visible"] = ", ".join(dict.fromkeys(kinds))
        return values

    @property
    def _n_features_out(self) -> int:
        return self._get_levels()[-1].output_count
