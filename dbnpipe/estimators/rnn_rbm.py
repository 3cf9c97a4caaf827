"""The estimator of polyphonic music."""

import os
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dbnpipe.backend import Float32Array, Float64Array
from dbnpipe.base import LabelsLike, MatrixLike, create_constructor
from dbnpipe.datasets.sequences import Sequences
from dbnpipe.errors import InputError
from dbnpipe.estimators.model import OPTIONAL_MODEL_FIELDS
from dbnpipe.estimators.sequence_base import SequenceModel
from dbnpipe.estimators.structured_base import STRUCTURED_MODEL_FIELDS
from dbnpipe.limits import MAX_SEQUENCE_LENGTH, check_limit
from dbnpipe.preprocessing.step_encoder import EncodedSequences, StepEncoder
from dbnpipe.protocols import RandomStateLike
from dbnpipe.recurrent.initialization import create_network, draw_music_weights
from dbnpipe.recurrent.rnn_rbm import (
    ConditionalRBM,
    ContrastiveDivergenceObjective,
    create_conditional_rbm,
)
from dbnpipe.sequence_readers.midi import write_midi
from dbnpipe.sequence_readers.piano_rolls import KEY_COUNT
from dbnpipe.serialization.registry import serializable
from dbnpipe.settings import Count, DataSettings, validate_value
from dbnpipe.settings.sequences import RNNRBMSettings
from dbnpipe.training.context import FitContext

Direction = Literal["forward", "reverse"]

AUTO_TRANSPOSITION = 5
MAX_TEMPERATURE_COUNT = 1000
MIN_TEMPERATURE_COUNT = 200
AUTO_SWEEP_COUNT = 5_000_000  # of all chains of AIS together


@serializable("RNNRBM", [*STRUCTURED_MODEL_FIELDS, "model_"], OPTIONAL_MODEL_FIELDS)
class RNNRBM(SequenceModel[RNNRBMSettings]):
    """A recurrent network that sets the biases of an RBM for each frame of a piano roll.

    A sequence is a binary array of shape (n_frames, n_keys). `read_sequences` reads them from
    files, with the 88 keys of a piano.

    Attributes
    ----------
    history_ : list of dict
        The metrics of each epoch.
    chosen_ : dict
        The values chosen for settings that are "auto".

    Examples
    --------
    >>> import numpy as np
    >>> from dbnpipe import RNNRBM
    >>> scale = np.eye(8)[np.arange(32) % 8]
    >>> model = RNNRBM((16,), n_components=4, random_state=0).fit([scale] * 4)
    >>> model.sample(2, n_frames=5, start=[scale[:3], scale[:6]]).shape
    (2, 5, 8)
    """

    settings_type = RNNRBMSettings
    __init__ = create_constructor(RNNRBMSettings)
    structured_task = "frames"

    model_: ConditionalRBM

    def fit(
        self,
        X: MatrixLike,
        y: LabelsLike = None,
        *,
        validation: MatrixLike = None,
        start: RNNRBM | None = None,
        context: FitContext | None = None,
    ) -> Self:
        """Train by contrastive divergence, and by backpropagation through time.

        Parameters
        ----------
        X : list of arrays of shape (n_frames, n_keys), or Sequences
        y : None
            Ignored.
        validation : list of arrays, or Sequences, optional
            Evaluated after each epoch.
        start : RNNRBM, optional
            A fitted model whose weights are the starting point.
        context : FitContext, optional
            Checkpointing.

        Returns
        -------
        self
        """
        with self._start_structured_fit(X, y, context, start) as session:
            settings = session.settings
            pieces = session.data.rows
            indices, held_out = self._select_training_rows(
                session, None, pieces.lengths > 0, has_validation=validation is not None
            )
            visible_means = _compute_frame_means(pieces[indices])
            rng = session.create_rng()
            if session.previous:
                self.encoder_ = session.previous.encoder_
                self.model_ = session.previous.model_
            else:
                self.encoder_ = StepEncoder(pieces.format, len(visible_means))
                generator = rng.spawn_generator()
                output_count = len(visible_means) + settings.n_components
                network = create_network(
                    settings, self.encoder_, "previous", output_count, draw_music_weights, generator
                )
                self.model_ = create_conditional_rbm(
                    network, visible_means, generator, matches_means=settings.weight_init == "auto"
                )
            train, held_out_segments = (
                self._encode_pieces(part.cut_into_segments(settings.segment_length))
                for part in (
                    pieces[indices],
                    pieces[held_out] if validation is None else self.check_input(validation),
                )
            )
            self._resolve_epoch_count(settings, len(train))
            if settings.transpose == "auto":
                is_piano = len(visible_means) == KEY_COUNT and not pieces.format.schema
                settings.transpose = self.chosen_["transpose"] = AUTO_TRANSPOSITION * is_piano
            model = session.to_device(self.model_)
            objective = ContrastiveDivergenceObjective(model, settings, rng)
            self._train_parameters(
                session, objective, [train], [held_out_segments], rng, model_=model
            )
        return self

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: int = 200,
        start: MatrixLike = None,
        n_sweeps: int = 25,
        random_state: RandomStateLike = None,
    ) -> NDArray[np.uint8]:
        """Generate pieces, or continue them.

        Parameters
        ----------
        n_samples : int
        n_frames : int
            The number of new frames of each piece.
        start : list of arrays of shape (length, n_keys), or Sequences, optional
            The beginning of every piece, or of each. It is not part of the result.
        n_sweeps : int
            The number of Gibbs sweeps for each frame.
        random_state : int, RandomState or None

        Returns
        -------
        rolls : ndarray of shape (n_samples, n_frames, n_keys)
        """
        primers = self.check_input([[]] if start is None else start)
        sample_count = validate_value(n_samples, Count, "n_samples")
        frame_count = validate_value(n_frames, Count, "n_frames")
        check_limit(MAX_SEQUENCE_LENGTH, frame_count, "frames", "n_frames")
        if len(primers) == 1:
            primers = primers[np.zeros(sample_count, np.intp)]
        elif sample_count not in (1, len(primers)):
            raise InputError(f"start has {len(primers)} pieces, but n_samples is {sample_count}")
        rolls = self._to_device(self.model_).sample_frames(
            self._encode_pieces(primers),
            frame_count,
            validate_value(n_sweeps, Count, "n_sweeps"),
            self._create_rng(random_state),
        )
        return rolls.astype(np.uint8)

    def write_midi(self, roll: ArrayLike, path: str | os.PathLike[str]) -> None:
        """Write one piece as a MIDI file. This requires the extra ``dbnpipe[midi]``.

        Parameters
        ----------
        roll : array-like of shape (n_frames, 88)
        path : path-like
            An existing file is replaced atomically.
        """
        frame_seconds = self.encoder_.format.frame_seconds or DataSettings.frame_seconds
        write_midi(roll, Path(path), frame_seconds)

    def log_likelihood(
        self,
        X: MatrixLike,
        *,
        direction: Direction = "forward",
        n_runs: int = 1,
        n_temperatures: int | None = None,
        random_state: RandomStateLike = 0,
    ) -> Float64Array:
        """Estimate the log-probability of each frame given the earlier ones, by AIS.

        Parameters
        ----------
        X : list of arrays of shape (n_frames, n_keys), or Sequences
        direction : {"forward", "reverse"}
            Forward AIS tends to overestimate the likelihood, and reverse AIS to underestimate it.
        n_runs : int
            The number of chains for each frame. One suffices for the mean of many frames.
        n_temperatures : int, optional
            By default 1,000 for up to 5,000 chains, and down to 200 for more.
        random_state : int, RandomState or None

        Returns
        -------
        log_likelihoods : ndarray of shape (total_n_frames,)
            In nats, for all pieces in turn.
        """
        data = self._encode_pieces(self.check_input(X))
        run_count = validate_value(n_runs, Count, "n_runs")
        temperature_count = validate_value(n_temperatures, Count | None, "n_temperatures")
        affordable_count = AUTO_SWEEP_COUNT // max(run_count * int(data.lengths.sum()), 1)
        default_count = min(max(affordable_count, MIN_TEMPERATURE_COUNT), MAX_TEMPERATURE_COUNT)
        return self._to_device(self.model_).estimate_log_likelihoods(
            data,
            run_count,
            temperature_count or default_count,
            self._create_rng(random_state),
            is_reverse=validate_value(direction, Direction, "direction") == "reverse",
        )

    def score(self, X: MatrixLike, y: LabelsLike = None) -> float:
        """Return the mean log-likelihood per frame of `X`, by reverse AIS. `y` is ignored."""
        log_likelihoods = self.log_likelihood(X, direction="reverse")
        if not len(log_likelihoods):
            raise InputError("X has no frames")
        return float(log_likelihoods.mean())

    def _encode_pieces(self, pieces: Sequences) -> EncodedSequences:
        data = self.encoder_.encode(pieces)
        if pieces.lengths.any():
            _compute_frame_means(pieces)  # validates the values
        return data


def _compute_frame_means(pieces: Sequences) -> Float32Array:
    """Return how often each key is on. Raise `InputError` unless all values are 0 or 1."""
    if pieces.features is None:
        raise InputError("RNNRBM needs binary arrays of shape (n_frames, n_keys), got tokens")
    sums = np.zeros(pieces.features.shape[1])
    for block in pieces.iterate_blocks():
        frames = pieces.features[block.list_steps()]
        if len(invalid := frames[(frames != 0) & (frames != 1)]):
            raise InputError(
                f"RNNRBM needs frames of 0 and 1, got {invalid[0]:g}; for velocities, pass roll > 0"
            )
        sums += frames.sum(axis=0)
    return (sums / pieces.lengths.sum()).astype(np.float32)
