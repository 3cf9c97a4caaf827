"""Machines whose hidden units depend on each other: the DBM, the ShapeBM and the general one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dbnpipe.backend import Float32Array
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.mean_field import run_mean_field
from dbnpipe.boltzmann.units import Bernoulli, Spin, Units, create_units
from dbnpipe.errors import InputError
from dbnpipe.estimators.boltzmann_base import BOLTZMANN_FIELDS, BoltzmannEstimator
from dbnpipe.estimators.dbn import DBN
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.rbm import RBM
from dbnpipe.layers.base import Coupling
from dbnpipe.layers.dense import Dense, LateralWeights
from dbnpipe.layers.factory import create_zeroed_coupling
from dbnpipe.layers.tiled import TiledWeights
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import (
    BoltzmannMachineSettings,
    DBMSettings,
    DBNSettings,
    ShapeBMSettings,
    count_reused_layers,
    get_doubled_side,
    parse_settings,
    settings_to_dict,
)
from dbnpipe.stack.levels import MachineLevel
from dbnpipe.training.context import FitContext
from dbnpipe.utils.blockwise import Rows

DBM_FIELDS = (*BOLTZMANN_FIELDS, "history_")
OPTIONAL_DBM_FIELDS = (*OPTIONAL_MODEL_FIELDS, "samples_modes_")


@serializable("DBM", DBM_FIELDS, OPTIONAL_DBM_FIELDS)
class DBM(BoltzmannEstimator[DBMSettings]):
    """Deep Boltzmann machine (Salakhutdinov and Hinton, 2009).

    An undirected model with several layers of Bernoulli hidden units. They are pretrained as RBMs,
    and then trained jointly, with mean-field inference for the data and persistent chains for the
    model. `transform` returns the mean-field means of the top layer.

    Attributes
    ----------
    weights_ : list of ndarray of shape (n_lower, n_upper)
        Copies of the weights between adjacent layers, from the bottom up.
    biases_ : list of ndarray of shape (n_units,)
        The biases of each layer, the visible one first.
    links_ : dict of int to ndarray of shape (n_units, n_units)
        Copies of the lateral weights, by layer index.
    components_ : ndarray of shape (layers[0], n_visible)
        A read-only copy of the first weights.
    samples_modes_ : bool
        Whether `sample` returns each pixel's most probable state given the hidden units, as it
        does for binary images with `overlap`. Independent draws would be speckled.
    history_ : list of dict
        The metrics of each epoch of joint training.
    chosen_ : dict
        The values chosen for settings that are "auto".
    n_features_in_ : int
        The number of input columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import DBM
    >>> X, _ = load_digits(return_X_y=True)
    >>> dbm = DBM((16, 8), n_iter=1, pretrain={"n_iter": 1}, random_state=0).fit(X)
    >>> [weights.shape for weights in dbm.weights_]
    [(64, 16), (16, 8)]
    """

    settings_type = DBMSettings
    __init__ = create_constructor(DBMSettings)

    samples_modes_: bool = False  # a saved model may lack it

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        validation: MatrixLike = None,
        start: DBN | DBM | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Fit the preprocessing, pretrain the layers, and then train them jointly.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Raw training rows. NaN marks a missing value.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            Rows are drawn in proportion to their weights.
        validation : array-like, sparse matrix or data frame, optional
            Rows that are evaluated after each epoch, and used for early stopping.
        start : DBN or DBM, optional
            A fitted model that supplies the preprocessing, the architecture and the initial
            weights, in place of `init`. It is not modified.
        context : FitContext, optional
            Checkpointing and the directory for temporary files.

        Returns
        -------
        self
        """
        if not isinstance(start, DBN | DBM | None):
            raise InputError(f"start must be a DBN or a DBM, got {type(start).__name__}")
        with self._start_fit(
            X,
            sample_weight,
            y=y,
            validation=validation,
            context=context,
            start=start,
            resolve_auto=False,
        ) as session:
            if session.previous:
                self._resolve_auto(session.settings, session.data)
                visible_states = self._resume_machine(session)
            else:
                visible_states = self._initialize_from_start(session, start)
            is_binary = isinstance(self.machine_.layers[0], Bernoulli)
            self.samples_modes_ = is_binary and isinstance(self.machine_.couplings[0], TiledWeights)
            self._train_machine(session, visible_states)
        return self

    def get_stack_level(self) -> MachineLevel:
        return super().get_stack_level()._replace(samples_modes=self.samples_modes_)

    def _initialize_from_start(
        self, session: FitSession[DBMSettings], start: DBN | DBM | None
    ) -> Rows:
        """Create the machine from `start` or as `init` says. Return as `_initialize_machine`."""
        settings = session.settings
        if start is None and settings.init == "stack":
            start = _pretrain_stack(session)
        sources = _adopt_architecture(start, settings) if start else []
        self._resolve_auto(settings, session.data)
        template = sources[0].get_stack_level() if sources else None
        visible_states = self._initialize_machine(session, template=template)
        if isinstance(start, DBN):
            _compose_rbms([rbm.machine_ for rbm in sources], self.machine_)
        elif start:
            _copy_parameters(start.machine_, self.machine_)
        return visible_states

    def _create_machine(self, visible_units: Units, settings: DBMSettings) -> Machine:
        if 0 in settings.links and not isinstance(visible_units, Bernoulli | Spin):
            raise InputError(
                "links can join only binary visible units; remove 0 from links, or set "
                "preprocess.threshold"
            )
        sizes = settings.layers or settings.default_layers
        layers = [visible_units, *(create_units("bernoulli", [size]) for size in sizes)]
        couplings: list[Coupling] = [
            create_zeroed_coupling(
                len(visible_units), sizes[0], self._get_image_shape(settings), settings.overlap
            )
        ]
        couplings += [Dense.create_zeroed(lower, upper) for lower, upper in pairwise(sizes)]
        lateral_weights = [
            LateralWeights.create_zeroed(len(units)) if index in settings.links else None
            for index, units in enumerate(layers)
        ]
        return Machine(layers, couplings, lateral_weights=lateral_weights if settings.links else [])

    def _get_image_shape(self, settings: DBMSettings) -> list[int] | None:
        if settings.overlap is None:
            return None
        return self.preprocessor_.require_image_shape("overlap")

    def _uses_centering(self, settings: DBMSettings) -> bool:
        return settings.centering

    def _get_mean_field_sweep_count(self, settings: DBMSettings) -> int:
        return settings.mean_field

    def compute_layer_means(self, rows: Float32Array) -> list[Float32Array]:
        """Return every layer's mean-field means, the visible one first, for preprocessed `rows`."""
        rows = self.preprocessor_.restore_nan(rows)
        level = self.get_stack_level().transfer_to(self._get_backend())
        visible, has_nan = level.encode_visible(rows, has_nan=False)
        state = run_mean_field(level.machine, visible, has_nan=has_nan)
        return [level.backend.to_host(layer.value) for layer in state]

    def compute_hidden_activations(self, rows: Float32Array) -> list[Float32Array]:
        return self.compute_layer_means(rows)[1:]

    def compute_features(self, rows: Float32Array) -> Float32Array:
        """Concatenate the means of all hidden layers, for preprocessed `rows`."""
        return np.hstack(self.compute_hidden_activations(rows))

    @property
    def sizes(self) -> list[int]:
        """The number of units in each hidden layer."""
        return [len(units) for units in self.machine_.layers[1:]]

    @property
    def weights_(self) -> list[Float32Array]:
        """Copies of the weights between adjacent layers."""
        upper_weights = [coupling.to_numpy() for coupling in self.machine_.couplings[1:]]
        return [self.components_.T, *upper_weights]

    @property
    def links_(self) -> dict[int, Float32Array]:
        """Copies of the lateral weights, by layer index."""
        by_layer = enumerate(self.machine_.lateral_weights)
        return {index: weights.to_numpy() for index, weights in by_layer if weights}

    @property
    def biases_(self) -> list[Float32Array]:
        """The biases of each layer, the visible one first."""
        return [units.bias for units in self.machine_.layers]


@serializable("ShapeBM", DBM_FIELDS, OPTIONAL_DBM_FIELDS)
class ShapeBM(DBM):
    """Shape Boltzmann machine (Eslami and others, 2012): a `DBM` for binary silhouettes.

    The first hidden layer is split among four overlapping tiles of the image, which share their
    weights, so that few training examples suffice.

    Attributes
    ----------
    weights_, biases_, links_, components_, samples_modes_, history_, chosen_, n_features_in_
        As in `DBM`. The tiled weights are expanded to a dense matrix.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import ShapeBM
    >>> silhouettes = load_digits().data > 8
    >>> model = ShapeBM((16, 4), n_iter=1, pretrain={"n_iter": 1}, random_state=0)
    >>> model.fit(silhouettes).sample(2).shape
    (2, 64)
    """

    settings_type = ShapeBMSettings
    __init__ = create_constructor(ShapeBMSettings)


@serializable("BoltzmannMachine", DBM_FIELDS, OPTIONAL_DBM_FIELDS)
class BoltzmannMachine(DBM):
    """General Boltzmann machine: a `DBM` whose binary units are also connected within layers.

    Units with lateral connections are sampled one at a time.

    Attributes
    ----------
    weights_, biases_, links_, components_, samples_modes_, history_, chosen_, n_features_in_
        As in `DBM`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from dbnpipe import BoltzmannMachine
    >>> X = load_digits().data > 8
    >>> model = BoltzmannMachine((8,), n_iter=1, random_state=0).fit(X)
    >>> {index: weights.shape for index, weights in model.links_.items()}
    {0: (64, 64), 1: (8, 8)}
    """

    settings_type = BoltzmannMachineSettings
    __init__ = create_constructor(BoltzmannMachineSettings)


def _pretrain_stack(session: FitSession[DBMSettings]) -> DBN:
    settings = session.settings
    values = settings.stack_defaults | {"layers": settings.layers or settings.default_layers}
    stack_settings = parse_settings(DBNSettings, values | (settings.pretrain or {}), "pretrain.")
    stack_settings = settings.adapt_pretraining(stack_settings, "pretrain.")
    return session.fit_submodel(DBN, settings_to_dict(stack_settings))


def _adopt_architecture(start: DBN | DBM, settings: DBMSettings) -> Sequence[RBM | DBM]:
    """Overwrite the architecture in `settings` with that of `start`, and return its machines."""
    if count_reused_layers(start.sizes, settings.layers) != len(start.sizes):
        raise InputError(f"layers must be all of those of start, {start.sizes}")
    sources: Sequence[RBM | DBM]
    if isinstance(start, DBM):
        sources = [start]
        settings.links = tuple(start.links_)
    else:
        sources = _check_pretrained_rbms(start)
    settings.layers = tuple(start.sizes)
    settings.overlap = sources[0].overlap
    settings.check_sizes(start.sizes)
    return sources


def _check_pretrained_rbms(stack: DBN) -> list[RBM]:
    rbms = []
    for layer_number, rbm in enumerate(stack.rbms_, 1):
        doubled = get_doubled_side(layer_number, len(stack.rbms_))
        expected = (doubled, "bernoulli", False)
        if not isinstance(rbm, RBM) or (rbm.doubled, rbm.hidden, rbm.labels) != expected:
            raise InputError(
                f"to initialize a DBM, layer {layer_number} must be a dense RBM with "
                f"doubled={doubled!r}, hidden='bernoulli' and labels=False"
            )
        rbms.append(rbm)
    return rbms


def _compose_rbms(rbms: Sequence[Machine], target: Machine) -> None:
    """Copy pretrained RBMs into a deep machine.

    A layer between two RBMs had its input doubled in each. It now receives both inputs once, and
    the sum of both biases.
    """
    for units in target.layers:
        units.bias[:] = 0
    for index, rbm in enumerate(rbms):
        target.couplings[index].weights.assign(rbm.couplings[0].weights.to_numpy())
        target.layers[index].bias += rbm.layers[0].bias
        target.layers[index + 1].bias += rbm.layers[1].bias
    if target.log_stds is not None:
        target.log_stds[:] = rbms[0].log_stds


def _copy_parameters(source: Machine, target: Machine) -> None:
    for old, new in zip(source.parameters, target.parameters, strict=True):
        target.backend.assign(new, source.backend.copy_to_host(old))
