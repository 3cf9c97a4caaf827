"""The restricted Boltzmann machine."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import CPU, Conditioning, Float32Array, Float64Array, IndexArray
from dbnpipe.backend.devices import explain_out_of_memory, transfer_model
from dbnpipe.backend.rng import CounterRNG, hash_rows
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.objective import binarize_rows
from dbnpipe.boltzmann.pseudo_likelihood import (
    compute_pseudo_likelihood,
    estimate_pseudo_likelihood,
)
from dbnpipe.boltzmann.units import Units, create_units
from dbnpipe.errors import InputError
from dbnpipe.estimators.auto_defaults import RBM_EPOCH_COUNT
from dbnpipe.estimators.boltzmann_base import BOLTZMANN_FIELDS, BoltzmannEstimator
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.inputs import check_sample_weight, wrap_single_row
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.training_checks import check_visible_states
from dbnpipe.layers.factory import create_zeroed_coupling
from dbnpipe.preprocessing.conversion import to_float32
from dbnpipe.preprocessing.labels import encode_labels, find_classes
from dbnpipe.protocols import RandomStateLike
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import RBMSettings, SettingsDict
from dbnpipe.stack import conditionals
from dbnpipe.stack.log_likelihood import check_has_likelihood
from dbnpipe.training.batches import shuffle_epoch
from dbnpipe.training.loop import fit_batch
from dbnpipe.training.optimizer import Optimizer
from dbnpipe.utils.blockwise import Rows

DOUBLED_LAYER_INDICES = {"none": (), "visible": (0,), "hidden": (1,), "both": (0, 1)}


@serializable(
    "RBM", [*BOLTZMANN_FIELDS, "optimizer_"], [*OPTIONAL_MODEL_FIELDS, "classes_", "history_"]
)
class RBM(BoltzmannEstimator[RBMSettings]):
    """Restricted Boltzmann machine.

    An undirected model with one visible and one hidden layer. For binary units its energy is
    ``E(v, h) = -v W h - a v - b h``. Visible units may be Bernoulli, spin, Gaussian, rectified or
    categorical, column by column. It is a drop-in replacement for scikit-learn's `BernoulliRBM`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_visible)
        A read-only copy of the weights. Assign to the attribute to change them.
    intercept_hidden_ : ndarray of shape (n_components,)
        The hidden biases.
    intercept_visible_ : ndarray of shape (n_visible,)
        The visible biases.
    h_samples_ : ndarray of shape (n_chains, n_components)
        The hidden states of the persistent chains.
    deviations_ : ndarray of shape (n_visible,)
        The conditional standard deviation of each Gaussian visible unit, and 1 for other units.
    swap_rates_ : ndarray of shape (n_temperatures - 1,)
        The acceptance rates of swaps between temperatures. Only with ``method="tempering"``.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only with ``labels=True``.
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto", and for ``n_iter=None``.
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import RBM
    >>> X, _ = load_digits(return_X_y=True)
    >>> rbm = RBM(16, n_iter=2, random_state=0).fit(X)
    >>> rbm.transform(X).shape
    (1797, 16)
    >>> rbm.sample(3).shape
    (3, 64)
    """

    settings_type = RBMSettings
    __init__ = create_constructor(RBMSettings)

    optimizer_: Optimizer  # the moments that `partial_fit` carries from call to call
    _keeps_unit_range = True

    def _create_machine(self, visible_units: Units, settings: RBMSettings) -> Machine:
        hidden_count = settings.n_components
        group_sizes = np.diff([*range(0, hidden_count, settings.levels), hidden_count])
        coupling = create_zeroed_coupling(
            len(visible_units), hidden_count, self._get_image_shape(settings), settings.overlap
        )
        self.optimizer_ = Optimizer()
        return Machine(
            layers=[visible_units, create_units(settings.hidden, group_sizes)],
            couplings=[coupling],
            keep_probability=1 - settings.dropout,
            doubled_layers=list(DOUBLED_LAYER_INDICES[settings.doubled]),
        )

    def _get_image_shape(self, settings: RBMSettings) -> list[int] | None:
        if settings.overlap is None:
            return None
        return self.preprocessor_.require_image_shape("overlap")

    def _add_class_units(
        self,
        visible_units: Units,
        session: FitSession[RBMSettings],
        y: LabelsLike,
        classes: LabelsLike,
    ) -> tuple[Units, IndexArray | None]:
        self.__dict__.pop("classes_", None)
        if not session.settings.labels:
            return visible_units, None
        self.classes_ = find_classes(y if classes is None else classes)
        visible_units = self.visible_encoder_.add_class_units(visible_units, len(self.classes_))
        return visible_units, self._encode_class_indices(y, session.data.rows.shape[0])

    def _encode_class_indices(self, y: LabelsLike, row_count: int) -> IndexArray | None:
        """Return each row's class index, or -1. One label for all rows is not accepted."""
        if not self.visible_encoder_.class_count:
            return None
        if y is None:
            raise InputError("with labels=True, training requires y, but y is None")
        return encode_labels([y] if np.isscalar(y) else y, self.classes_, row_count)

    def _get_default_preprocessing(self, settings: RBMSettings, start: object) -> SettingsDict:
        return {"bins": "auto"} | super()._get_default_preprocessing(settings, start)

    def _uses_centering(self, settings: RBMSettings) -> bool:
        return settings.centering

    def partial_fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        classes: LabelsLike = None,
    ) -> Self:
        """Take one gradient step, with all of `X` as the batch.

        The first call also fits the preprocessing and initializes the machine. Unless `fit` has
        chosen an optimizer, ``optimizer="auto"`` is SGD.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        y : array-like of shape (n_samples,), optional
            Class labels, required with ``labels=True``. None or NaN marks an unlabeled row.
        sample_weight : array-like of shape (n_samples,), optional
            The batch is resampled in proportion to these weights.
        classes : array-like of shape (n_classes,), optional
            All class labels. Needed in the first call if `y` lacks some.

        Returns
        -------
        self
        """
        with self._rollback_on_error(), explain_out_of_memory():
            if hasattr(self, "machine_"):
                settings = self.get_settings()
                settings.check_consistency()
                settings.check_device(settings.device)
                if settings.precision == "auto":
                    settings.precision = self.chosen_.get("precision", "float32")
                if settings.optimizer == "auto":
                    settings.optimizer = self.chosen_.get("optimizer", "sgd")
                batch = self._encode_batch(X, y)
            else:
                with self._start_fit(X, sample_weight, resolve_auto=False, notify=False) as session:
                    settings = session.settings
                    if settings.optimizer == "auto":  # Adam's rate needs a decaying schedule
                        settings.optimizer = "sgd"
                    if settings.n_iter is None:
                        settings.n_iter = RBM_EPOCH_COUNT
                    self._resolve_auto(settings, session.data)
                    if settings.n_chains == "auto":  # no step count shows how fast a pool mixes
                        settings.n_chains = None
                    batch = self._initialize_machine(session, y, classes=classes)[:]
                    self.preprocessor_.input_bounds = None  # one batch does not show the range
            if sample_weight is not None:
                weights = check_sample_weight(sample_weight, len(batch))
                if not weights.any():
                    return self
                generator = self.rng_.spawn_generator()
                batch = batch[shuffle_epoch(np.flatnonzero(weights), weights, generator)]
            backend = self._get_backend()
            allow_nan = math.isnan(CPU.compute_value_range(batch)[0])
            with self._open_objective(settings, backend, allow_nan, len(batch)) as objective:
                optimizer = transfer_model(self.optimizer_, CPU, backend)
                fit_batch(objective, [batch], settings, optimizer)
                self.optimizer_ = transfer_model(optimizer, backend, CPU)
        return self

    def _encode_batch(self, X: MatrixLike, y: LabelsLike) -> Float32Array:
        """Convert raw rows and any labels to visible states of the fitted machine."""
        encoder = self.visible_encoder_
        visible_units = self.machine_.layers[0]
        rows, _ = self._get_stack().preprocess_block(self.check_input(X))
        states = encoder.encode(visible_units, rows, self._encode_class_indices(y, len(rows)))
        check_visible_states(visible_units, encoder, states)
        return states

    def gibbs(self, v: MatrixLike, *, random_state: RandomStateLike = None) -> NDArray[Any]:
        """Run one Gibbs sweep: `sample_hidden`, then `sample_visible`.

        Parameters
        ----------
        v : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The raw rows to start from, or one row of shape (n_features,).
        random_state : int, RandomState or None
            None continues the model's own random stream, so that each call differs.

        Returns
        -------
        v_new : ndarray of shape (n_samples, n_features) or (n_features,)
            In the units of the raw data. Boolean for unscaled Bernoulli visible units.
        """
        rows, is_single_row = self._check_visible_rows(v)
        stack = self._get_device_stack()
        rng = self._select_rng(random_state)
        visible = conditionals.encode_complete_visible(stack, rows)
        state = conditionals.sample_hidden(stack.levels[0].machine, visible, rng)
        samples = conditionals.sample_visible(stack, state, rng)
        return samples[0] if is_single_row else samples

    def sample_hidden(
        self, v: MatrixLike, y: LabelsLike = None, *, random_state: RandomStateLike = None
    ) -> Float32Array:
        """Sample the hidden units from p(h | v). `transform` returns their means.

        Parameters
        ----------
        v : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw rows, or one row of shape (n_features,). A missing value is replaced by its
            mean-field estimate.
        y : label or array-like of shape (n_samples,), optional
            The states of the class units of ``labels=True``. By default, they are missing.
        random_state : int, RandomState or None
            None continues the model's own random stream, so that each call differs.

        Returns
        -------
        h : ndarray of shape (n_samples, n_components) or (n_components,)
            With `dropout`, the dropped units are zero.
        """
        rows, is_single_row = self._check_visible_rows(v)
        stack = self._get_device_stack()
        class_indices = stack.encode_classes(y, rows.shape[0])
        visible = conditionals.encode_complete_visible(stack, rows, class_indices)
        rng = self._select_rng(random_state)
        _, hidden = conditionals.sample_hidden(stack.levels[0].machine, visible, rng)
        samples = np.ascontiguousarray(stack.backend.to_host(hidden.value))
        return samples[0] if is_single_row else samples

    def sample_visible(
        self, h: ArrayLike, *, totals: ArrayLike | None = None, random_state: RandomStateLike = None
    ) -> NDArray[Any]:
        """Sample the visible units from p(v | h).

        Parameters
        ----------
        h : array-like of shape (n_samples, n_components) or (n_components,)
            Hidden states, or means.
        totals : int or array-like of shape (n_samples,), optional
            The length of each document. Required for replicated softmax units only.
        random_state : int, RandomState or None
            None continues the model's own random stream, so that each call differs.

        Returns
        -------
        v : ndarray of shape (n_samples, n_features) or (n_features,)
            Raw rows, as `gibbs` returns them.
        """
        stack = self._get_device_stack()
        h, is_single_row = wrap_single_row(h)
        state = conditionals.create_hidden_state(stack.levels[0].machine, h, totals)
        samples = conditionals.sample_visible(stack, state, self._select_rng(random_state))
        return samples[0] if is_single_row else samples

    def compute_visible_means(
        self, h: ArrayLike, *, totals: ArrayLike | None = None, decode: bool = True
    ) -> NDArray[Any]:
        """Compute the means of the visible units under p(v | h).

        Parameters
        ----------
        h : array-like of shape (n_samples, n_components) or (n_components,)
            Hidden states, or means.
        totals : int or array-like of shape (n_samples,), optional
            The length of each document. Required for replicated softmax units only.
        decode : bool
            If True, return raw rows, in which a category is the most probable one. If False, return
            one column per visible unit, as in `components_`, including the probability of each
            category, bin and class.

        Returns
        -------
        means : ndarray of shape (n_samples, n_features) or (n_samples, n_visible)
            Without the first axis if `h` has none.
        """
        stack = self._get_device_stack()
        h, is_single_row = wrap_single_row(h)
        state = conditionals.create_hidden_state(stack.levels[0].machine, h, totals)
        means = conditionals.compute_visible_means(stack, state, decode=decode)
        return means[0] if is_single_row else means

    def _check_visible_rows(self, v: MatrixLike) -> tuple[Rows, bool]:
        """Return `v` as encoded rows, and whether it was a single row."""
        has_schema = self._get_machine_stack().preprocessor.schema is not None
        table, is_single_row = wrap_single_row(v, match_names=has_schema)
        return self.check_input(table), is_single_row

    def _select_rng(self, random_state: RandomStateLike) -> CounterRNG:
        return self.rng_ if random_state is None else self._create_rng(random_state)

    def pseudo_likelihood(self, X: MatrixLike, y: LabelsLike = None) -> Float64Array:
        """Compute each row's exact log pseudo-likelihood, the sum of log p(v_i | all other v).

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Rows without missing values. The visible units must be discrete.
        y : array-like of shape (n_samples,), optional
            Class labels. Required with ``labels=True``.

        Returns
        -------
        pseudo_likelihood : ndarray of shape (n_samples,)
        """
        rows = self.check_input(X)
        stack = self._get_machine_stack()
        check_has_likelihood(stack)
        class_indices = stack.encode_classes(y, rows.shape[0])
        seed = self.rng_.seed
        results = []
        for block in stack.iterate_blocks(rows):
            inputs, has_nan = stack.preprocess_block(rows[block])
            visible, has_nan = stack.levels[0].encode_visible(inputs, has_nan, class_indices[block])
            if has_nan:
                raise InputError(
                    "pseudo_likelihood requires X without missing values, and y if labels=True"
                )
            conditioning = Conditioning(row_seeds=hash_rows(inputs, seed))
            visible = binarize_rows(self.machine_.layers[0], visible, seed, conditioning)
            results.append(compute_pseudo_likelihood(self.machine_, visible))
        return np.concatenate(results)

    def score_samples(self, X: MatrixLike) -> Float64Array:
        """Score each row. Higher is more typical.

        If the visible units are all Bernoulli or all spins, the score is the log pseudo-likelihood
        estimated from one flipped unit, as in `BernoulliRBM`. Otherwise it is the negative free
        energy or, with rectified units, the negative reconstruction error.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)

        Returns
        -------
        scores : ndarray of shape (n_samples,)
        """
        stack = self._get_machine_stack()
        machine = self.machine_
        if machine.has_rectified_units or not machine.layers[0].binary_values:
            return -self.compute_anomaly_scores(X)

        def estimate_scores(block: Rows) -> Float64Array:
            visible = conditionals.encode_complete_visible(stack, block)
            return estimate_pseudo_likelihood(machine, visible, self.rng_.seed)

        return stack.apply_by_block(estimate_scores, self.check_input(X))

    @property
    def components_(self) -> Float32Array:
        """A read-only copy of the weights. Assign to the attribute to change them."""
        return super().components_

    @components_.setter
    def components_(self, values: ArrayLike) -> None:
        weights = self.machine_.unstandardize(np.asarray(values))
        self.machine_.couplings[0].weights.assign(to_float32(weights.T))

    @property
    def intercept_visible_(self) -> Float32Array:
        """The visible biases."""
        return self.machine_.layers[0].bias

    @intercept_visible_.setter
    def intercept_visible_(self, values: ArrayLike) -> None:
        self.machine_.layers[0].bias[:] = values

    @property
    def intercept_hidden_(self) -> Float32Array:
        """The hidden biases."""
        return self.machine_.layers[1].bias

    @intercept_hidden_.setter
    def intercept_hidden_(self, values: ArrayLike) -> None:
        self.machine_.layers[1].bias[:] = values

    @property
    def h_samples_(self) -> Float32Array:
        """The hidden states of the persistent chains."""
        return self.chains_.hidden_samples
