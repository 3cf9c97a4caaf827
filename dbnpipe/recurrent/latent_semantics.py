"""Initial embeddings from latent semantic analysis (Deerwester et al., 1990)."""

import numpy as np
import scipy.sparse
lazy from sklearn.utils.extmath import randomized_svd

from dbnpipe.backend import Float32Array
from dbnpipe.preprocessing.step_encoder import EncodedSequences
from dbnpipe.recurrent.network import RecurrentNetwork

MAX_TOKEN_COUNT = 20_000_000
POWER_ITERATION_COUNT = 3
WORD_VECTOR_NORM = 4
NOISE_FACTOR = 0.5  # separates words that always occur together


def initialize_embeddings(network: RecurrentNetwork, data: EncodedSequences, seed: int) -> None:
    """Mix the word vectors of `data` into the random embeddings of `network`."""
    assert network.embeddings is not None
    vectors = compute_word_vectors(data, *network.embeddings.shape, seed)
    network.embeddings.assign(
        WORD_VECTOR_NORM * vectors + NOISE_FACTOR * network.embeddings.to_numpy()
    )


def compute_word_vectors(
    data: EncodedSequences, row_count: int, size: int, seed: int
) -> Float32Array:
    """Return unit vectors that are similar for words that occur in the same sequences.

    They are the right singular vectors of the TF-IDF matrix, of shape (row_count, size). The
    vector of a row that no word selects is zero, and so are columns beyond the matrix's rank.
    """
    data = data[:: 1 + int(data.lengths.sum()) // MAX_TOKEN_COUNT]
    assert data.type_codes is not None
    blocks = []
    for block in data.sequences.iterate_blocks():
        words = data.type_codes[data.read_types(block.list_steps()), 0]
        offsets = np.append(0, block.lengths.cumsum())
        counts = scipy.sparse.csr_array(
            (np.ones(len(words), np.float32), words, offsets), (len(block), row_count)
        )
        counts.sum_duplicates()
        blocks.append(counts)
    matrix = scipy.sparse.vstack(blocks, "csr")
    sequence_counts = np.bincount(matrix.indices, minlength=row_count)
    matrix.data = np.log1p(matrix.data)
    matrix.data *= np.log((len(data) + 1) / sequence_counts[matrix.indices])
    matrix.data /= np.sqrt(matrix.power(2).sum(axis=1)).repeat(np.diff(matrix.indptr))

    _, singular_values, components = randomized_svd(
        matrix, min(size, *matrix.shape), n_iter=POWER_ITERATION_COUNT, random_state=seed
    )
    vectors = np.zeros((row_count, size), np.float32)
    vectors[:, : len(components)] = components.T * (singular_values > 1e-4 * singular_values[0])
    vectors[sequence_counts == 0] = 0
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
