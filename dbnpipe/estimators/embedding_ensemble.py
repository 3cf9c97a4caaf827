"""The supervised model of a table: embedding networks, each without one fold of the rows."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.backend.rng import CounterRNG
from dbnpipe.datasets.hashes import splitmix64
from dbnpipe.datasets.splits import compute_split_keys
from dbnpipe.estimators import embedding_init
from dbnpipe.estimators.callbacks import create_stage_callbacks
from dbnpipe.estimators.fit_session import FitSession
from dbnpipe.estimators.network_utils import OutputSpec, map_network
from dbnpipe.estimators.semi_supervised import LabeledData
from dbnpipe.layers.network import Layer, Network
from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.ensemble import (
    EnsembleObjective,
    MemberRows,
    assign_folds,
    stack_member_data,
)
from dbnpipe.preprocessing.embedding_encoder import EmbeddingEncoder
from dbnpipe.preprocessing.preprocessor import PreprocessedData
from dbnpipe.settings import ClassifierSettings
from dbnpipe.training.checkpoints import get_cached_trial
from dbnpipe.training.loop import fit
from dbnpipe.training.state import History
from dbnpipe.utils.blockwise import (
    MappedRows,
    Rows,
    RowSubset,
    concatenate_lazily,
    materialize_rows,
    subsample_evenly,
    to_dense,
)
from dbnpipe.utils.thread_limits import limit_kernel_threads

MIN_FOLD_COUNT = 5
# In multiply-adds of the largest layer. On less, a further thread mostly waits for the others.
MIN_WORK_PER_THREAD = 2**20
MAX_SAMPLE_ROWS = 20_000
MAX_SAMPLE_VALUES = 2**23
PRETRAINED_FRACTIONS = (0.0, 0.5, 1.0)
TRIAL_EPOCH_FRACTION = 0.1
TRIAL_VALIDATION_ROWS = 700  # members are added to a trial until they validate on this many rows
# Averaging removes part of the members' overfitting, so a later epoch that is nearly as good for
# each of them is better for the ensemble.
CLASSIFICATION_SCORE_TOLERANCE = 0.005
REGRESSION_SCORE_TOLERANCE = 0.02


class HeldOutOutputs(NamedTuple):
    """The outputs of networks for labeled rows on which they were not trained."""

    outputs: Float32Array  # of shape (row_count, output_count)
    targets: NDArray[Any]
    weights: Float64Array


@dataclass
class EnsembleTrainer:
    """Trains the members. Create it with `create_trainer`.

    Attributes
    ----------
    estimator : estimator
        Callbacks receive copies of it.
    session : FitSession
        Its settings have no "auto".
    encoder : EmbeddingEncoder
    output_spec : OutputSpec
    data : LabeledData
        The embedding's inputs for the training rows, followed by the validation rows.
    member_rows : list of MemberRows
    """

    estimator: object
    session: FitSession[ClassifierSettings]
    encoder: EmbeddingEncoder
    output_spec: OutputSpec
    data: LabeledData
    member_rows: list[MemberRows]

    def train_new_members(self, raw_rows: Rows) -> tuple[list[Network], History, float]:
        """Return the networks, their history, and the fraction of RBM weights in their start.

        The RBM learns from `raw_rows`, which include those without a label.
        """
        settings = self.session.settings
        rng = CounterRNG(settings.random_state)
        width = len(self.encoder.features) * int(settings.embedding)
        sample_size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // width + 1)
        labeled_sample = subsample_evenly(self.data.rows, sample_size)[:]
        starts = [
            embedding_init.create_hidden_network(self.encoder, labeled_sample, settings, rng)
            for _ in self.member_rows
        ]
        fraction = 0.0
        if settings.init == "stack" and settings.n_iter and self._has_validation_rows:
            sample = subsample_evenly(raw_rows, sample_size)[:]
            inputs = self.encoder.transform(self.session.data.preprocessor, sample)
            pretrained = embedding_init.pretrain_first_layer(self.session, starts[0], inputs)
            mix = partial(embedding_init.mix_pretrained_weights, pretrained=pretrained)
            fraction = self._choose_pretrained_fraction(starts, mix)
            starts = [mix(start, fraction=fraction) for start in starts]
        return *self._train_networks(list(map(self._add_output_layer, starts)), settings), fraction

    def continue_members(self, networks: Sequence[Network]) -> tuple[list[Network], History]:
        """Train copies of `networks`. The first one keeps fold 0, and so never sees its rows."""
        starts = [networks[index % len(networks)] for index in range(len(self.member_rows))]
        return self._train_networks(starts, self.session.settings)

    def compute_held_out_outputs(self, networks: Sequence[Network]) -> HeldOutOutputs | None:
        """Apply each of the trained `networks` to its validation rows, if there are any."""
        if not self._has_validation_rows:
            return None
        data = self.data
        outputs = [
            map_network(network, RowSubset(data.rows, rows.validation), self.session.backend)
            for network, rows in zip(networks, self.member_rows, strict=True)
        ]
        indices = np.concatenate([rows.validation for rows in self.member_rows])
        return HeldOutOutputs(np.vstack(outputs), data.targets[indices], data.weights[indices])

    @property
    def _has_validation_rows(self) -> bool:
        return all(len(rows.validation) for rows in self.member_rows)

    def _choose_pretrained_fraction(
        self, starts: Sequence[Network], mix: Callable[..., Network]
    ) -> float:
        """Return the candidate with the lowest validation loss after a short trial fit."""
        settings = self.session.settings
        epoch_count = math.ceil(TRIAL_EPOCH_FRACTION * int(settings.n_iter))
        trial_settings = replace(settings, n_iter=epoch_count, verbose=0)
        member_count = math.ceil(TRIAL_VALIDATION_ROWS / len(self.member_rows[0].validation))

        def run_trial(fraction: float) -> float:
            networks = [
                self._add_output_layer(mix(start, fraction=fraction))
                for start in starts[:member_count]
            ]
            _, history = self._train_networks(networks, trial_settings, is_trial=True)
            score_name = next(name for name in history[0] if name.startswith("validation_"))
            return min(epoch[score_name] for epoch in history)

        checkpoints = self.session.context.checkpoints
        return min(
            PRETRAINED_FRACTIONS,
            key=lambda fraction: get_cached_trial(checkpoints, partial(run_trial, fraction)),
        )

    def _add_output_layer(self, hidden: Network) -> Network:
        """Append a layer that predicts the class frequencies, or the mean of the target."""
        layer = Layer.create_zeroed(hidden.sizes[-1], self.output_spec.output_count)
        if self.output_spec.has_classes:
            indices = self.member_rows[0].train
            weights = self.data.weights[indices]
            counts = np.bincount(self.data.targets[indices], weights, len(layer.bias))
            layer.bias[:] = np.log((counts + 1) / (counts + 1).mean())
        return hidden + Network([layer])

    def _train_networks(
        self, starts: Sequence[Network], settings: ClassifierSettings, *, is_trial: bool = False
    ) -> tuple[list[Network], History]:
        """Train a copy of each of `starts`, as the first members."""
        session = self.session
        rng = session.create_rng()
        members = [self._create_member(deepcopy(start), rng) for start in starts]
        has_classes = self.output_spec.has_classes
        tolerance = CLASSIFICATION_SCORE_TOLERANCE if has_classes else REGRESSION_SCORE_TOLERANCE
        objective = EnsembleObjective(members, tolerance)

        arrays = list(self.data.to_training_data())
        if self.data.sample_weight is not None:
            arrays.append(self.data.sample_weight.astype(np.float32)[:, None])
        generator = rng.spawn_generator()
        train_indices, validation_indices = zip(*self.member_rows[: len(starts)], strict=True)
        validation = None
        if self._has_validation_rows:
            validation = stack_member_data(arrays, validation_indices, generator)
        else:
            settings = replace(settings, patience=None)
        data = stack_member_data(arrays, train_indices, generator)
        weight_count = max(math.prod(layer.coupling.shape) for layer in starts[0].layers[1:])
        work = weight_count * settings.get_batch_size(data[0].shape[0])

        def get_networks() -> list[Network]:
            return [session.to_host(member.network) for member in members]

        callbacks = create_stage_callbacks(
            self.estimator, session.context, lambda: {"networks_": get_networks()}
        )
        with limit_kernel_threads(max(work // MIN_WORK_PER_THREAD, 1)):
            history = fit(
                objective,
                data,
                validation,
                settings,
                rng,
                checkpoints=session.context.checkpoints,
                callbacks=None if is_trial else callbacks,
            )
        return get_networks(), history

    def _create_member(self, network: Network, rng: CounterRNG) -> Backpropagation:
        settings = self.session.settings
        hidden_rates = [float(settings.dropout)] * (len(network.layers) - 2)
        return Backpropagation(
            self.output_spec.model_name,
            self.session.to_device(network),
            self.output_spec.loss_type(backend=self.session.backend),
            [0, float(settings.input_dropout), *hidden_rates],
            rng,
            settings.max_norm,
        )


def create_trainer(
    estimator: object,
    session: FitSession[ClassifierSettings],
    encoder: EmbeddingEncoder,
    output_spec: OutputSpec,
    train: LabeledData,
    validation: LabeledData | None,
) -> EnsembleTrainer:
    """Encode the labeled rows, and divide them among `ensemble_size` members.

    Validation rows that are marked `is_trainable` are part of fold 0. Any others are held out from
    all members.
    """
    settings = session.settings
    parts = [train, validation] if validation else [train]
    sources = [part.source for part in parts if part.source]
    encode = partial(encoder.transform, session.data.preprocessor)
    views = [MappedRows(source.raw_rows, encode, encoder.width) for source in sources]
    rows = materialize_rows(
        concatenate_lazily(views),
        encoder.width,
        np.asarray,
        max_width=session.data.preprocessor.column_count,
        scratch_directory=session.context.scratch_directory,
    )
    weights = np.concatenate([part.weights for part in parts])
    targets = np.concatenate([part.targets for part in parts])
    data = LabeledData(rows, targets, weights / weights.mean() if np.ptp(weights) else None)

    fold_sources = sources if sources[-1].is_trainable and not settings.n_labels else sources[:1]
    keys = splitmix64(np.concatenate(list(map(_get_split_keys, fold_sources))))
    member_count = int(settings.ensemble_size)
    is_validation = np.arange(len(keys)) >= len(train.targets)
    folds = assign_folds(keys, is_validation, max(member_count, MIN_FOLD_COUNT))
    fold_count = folds.max() + 1
    shared_indices = np.arange(len(keys), len(targets))
    member_rows = []
    for index in range(member_count):
        is_held_out = (folds == index % fold_count) & (fold_count > 1)
        held_out_indices = np.append(np.flatnonzero(is_held_out), shared_indices)
        member_rows.append(MemberRows(np.flatnonzero(~is_held_out), held_out_indices))
    return EnsembleTrainer(estimator, session, encoder, output_spec, data, member_rows)


def _get_split_keys(data: PreprocessedData) -> NDArray[np.uint64]:
    if data.split_keys is not None:
        return data.split_keys
    dense_rows = MappedRows(data.raw_rows, to_dense, data.preprocessor.column_count)
    return compute_split_keys(dense_rows, data.preprocessor.schema, None, None)
