"""The data of the recurrent benchmarks, and its padded form for the baselines."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import get_mirror_path
lazy import dbnpipe
lazy from dbnpipe.preprocessing.vocabulary import Vocabulary
lazy from dbnpipe.training.batches import group_by_length


class PaddedBatch(NamedTuple):
    """Time-major arrays. `inputs` are frames, or the codes of each step's window of tokens."""

    inputs: np.ndarray
    targets: np.ndarray
    mask: np.ndarray


def locate_dataset(name):
    """Return the `--dataset` of `name`. IMDB is aclImdb, or has train.jsonl and test.jsonl."""
    return get_mirror_path("imdb") if name == "imdb" else name


@cache
def load_split(task, split):
    location = locate_dataset({"tags": "atis", "classes": "imdb", "frames": "nottingham"}[task])
    return dbnpipe.read_sequences(location, task, split=split)


def create_padded_batches(X, y, vocabulary, settings, batch_size, length_multiple=1, seed=0):
    """Return the batches of one epoch, grouped by length as dbnpipe groups them."""
    generator = np.random.default_rng(seed)
    order = group_by_length(generator.permutation(len(X)), X.lengths, batch_size, generator)
    inputs = X.features
    if vocabulary:
        codes = np.array([vocabulary.encode_token(name)[0] for name in X.tokens.names])
        inputs = codes[X.tokens.codes]
    batches = []
    for start in range(0, len(X), batch_size):
        indices = order[start : start + batch_size]
        part = X[indices]
        length = -(-part.lengths.max() // length_multiple) * length_multiple
        mask = np.arange(length)[:, None] < part.lengths
        steps = np.where(mask, part.starts + np.arange(length)[:, None], 0)
        if vocabulary:
            radius = settings.window // 2
            padded = np.pad(inputs[steps] * mask, [(radius, radius), (0, 0)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, settings.window, axis=0)
            targets = X.tags.codes[steps] if X.tags else y[indices]
            batches.append(PaddedBatch(windows.copy(), targets.astype(np.int64), np.float32(mask)))
        else:
            frames = np.float32(inputs[steps])
            batches.append(PaddedBatch(frames, frames, np.float32(mask)))
    return batches


def fit_vocabulary(X, settings):
    return Vocabulary.fit(X, settings) if X.tokens else None
