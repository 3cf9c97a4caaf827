"""A linear classifier of texts: NB-SVM on words and bigrams (Wang and Manning, 2012)."""

import warnings

import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
lazy import pyarrow as pa
lazy from sklearn.svm import LinearSVC

from dbnpipe.backend import BoolArray, Float64Array
from dbnpipe.datasets.hashes import hash_texts, splitmix64
from dbnpipe.datasets.sequences import Sequences
from dbnpipe.evaluation.baselines import MAX_CLASS_COUNT
from dbnpipe.evaluation.run_result import Evaluation, RunResult

FEATURE_COUNT = 2**22  # words and bigrams are hashed
MAX_TOKEN_COUNT = 10_000_000  # in training, times the number of binary classifiers
MAX_TEST_TOKEN_COUNT = 30_000_000
INVERSE_PENALTY = 0.01


def evaluate_bigram_baseline(run: RunResult) -> Evaluation:
    """Return the baseline's test error, if the sequences are tokens alone, and not too many."""
    train = run.splits["train"]
    test = run.splits.get("test")
    if not (test and len(test.labels)):
        return Evaluation({})
    texts = train.labeled_rows[:]
    test_texts = test.labeled_rows[:]
    classes = np.unique(train.labels)
    if texts.features is not None or len(classes) > MAX_CLASS_COUNT:
        return Evaluation({})
    if test_texts.lengths.sum() > MAX_TEST_TOKEN_COUNT:
        return Evaluation({})
    scored_classes = classes[1:] if len(classes) == 2 else classes
    spacing = 1 + int(texts.lengths.sum()) * len(scored_classes) // MAX_TOKEN_COUNT
    features = _extract_features(texts[::spacing])
    used_columns = np.flatnonzero(np.bincount(features.indices))
    if not len(used_columns):
        return Evaluation({})
    features = features[:, used_columns]
    test_features = _extract_features(test_texts)[:, used_columns]
    labels = train.labels[::spacing]
    scores = [_score_class(features, labels == name, test_features) for name in scored_classes]
    indices = np.argmax(scores, axis=0) if len(classes) > 2 else (scores[0] > 0).astype(int)
    return Evaluation({"test_bigram_error": float(np.mean(classes[indices] != test.labels))})


def _extract_features(texts: Sequences) -> scipy.sparse.csr_array:
    """Return whether each text contains each hashed word and bigram."""
    assert texts.tokens
    name_hashes = hash_texts(pa.array([name.lower() for name in texts.tokens.names], pa.string()))
    blocks = []
    for block in texts.iterate_blocks():
        words = name_hashes[texts.tokens.codes[block.list_steps()]]
        offsets = np.append(0, block.lengths.cumsum())
        previous_words = np.roll(words, 1)
        previous_words[offsets[:-1][block.lengths > 0]] = 1
        hashes = np.column_stack([words, words ^ splitmix64(previous_words)])
        columns = (hashes.ravel() % FEATURE_COUNT).astype(np.int32)
        matrix = scipy.sparse.csr_array(
            (np.ones(len(columns), bool), columns, 2 * offsets.astype(np.int32)),
            (len(block), FEATURE_COUNT),
        )
        matrix.sum_duplicates()
        blocks.append(matrix)
    return scipy.sparse.vstack(blocks, "csr")


def _score_class(
    features: scipy.sparse.csr_array, is_member: BoolArray, test_features: scipy.sparse.csr_array
) -> Float64Array:
    """Scale each feature by its naive Bayes log ratio, and return an SVM's test scores."""
    if is_member.all() or not is_member.any():
        return np.full(test_features.shape[0], np.inf if is_member.any() else -np.inf)
    member_counts, other_counts = (
        1 + features.T @ mask.astype(float) for mask in (is_member, ~is_member)
    )
    ratios = np.log(member_counts / member_counts.sum() / (other_counts / other_counts.sum()))
    scaled = scipy.sparse.csr_array(
        (ratios[features.indices], features.indices, features.indptr), features.shape
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm = LinearSVC(C=INVERSE_PENALTY, dual=True, tol=0.01, random_state=0)
        svm.fit(scaled, is_member)
    return test_features @ (ratios * svm.coef_[0]) + svm.intercept_[0]
