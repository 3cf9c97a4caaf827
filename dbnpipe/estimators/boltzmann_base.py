"""Training of the estimators that consist of one Boltzmann machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import CPU, Backend, Float32Array, Float64Array, IndexArray
from dbnpipe.backend.devices import transfer_model
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike
from dbnpipe.boltzmann.adiabatic import PosteriorChains
from dbnpipe.boltzmann.centering import Centering
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.negative_phase import (
    ParallelTempering,
    Persistent,
    TrajectoryTempering,
    create_negative_phase,
    create_persistent_chains,
)
from dbnpipe.boltzmann.negative_phase.chain_pool import POOL_SIZE, ChainPool, count_active_chains
from dbnpipe.boltzmann.objective import (
    LikelihoodObjective,
    compute_reconstruction_errors,
)
from dbnpipe.boltzmann.units import Gaussian, Units, get_unit_mask
from dbnpipe.estimators.chain_setup import (
    LARGE_SAMPLE_SIZE,
    can_sample_from,
    compute_target_means,
    count_chains,
    restart_chains,
    start_trajectory,
)
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.model import MODEL_FIELDS
from dbnpipe.estimators.network_utils import get_coupling_weights
from dbnpipe.estimators.stack_base import StackEstimator
from dbnpipe.estimators.training_checks import check_reconstruction, check_visible_states
from dbnpipe.layers.dense import Dense
from dbnpipe.preprocessing.constraint_search import find_constraints
from dbnpipe.preprocessing.level_priors import compute_pseudocount_shift, create_weight_smoother
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.preprocessing.reweighting import count_similar_rows
from dbnpipe.preprocessing.visible_encoder import VisibleEncoder, fit_visible_encoder
from dbnpipe.protocols import InputWeights
from dbnpipe.settings import BoltzmannSettings, SettingsDict
from dbnpipe.stack.levels import MachineLevel, StoredChains
from dbnpipe.training.context import FitContext
from dbnpipe.utils.blockwise import Rows, iterate_blocks, subsample_evenly, to_dense

BOLTZMANN_FIELDS = (
    *MODEL_FIELDS,
    "machine_",
    "visible_encoder_",
    "supports_nan_",
    "chains_",
    "chain_target_means_",
    "centering_",
    "rng_",
)
BIAS_SAMPLE_SIZE = 500  # rows whose means initialize the visible bias
CHECKED_ROW_COUNT = 100
MIN_AUTO_GAIN = 0.1
MAX_AUTO_GAIN = 2.0  # about the initial weight scale of the deeplearning.net RBM tutorial


class BoltzmannEstimator[Settings: BoltzmannSettings](StackEstimator[Settings]):
    """An estimator of one machine. A subclass defines the architecture in `_create_machine`."""

    machine_: Machine
    visible_encoder_: VisibleEncoder
    supports_nan_: bool
    chains_: Persistent
    # The means to which sampling calibrates the chains. None if it does not start from them.
    chain_target_means_: Float32Array | None
    centering_: Centering | None
    rng_: CounterRNG

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, and train the machine by approximate maximum likelihood.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : array-like of shape (n_samples,), optional
            Class labels, used only with ``labels=True``. None or NaN marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        with self._start_fit(
            X, sample_weight, y=y, validation=validation, context=context
        ) as session:
            if session.previous:
                visible_states = self._resume_machine(session, y)
            else:
                visible_states = self._initialize_machine(session, y)
            self._train_machine(session, visible_states)
        return self

    def _create_machine(self, visible_units: Units, settings: Settings) -> Machine:
        """Create the machine with zero weights. Hidden biases set the units' initial means."""
        raise NotImplementedError

    def _get_image_shape(self, settings: Settings) -> list[int] | None:
        """Return the (height, width, channels) of a row, if the first coupling needs images."""
        raise NotImplementedError

    def _add_class_units(
        self,
        visible_units: Units,
        session: FitSession[Settings],
        y: LabelsLike,
        classes: LabelsLike,
    ) -> tuple[Units, IndexArray | None]:
        """Return the visible layer with any class units, and each row's class index."""
        return visible_units, None

    def _encode_class_indices(self, y: LabelsLike, row_count: int) -> IndexArray | None:
        """Return each row's class index, if the fitted machine has class units."""
        return None

    def _uses_centering(self, settings: Settings) -> bool:
        return False

    def _get_mean_field_sweep_count(self, settings: Settings) -> int:
        return 0

    def _get_default_preprocessing(self, settings: Settings, start: object) -> SettingsDict:
        return get_default_preprocessing(settings.visible)

    def _initialize_machine(
        self,
        session: FitSession[Settings],
        y: LabelsLike = None,
        *,
        classes: LabelsLike = None,
        template: MachineLevel | None = None,
    ) -> Rows:
        """Create the untrained machine, and return the training rows as its visible states.

        If `template` is given, its visible layer is copied in place of choosing one.
        """
        settings = session.settings
        data = session.data = _reweight_rows(session)
        self.rng_ = CounterRNG(settings.random_state)
        if template is None:
            as_images = self._get_image_shape(settings) is not None
            self.visible_encoder_, visible_units = fit_visible_encoder(
                data.without_zero_weights, settings, as_images=as_images
            )
        else:
            self.visible_encoder_ = deepcopy(template.visible_encoder)
            visible_units = deepcopy(template.machine.layers[0])
            settings.variance = "fixed" if template.machine.log_stds is None else "learned"
        visible_units, class_indices = self._add_class_units(visible_units, session, y, classes)
        self.supports_nan_ = True
        visible_states = self.visible_encoder_.encode_all(
            visible_units, data, class_indices, scratch_directory=session.context.scratch_directory
        )

        encoder = data.preprocessor.column_encoder
        sample_size = LARGE_SAMPLE_SIZE if encoder and encoder.needs_uniforms else BIAS_SAMPLE_SIZE
        indices = self.rng_.sample_indices(data.rows.shape[0], sample_size, data.sample_weight)
        sample = visible_states[indices]
        machine = self._create_machine(visible_units, settings)
        may_have_nan = not self.visible_encoder_.is_identity
        machine.visible_means = _average_observed(sample) if may_have_nan else sample.mean(axis=0)
        visible_units.bias[:] = visible_units.invert_activation(machine.visible_means)
        machine.initialize_weights(_resolve_gain(settings, data.effective_row_count), self.rng_)
        if settings.learns_variance and get_unit_mask(visible_units, Gaussian).any():
            machine.log_stds = np.zeros(len(visible_units), np.float32)

        chain_count = count_chains(settings, data.effective_row_count)
        self.machine_ = machine
        self.chains_ = create_persistent_chains(machine, settings, chain_count)
        if visible_units.keeps_total:  # the chains keep the lengths of these documents
            self.chains_.state[0].value[:, 0] = np.resize(sample.sum(axis=1), chain_count)
        self.chain_target_means_ = None
        self.centering_ = None
        return visible_states

    def _resume_machine(self, session: FitSession[Settings], y: LabelsLike = None) -> Rows:
        """Copy the fitted machine and chains, and return the training rows as visible states."""
        settings = session.settings
        data = session.data = _reweight_rows(session)
        self.machine_, self.chains_, self.centering_, self.rng_ = deepcopy(
            (self.machine_, self.chains_, self.centering_, self.rng_)
        )
        if self._fitted_chain_settings != session.previous._fitted_chain_settings:
            self.chains_ = restart_chains(
                self.machine_, self.chains_, settings, data.effective_row_count
            )
            self.chain_target_means_ = None
        visible_units = self.machine_.layers[0]
        visible_states = self.visible_encoder_.encode_all(
            visible_units,
            data,
            self._encode_class_indices(y, data.rows.shape[0]),
            scratch_directory=session.context.scratch_directory,
        )
        if data.preprocessor.scaling == "none" and data.source_units is None:
            for block in iterate_blocks(*visible_states.shape):
                check_visible_states(visible_units, self.visible_encoder_, visible_states[block])
        if self.machine_.visible_means is None:  # format 1 does not store them
            sample = subsample_evenly(visible_states, BIAS_SAMPLE_SIZE)[:]
            self.machine_.visible_means = _average_observed(sample)
        return visible_states

    def _train_machine(self, session: FitSession[Settings], visible_states: Rows) -> None:
        constraints = find_constraints(session.data.without_zero_weights)
        self.visible_encoder_ = replace(self.visible_encoder_, constraints=constraints)
        validation = None
        if session.validation:
            validation_states = self.visible_encoder_.encode_all(
                self.machine_.layers[0],
                session.validation,
                scratch_directory=session.context.scratch_directory,
            )
            validation = [validation_states]
        allow_nan = not self.visible_encoder_.is_identity
        if allow_nan:  # a step that checks its batch for NaN cannot be replayed
            allow_nan = _contains_nan(visible_states)
        settings = session.settings
        row_count = session.data.effective_row_count
        batch_size = settings.get_batch_size(row_count)
        step_count = int(settings.n_iter) * row_count / batch_size
        active_count = count_active_chains(batch_size, step_count)
        data = [visible_states]
        if settings.method == "trajectory" and not session.previous:
            start_trajectory(
                self.machine_, self.chains_, visible_states, session.data, step_count, self.rng_
            )
        with self._open_objective(settings, session.backend, allow_nan, active_count) as objective:
            shift = compute_pseudocount_shift(
                self.visible_encoder_, self.machine_, session.data, settings.pseudocount
            )
            objective.pseudocount_shift = (
                None if shift is None else session.backend.to_device(shift)
            )
            objective.smoother = create_weight_smoother(
                self.visible_encoder_, session.data, settings.smoothing
            )
            if getattr(settings, "data_phase", "") == "adiabatic":
                data.append(np.arange(visible_states.shape[0]))
                objective.posterior_chains = PosteriorChains(
                    self.machine_, len(data[1]), settings.k
                )

            def get_attributes() -> dict[str, Any]:
                phase = objective.negative_phase
                chains = session.to_host(phase) if isinstance(phase, Persistent) else self.chains_
                return {
                    "machine_": session.to_host(objective.machine),
                    "centering_": session.to_host(objective.centering),
                    "chains_": chains,
                    "chain_target_means_": self._compute_target_means(session, visible_states),
                }

            self._train_objective(session, objective, data, validation, self.rng_, get_attributes)
        if self.history_:
            states = subsample_evenly(visible_states, CHECKED_ROW_COUNT)[:]
            check_reconstruction(self.machine_, states, objective.name)
            self.chain_target_means_ = self._compute_target_means(session, visible_states)

    def _compute_target_means(
        self, session: FitSession[Settings], visible_states: Rows
    ) -> Float32Array | None:
        if not can_sample_from(self.chains_, session.settings):
            return None
        return compute_target_means(visible_states, session.data.sample_weight)

    @contextmanager
    def _open_objective(
        self, settings: Settings, backend: Backend, allow_nan: bool, active_count: int
    ) -> Iterator[LikelihoodObjective]:
        """Yield the objective on `backend`, and then copy its state back to the attributes.

        The chains and the centering offsets continue if they exist. `active_count` is the number
        of a pool's chains that a step advances on the CPU.
        """
        machine = self.machine_
        chain_count = len(self.chains_.hidden_samples)
        chains = create_persistent_chains(machine, settings, chain_count, self.chains_)
        centering = None
        if self._uses_centering(settings):
            centering = self.centering_ or Centering.from_machine(machine)
        state = transfer_model((machine, chains, centering), CPU, backend)
        machine, chains, centering = state
        negative_phase = create_negative_phase(machine, settings, chains)
        has_pool = settings.n_chains == "auto" and settings.method == "pcd" and backend is CPU
        if has_pool and chain_count >= max(POOL_SIZE, 2 * active_count):
            negative_phase = ChainPool(chains, active_count)
        yield LikelihoodObjective(
            machine,
            negative_phase,
            self.rng_,
            settings,
            centering=centering,
            allow_nan=allow_nan,
            mean_field_sweep_count=self._get_mean_field_sweep_count(settings),
        )
        self.machine_, self.chains_, self.centering_ = transfer_model(state, backend, CPU)

    def get_stack_level(self) -> MachineLevel:
        """Return the fitted machine as a level of a stack."""
        chains = self.chains_
        stored_chains = None
        if self.chain_target_means_ is not None:
            target_means = self.machine_.standardize(self.chain_target_means_)
            stored_chains = StoredChains(chains.model_state, target_means)
        elif self.machine_.layers[0].keeps_total:  # only they have the lengths of documents
            stored_chains = StoredChains(chains.model_state, None)
        checkpoints = chains.checkpoints if isinstance(chains, TrajectoryTempering) else ()
        return MachineLevel(
            self.machine_,
            self.visible_encoder_,
            self.supports_nan_,
            self.rng_.seed,
            self.method == "cd" and self.reconstruct == "means",
            chains=stored_chains,
            trajectory=[*checkpoints, self.machine_] if checkpoints else (),
        )

    def _get_levels(self) -> list[MachineLevel]:
        return [self.get_stack_level()]

    def reconstruction_error(self, X: MatrixLike) -> Float64Array:
        """Compute each row's squared error after one deterministic pass up and down.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        errors : ndarray of shape (n_samples,)
            Summed over the observed visible units.
        """
        rows = self.check_input(X)
        stack = self._get_device_stack()
        machine = stack.levels[0].machine

        def compute_errors(block: Rows) -> Float64Array:
            inputs, _ = stack.preprocess_block(block)
            states = self.visible_encoder_.encode(machine.layers[0], inputs)
            errors = compute_reconstruction_errors(machine, stack.backend.to_device(states))
            return stack.backend.to_host(errors).astype(float)

        return stack.apply_by_block(compute_errors, rows)

    def score_samples(self, X: MatrixLike) -> Float64Array:
        """Return the negative `free_energy` of each row, as an array of shape (n_samples,)."""
        return -self.free_energy(X)

    def compute_anomaly_scores(self, X: MatrixLike) -> Float64Array:
        """Return `free_energy` or, as rectified units have none, `reconstruction_error`."""
        if self.machine_.has_rectified_units:
            return self._score_with_bounds(X, self.reconstruction_error)
        scores = self._score_with_bounds(X, self.free_energy)
        encoder = self.preprocessor_.column_encoder
        if encoder and encoder.is_discretized:  # a bin says nothing of how far out its value lies
            scores -= self._get_stack().apply_by_block(
                lambda block: encoder.compute_log_densities(to_dense(block)), self.check_input(X)
            )
        return scores

    def get_weights_by_column(self) -> Float32Array:
        """Return the first weights for preprocessed rows, of shape (n_columns, n_hidden)."""
        encoder = self.visible_encoder_
        weights = self.components_.T[: encoder.unit_count]
        if encoder.source_columns is None:
            return weights
        by_column = np.zeros((encoder.width, weights.shape[1]), np.float32)
        by_column[encoder.source_columns] = weights / np.reshape(encoder.scale, (-1, 1))
        return by_column

    def get_input_weights(self) -> InputWeights:
        coupling = self.machine_.couplings[0]
        if isinstance(coupling, Dense):
            return InputWeights(self.get_weights_by_column().T)
        return get_coupling_weights(coupling)

    @property
    def components_(self) -> Float32Array:
        """A read-only copy of the first weights, of shape (n_hidden, n_visible)."""
        weights = self.machine_.standardize(self.machine_.couplings[0].to_numpy().T)
        weights.flags.writeable = False
        return weights

    @property
    def deviations_(self) -> Float32Array:
        """The conditional standard deviation of each Gaussian visible unit, and 1 for others."""
        return self.machine_.unstandardize(np.ones_like(self.machine_.layers[0].bias))

    @property
    def swap_rates_(self) -> Float32Array:
        """The recent acceptance rates of swaps between adjacent temperatures, coldest first."""
        if not isinstance(self.chains_, ParallelTempering):
            raise AttributeError("swap_rates_ exists only for method='tempering'")
        return self.chains_.swap_rates


def get_default_preprocessing(visible: object) -> SettingsDict:
    """Return the `preprocess` defaults. With ``visible="bernoulli"``, data are never rescaled."""
    return {"scale": "none"} if visible == "bernoulli" else {}


def _reweight_rows[S: BoltzmannSettings](session: FitSession[S]) -> PreprocessedData:
    """Apply the setting `reweighting` to the training rows."""
    data = session.data
    if not session.settings.reweighting or data.source_units is not None:
        return data
    weights = 1 if data.sample_weight is None else data.sample_weight
    weights = weights / count_similar_rows(data, session.settings.reweighting)
    return replace(data, sample_weight=weights)


def _contains_nan(rows: Rows) -> bool:
    return any(np.isnan(rows[block]).any() for block in iterate_blocks(*rows.shape))


def _average_observed(states: Float32Array) -> Float32Array:
    observed_counts = np.maximum((~np.isnan(states)).sum(axis=0), 1)
    return (np.nansum(states, axis=0) / observed_counts).astype(np.float32)


def _resolve_gain(settings: BoltzmannSettings, row_count: int) -> float:
    """Return the scale of the initial weights.

    Small weights give better features, but need about a thousand steps to grow.
    """
    if settings.gain != "auto":
        return settings.gain
    step_count = int(settings.n_iter) * row_count / settings.get_batch_size(row_count)
    return max(MIN_AUTO_GAIN, MAX_AUTO_GAIN / max(1, step_count / 1000) ** 2)
