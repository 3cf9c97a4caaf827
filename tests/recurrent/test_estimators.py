"""`SequenceTagger` and `SequenceClassifier`, as users call them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import normalize

from dbnpipe import RNNRBM, SequenceClassifier, SequenceTagger, load
from dbnpipe.errors import InputError
from dbnpipe.recurrent.latent_semantics import compute_word_vectors
from tests.support.interruption import fit_with_interruption
from tests.support.sequence_examples import FAST_SETTINGS, create_requests, create_reviews


@pytest.fixture(scope="module")
def tagger():
    return SequenceTagger(n_iter=25, dropout=0.1, **FAST_SETTINGS).fit(*create_requests(100))


def test_tagger_uses_context_and_survives_saving(tagger, tmp_path):
    X, y = create_requests(40, seed=1)
    tagger.save(tmp_path)
    for model in (tagger, load(tmp_path), pickle.loads(pickle.dumps(tagger))):
        assert model.predict(X) == y
    assert tagger.score([" ".join(tokens) for tokens in X], y) == 1


def test_empty_sequences_and_unknown_tokens_and_tags(tagger):
    assert tagger.predict([]) == []
    assert tagger.predict([[], ""]) == [[], []]
    assert list(map(len, tagger.predict([["unseen", "語"], [], ["to"]]))) == [2, 0, 1]
    probabilities = tagger.predict_proba([[], ["unseen"]])
    assert [item.shape for item in probabilities] == [(0, 5), (1, 5)]
    assert probabilities[1].sum() == pytest.approx(1)
    X = ["flight f1 from boston to denver"]
    assert tagger.score(X, ["O O O B-from O B-new"]) == 0.5
    assert tagger.score(X, [["O", "O", "O", "B-from", "O", None]]) == 1


def test_vocabulary_has_only_training_words():
    X = [[f"word{index}", "shared"] for index in range(20)]
    model = SequenceTagger(n_iter=1, patience=1, validation_fraction=0.25, **FAST_SETTINGS)
    assert len(model.fit(X, [[0, 1]] * 20).encoder_.vocabulary.tables[0]) == 16
    model.fit(X, [[0, 1]] * 20, np.arange(20) < 3, validation=([["other"]], [[7]]))
    assert model.encoder_.vocabulary.tables[0] == ["shared", "word0", "word1", "word2"]
    assert model.classes_.tolist() == [0, 1]


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop", "adadelta"])
def test_classifier_learns_word_order(optimizer):
    X, y = create_reviews(200)
    rate = 10 if optimizer == "adadelta" else "auto"
    model = SequenceClassifier(n_iter=10, optimizer=optimizer, learning_rate=rate, **FAST_SETTINGS)
    model.fit(pd.Series([*X, None, "unlabeled"]), [*y, "pos", None])
    assert model.score(*create_reviews(50, seed=1)) == 1
    assert_allclose(model.predict_proba(["", "unseen"]).sum(axis=1), 1, rtol=1e-6)


def test_classifier_scales_and_imputes_time_series():
    generator = np.random.default_rng(0)
    y = np.arange(120) % 2
    X = []
    for label in y:
        ramp = np.linspace(0, 1, generator.integers(5, 15))[:: 1 - 2 * label]
        series = 5000 + 100 * np.column_stack([ramp, generator.random(len(ramp))])
        X.append(np.where(generator.random(series.shape) < 0.05, np.nan, series))
    scores = cross_val_score(SequenceClassifier(n_iter=10, **FAST_SETTINGS), X, y, cv=2)
    assert scores.min() > 0.95


def test_embeddings_keep_unit_length():
    settings = FAST_SETTINGS | {"optimizer": "sgd", "learning_rate": 1, "embedding_size": 70}
    model = SequenceTagger(n_iter=1, normalize_embeddings=True, **settings)
    table = model.fit(*create_requests(20)).network_.embeddings.to_numpy()
    assert_allclose(np.linalg.norm(table, axis=1), 1, rtol=1e-5)


def test_warm_start_continues_without_changing_start(tagger):
    X, y = create_requests(20, seed=2)
    expected = np.vstack(tagger.predict_proba(X))
    continued = clone(tagger).set_params(n_iter=1, learning_rate=1e-4).fit(X, y, start=tagger)
    assert continued.score(X, y) == 1
    assert_array_equal(np.vstack(tagger.predict_proba(X)), expected)
    with pytest.raises(InputError, match="lacks the class 'new'"):
        continued.set_params(warm_start=True).fit(["a b"], ["O new"])
    with pytest.raises(InputError, match="cannot change window"):
        continued.set_params(window=3).fit(X, y)


@pytest.mark.parametrize("name", ["tagger", "rnnrbm"])
def test_resumed_fit_is_identical(name, tmp_path):
    model = SequenceTagger(n_iter=3, **FAST_SETTINGS)
    data = create_requests(30)
    if name == "rnnrbm":
        model = RNNRBM((4,), n_components=3, k=1, n_iter=3, random_state=0)
        data = [list(np.random.default_rng(0).random((12, 5, 88)) < 0.1)]
    assert fit_with_interruption(model, tmp_path, *data).history_ == model.fit(*data).history_


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (["a b", "c"], ["O B-x", "O O"], "sequence 1 has 1 steps, but 2 tags"),
        (["a b"], ["O O"], "at least 2 distinct tags"),
        (["a b"], None, "y must have the tags"),
        ("a b", ["O B-x"], "X must be a list"),
        (["a", ["b"]], ["O", "B-x"], r"X\[1\] has tokens, but earlier sequences have text"),
        ([np.ones((1, 2)), np.ones((1, 3))], ["O", "B-x"], r"X\[1\] has shape \(1, 3\)"),
        ([[1.0, np.inf]], ["O B-x"], "infinite"),
        ([[1.0, 1e300]], ["O B-x"], "too large for float32"),
        ([["a", "b"]], [[0.5, 1.5]], "has the tag 0.5"),
    ],
)
def test_invalid_input_is_rejected(X, y, message):
    with pytest.raises(InputError, match=message):
        SequenceTagger().fit(X, y)


def test_word_vectors_match_singular_vectors_of_tf_idf():
    X = [["a", "b", "a"], ["b", "c"], ["d"], [], ["c", "a", "d", "d"], ["e", "a"]]
    model = SequenceClassifier(n_iter=0, min_count=1).fit(X, [0, 1] * 3)
    vocabulary = model.encoder_.vocabulary
    data = model.encoder_.encode(model.check_input(X))
    vectors = compute_word_vectors(data, vocabulary.row_count, 3, seed=0)[2:]
    counts = np.array([[tokens.count(word) for word in vocabulary.tables[0]] for tokens in X])
    weights = np.log1p(counts) * np.log(7 / np.count_nonzero(counts, axis=0))
    expected = normalize(np.linalg.svd(normalize(weights)).Vh[:3].T)
    assert_allclose(vectors @ vectors.T, expected @ expected.T, atol=1e-4)
