"""The energy-based model of real-valued rows."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.energies import Custom, Draws, Energy, Gaussian, Product, check_gradients, sample
from dbnpipe.energies.mixture_fit import (
    MixtureData,
    choose_component_count,
    fit_mixture,
    refine_mixture,
)
from dbnpipe.energies.noise_distribution import NoiseDistribution
from dbnpipe.energies.objectives import (
    OBJECTIVES,
    EnergyObjective,
    MixtureNoiseContrastiveEstimation,
    NoiseContrastiveEstimation,
)
from dbnpipe.energies.tilted_mixture import TiltedMixture, choose_sample_count
from dbnpipe.errors import InputError
from dbnpipe.estimators.energy_samples import (
    decode_with_missing_values,
    remove_noise,
    sample_chain_starts,
)
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.initialization.energy_init import (
    convert_rbm_to_energy,
    create_builtin_energy,
    create_neural_factor,
    find_point_masses,
    fit_noise_gaussian,
    get_smoothing_std,
    list_discrete_columns,
)
from dbnpipe.estimators.model import MODEL_FIELDS, OPTIONAL_MODEL_FIELDS, Model
from dbnpipe.estimators.rbm import RBM
from dbnpipe.limits import MAX_ENERGY_COLUMNS, check_limit
from dbnpipe.protocols import RandomStateLike, SampleBlock
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import (
    Count,
    EnergySettings,
    SettingsDict,
    validate_value,
)
from dbnpipe.training.context import FitContext
from dbnpipe.training.epoch_search import create_folds
from dbnpipe.training.loop import compute_mean_metrics
from dbnpipe.utils.blockwise import Rows, iterate_blocks, subsample_evenly, to_dense
from dbnpipe.utils.thread_limits import limit_blas_threads

type Session = FitSession[EnergySettings]
type EnergyStart = Energy | RBM | EnergyModel

MAX_MOMENT_ROWS = 10_000  # for the mean and the covariance
MAX_GRADIENT_CHECK_ROWS = 20
# Below this loss, NCE separates the rows from the noise perfectly, which leaves log Z undetermined.
MIN_NCE_LOSS_FOR_LOG_Z = 0.1
AUTO_NOISE = 0.1
DEFAULT_MOVE_COUNT = 100
MIXTURE_MOVE_COUNT = 10  # these chains start close to equilibrium
ASSUMED_HIDDEN_WIDTH = 1000  # for block sizes, as an `Energy` does not report its width


@serializable(
    "EnergyModel",
    [*MODEL_FIELDS, "energy_", "noise_gaussian_", "data_std_", "log_partition_", "history_"],
    [*OPTIONAL_MODEL_FIELDS, "point_masses_"],
)
class EnergyModel(DensityMixin, Model[EnergySettings]):
    """Energy-based model of real-valued rows, with the density ``exp(-E(x)) / Z``.

    The energy is a product of experts (Hinton, 2002) or any `dbnpipe.energies.Energy`. It is
    trained by contrastive divergence, by noise-contrastive estimation (NCE; Gutmann and Hyvärinen,
    2010), or by score matching (Hyvärinen, 2005).

    Attributes
    ----------
    energy_ : Energy
        A function of preprocessed rows.
    log_partition_ : float or None
        The estimate of log Z for raw rows or, with whitening, for whitened ones. None unless
        ``method="nce"`` determined it, which it always does with a mixture.
    noise_gaussian_ : Gaussian
        Fitted to the preprocessed rows. Without a mixture, it is NCE's noise distribution, and
        initializes chains.
    point_masses_ : ndarray of shape (n_points, n_inputs)
        The values that fill over a tenth of a preprocessed column, padded with infinity.
    data_std_ : float
        The root of the mean variance of the preprocessed columns, which is the unit of `noise`.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from dbnpipe import EnergyModel
    >>> X, _ = make_moons(500, noise=0.1, random_state=0)
    >>> model = EnergyModel(layers=(16,), n_iter=2, random_state=0).fit(X)
    >>> model.score_samples(X).shape, model.sample(3).shape
    ((500,), (3, 2))
    """

    settings_type = EnergySettings
    __init__ = create_constructor(EnergySettings)

    energy_: Energy
    log_partition_: float | None
    noise_gaussian_: Gaussian
    data_std_: float
    point_masses_: Float32Array

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        start: EnergyStart | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, and train the energy.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping.
        start : Energy, RBM or EnergyModel, optional
            The initial energy, in place of `kind`. It is not modified. A fitted model also supplies
            its preprocessing. For an `Energy`, the rows are not scaled by default.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        if not isinstance(start, Energy | RBM | EnergyModel | None):
            raise InputError(
                f"start must be an Energy, an RBM or an EnergyModel, got a {type(start).__name__}"
            )
        with self._start_fit(
            X, sample_weight, y=y, validation=validation, context=context, start=start
        ) as session:
            settings = session.settings
            data = session.data
            check_limit(MAX_ENERGY_COLUMNS, data.rows.shape[1], "columns", "the energy's input")
            settings.batch_size = settings.get_batch_size(data.effective_row_count)
            start = session.previous or start
            if start is None and settings.kind == "rbm":
                start = _pretrain_rbm(session)

            weighted_data = data.without_zero_weights
            sample_rows = subsample_evenly(weighted_data.rows, MAX_MOMENT_ROWS)[:]
            weights = np.ones(len(sample_rows))
            if weighted_data.sample_weight is not None:
                weights = subsample_evenly(weighted_data.sample_weight, MAX_MOMENT_ROWS)[:]
            with limit_blas_threads():
                self._fit_noise(sample_rows, settings)
                initial_energy = self._create_initial_energy(start, settings, sample_rows, weights)
            self._train_energy(session, initial_energy, sample_rows)
        return self

    def _get_default_preprocessing(self, settings: EnergySettings, start: object) -> SettingsDict:
        return {"scale": "none" if isinstance(start, Energy) else "standard"}

    def _fit_noise(self, rows: Float32Array, settings: EnergySettings) -> None:
        """Set `data_std_`, `point_masses_` and `noise_gaussian_`, and resolve ``noise="auto"``."""
        self.point_masses_ = find_point_masses(rows)
        self.data_std_ = math.sqrt(rows.var(axis=0, dtype=float).mean()) or 1.0
        if settings.noise == "auto":
            needs_noise = settings.method == "denoising" or len(self.point_masses_)
            settings.noise = AUTO_NOISE if needs_noise else 0.0
            self.chosen_["noise"] = settings.noise
        smoothing_std = get_smoothing_std(settings, self.data_std_)
        self.noise_gaussian_ = fit_noise_gaussian(rows, smoothing_std)

    def _create_initial_energy(
        self,
        start: EnergyStart | None,
        settings: EnergySettings,
        rows: Float32Array,
        weights: Float64Array,
    ) -> Energy:
        if isinstance(start, RBM):
            return convert_rbm_to_energy(start)
        rng = CounterRNG(settings.random_state + 1)
        energy = start.energy_ if isinstance(start, EnergyModel) else start
        if energy is None and not settings.uses_mixture:
            return create_builtin_energy(settings, self.noise_gaussian_, rng)
        if energy is None:
            data = self._create_mixture_data(settings, rows, weights)
            if not isinstance(settings.n_components, int):
                settings.n_components = choose_component_count(data, rng)
                self.chosen_["n_components"] = settings.n_components
            mixture = fit_mixture(data, settings.n_components, rng)
            return Product([mixture, create_neural_factor(settings, self.noise_gaussian_, rng)])
        probe_rows = subsample_evenly(rows, MAX_GRADIENT_CHECK_ROWS)[:]
        factors = energy.factors if isinstance(energy, Product) else [energy]
        if any(isinstance(factor, Custom) for factor in factors):
            check_gradients(energy, probe_rows)
        else:
            _check_column_count(energy, probe_rows)
        if settings.n_iter and (tilted := TiltedMixture.from_energy(energy)):
            data = self._create_mixture_data(settings, rows, weights)
            return Product([refine_mixture(data, tilted.mixture, rng), tilted.correction])
        return energy

    def _create_mixture_data(
        self, settings: EnergySettings, rows: Float32Array, weights: Float64Array
    ) -> MixtureData:
        smoothing_std = get_smoothing_std(settings, self.data_std_)
        variable_slices = list_discrete_columns(self.preprocessor_)
        return MixtureData.from_rows(rows, weights, variable_slices, smoothing_std)

    def _train_energy(
        self, session: Session, initial_energy: Energy, sample_rows: Float32Array
    ) -> None:
        """Train a copy of `initial_energy`, and set `energy_` and `log_partition_`."""
        settings = session.settings
        objective_type: Callable[..., EnergyObjective] = OBJECTIVES[settings.method]
        if settings.method == "nce" and (tilted := TiltedMixture.from_energy(initial_energy)):
            sample_count = choose_sample_count(*session.data.rows.shape)
            noise_rows = tilted.mixture.sample(sample_count, CounterRNG(settings.random_state + 2))
            objective_type = partial(MixtureNoiseContrastiveEstimation, noise_rows)

        def make_objective(rng: CounterRNG) -> EnergyObjective:
            noise = NoiseDistribution(self.noise_gaussian_)
            return objective_type(deepcopy(initial_energy), noise, self.data_std_, settings, rng)

        trial_rows = session.data.without_zero_weights.rows
        self._train_with_epoch_search(
            session,
            make_objective,
            [session.data.rows],
            session.validation_rows,
            make_trials=lambda: create_folds([trial_rows], settings.random_state),
            get_attributes=partial(self._get_energy_attributes, sample_rows),
        )

    def _get_energy_attributes(
        self, sample_rows: Float32Array, objective: EnergyObjective
    ) -> dict[str, Any]:
        """Return `energy_`, and `log_partition_` for raw rows unless they are whitened."""
        energy = objective.energy
        log_z = None
        if isinstance(objective, MixtureNoiseContrastiveEstimation):
            rng = CounterRNG(objective.settings.random_state + 3)
            noisy_rows = objective.add_noise(sample_rows, rng)
            energy, log_z = objective.factors.create_normalized_energy(noisy_rows, rng)
        elif isinstance(objective, NoiseContrastiveEstimation):
            loss = self.history_[-1]["contrastive_loss"] if self.history_ else math.inf
            log_z = objective.log_z.item() if loss > MIN_NCE_LOSS_FOR_LOG_Z else None
        preprocessor = self.preprocessor_
        if log_z is not None and not preprocessor.whitener:
            log_z += float(np.log(np.ones(preprocessor.width) * preprocessor.divisor).sum())
        return {"energy_": energy, "log_partition_": log_z}

    def energy(self, X: MatrixLike) -> Float32Array:
        """Compute the energy of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows. NaN marks a missing value.

        Returns
        -------
        energies : ndarray of shape (n_samples,)
            Anomalies have high energies.
        """
        rows = self.check_input(X)
        preprocessor = self.preprocessor_.without_bounds

        def compute_energies(block: Rows) -> Float32Array:
            energies = self.energy_(preprocessor.transform(block))
            if preprocessor.tails and not preprocessor.whitener:
                energies -= preprocessor.tails.compute_log_derivatives(to_dense(block)).sum(axis=1)
            return energies

        blocks = iterate_blocks(rows.shape[0], self.max_width)
        with limit_blas_threads():
            return np.concatenate([compute_energies(rows[block]) for block in blocks])

    def score_samples(self, X: MatrixLike) -> Float64Array:
        """Compute the log-density of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        log_densities : ndarray of shape (n_samples,)
            Unnormalized if `log_partition_` is None.
        """
        return -self.energy(X).astype(float) - (self.log_partition_ or 0)

    def score(self, X: MatrixLike, y: LabelsLike = None) -> float:
        """Compute the negative mean score matching loss, which does not depend on Z.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows, to which the same `noise` is added as in training.
        y : ignored

        Returns
        -------
        score : float
            Higher is better.
        """
        rows = self._make_lazy_view(X)
        settings = self.get_settings()
        settings.noise = self.chosen_.get("noise", settings.noise)
        noise = NoiseDistribution(self.noise_gaussian_)
        objective = EnergyObjective(self.energy_, noise, self.data_std_, settings, CounterRNG(0))
        metrics = compute_mean_metrics(objective, [rows], np.arange(rows.shape[0]))
        return -metrics["score_matching_loss"]

    def run_chains(
        self,
        n_chains: int = 100,
        n_draws: int = 100,
        *,
        warmup: int = DEFAULT_MOVE_COUNT,
        random_state: RandomStateLike = None,
    ) -> Draws:
        """Run Markov chains over preprocessed rows, to diagnose how well they mix.

        Parameters
        ----------
        n_chains : int
        n_draws : int
            The number of states recorded from each chain.
        warmup : int
            The number of earlier moves, which tune the step size and are discarded.
        random_state : int, RandomState or None
            None uses the estimator's `random_state`.

        Returns
        -------
        draws : Draws
            `values` of shape (n_draws, n_chains, n_inputs), `acceptance` and `effective_size`.
        """
        check_is_fitted(self)
        chain_count = validate_value(n_chains, Count, "n_chains")
        return self._run_chains(chain_count, n_draws, warmup, self._create_rng(random_state))

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_sweeps: int | None = None,
        random_state: RandomStateLike = None,
    ) -> NDArray[Any]:
        """Generate independent samples, each from a Markov chain of its own.

        Parameters
        ----------
        n_samples : int
        n_sweeps : int, optional
            The number of moves of each chain. The first half tunes the step size. None is 100,
            or 10 for chains that start from a mixture.
        random_state : int, RandomState or None
            None uses the estimator's `random_state`.

        Returns
        -------
        samples : ndarray of shape (n_samples, n_features)
            In the units of the raw data.
        """
        blocks = self.iterate_samples(n_samples, sweep_count=n_sweeps, random_state=random_state)
        rows = np.vstack([block.rows for block in blocks])
        return self._decode_samples(rows)

    def _run_chains(
        self, chain_count: int, draw_count: int, warmup_count: int, rng: CounterRNG
    ) -> Draws:
        settings = self.get_settings()
        initial_states = sample_chain_starts(self.energy_, self.noise_gaussian_, chain_count, rng)
        return sample(
            self.energy_,
            initial_states,
            draw_count,
            sampler=settings.sampler,
            warmup=warmup_count,
            n_leaps=settings.n_leaps,
            acceptance=settings.acceptance,
            seed=rng.next_key() % 2**32,
        )

    # The protocols of `dbnpipe.protocols`.

    @property
    def max_width(self) -> int:
        tilted = TiltedMixture.from_energy(self.energy_)
        projection_width = tilted.mixture.means.size if tilted else 0
        return max(self.preprocessor_.width, ASSUMED_HIDDEN_WIDTH, projection_width)

    @property
    def can_generate(self) -> bool:
        """Always True, as every energy defines a distribution."""
        return True

    def compute_anomaly_scores(self, X: MatrixLike) -> Float64Array:
        """Return the negative log-density of each row, of shape (n_samples,)."""
        return self._score_with_bounds(X, lambda rows: -self.score_samples(rows))

    def iterate_samples(
        self,
        sample_count: int,
        y: LabelsLike = None,
        *,
        sweep_count: int | None = None,
        random_state: RandomStateLike = None,
    ) -> Iterator[SampleBlock]:
        """Yield the rows of `sample` in blocks, with integer codes for categories."""
        check_is_fitted(self)
        sample_count = validate_value(sample_count, Count, "n_samples")
        has_mixture = TiltedMixture.from_energy(self.energy_)
        default_count = MIXTURE_MOVE_COUNT if has_mixture else DEFAULT_MOVE_COUNT
        move_count = validate_value(sweep_count, Count | None, "n_sweeps") or default_count
        if y is not None:
            raise InputError(f"an energy model has no classes, so it cannot sample the class {y!r}")
        rng = self._create_rng(random_state)
        warmup_count = move_count // 2
        for block in iterate_blocks(sample_count, self.max_width):
            chain_count = block.stop - block.start
            draws = self._run_chains(chain_count, move_count - warmup_count, warmup_count, rng)
            yield SampleBlock(self._decode_states(draws.values[-1]))

    def _decode_states(self, states: Float32Array) -> NDArray[Any]:
        """Convert the states of chains to raw rows, with integer codes for categories."""
        if not TiltedMixture.from_energy(self.energy_):
            return self.preprocessor_.postprocess_samples(states)
        noise_std = self.chosen_.get("noise", self.get_settings().noise) * self.data_std_
        rows = remove_noise(states, self.energy_, noise_std, self.point_masses_)
        return decode_with_missing_values(rows, self.preprocessor_)


def _check_column_count(start: Energy, rows: Float32Array) -> None:
    """Raise `InputError` unless `start` can evaluate `rows`. An `Energy` reports no width."""
    try:
        start(rows)
    except ValueError as error:
        raise InputError(
            f"start cannot evaluate rows of {rows.shape[1]} preprocessed columns: {error}"
        ) from error


def _pretrain_rbm(session: Session) -> RBM:
    parameters = {"visible": "gaussian", "optimizer": "sgd", "n_iter": "auto", "n_chains": None}
    return replace(session, validation=None).fit_submodel(RBM, parameters)
