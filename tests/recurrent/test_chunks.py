"""Chunk scores and constrained decoding."""

from itertools import product

import numpy as np
import pytest

from dbnpipe.recurrent.chunks import TagScheme

TAGS = ["O", "B-a", "I-a", "B-b", "I-b"]


def list_chunks(tags):
    chunks = []
    for step, tag in enumerate(tags):
        if tag[0] == "I" and step and tags[step - 1][2:] == tag[2:]:
            chunks[-1] = (chunks[-1][0], step, tag[2:])
        elif tag != "O":
            chunks.append((step, step, tag[2:]))
    return set(chunks)


def test_scores_match_set_based_reference():
    generator = np.random.default_rng(0)
    lengths = generator.integers(0, 6, 200)
    true, noise = generator.integers(len(TAGS), size=(2, lengths.sum()))
    predicted = np.where(generator.random(len(true)) < 0.3, noise, true)
    true_sets, predicted_sets = (
        list(map(list_chunks, np.split(np.array(TAGS)[tags], lengths.cumsum()[:-1])))
        for tags in (true, predicted)
    )
    errors = [len(first ^ second) for first, second in zip(true_sets, predicted_sets, strict=True)]
    counts = TagScheme(TAGS).count_chunks(true, predicted, lengths)
    assert counts.count_errors_by_sequence(200).tolist() == errors
    expected_f1 = 1 - sum(errors) / sum(map(len, true_sets + predicted_sets))
    assert counts.compute_scores()["f1"] == pytest.approx(expected_f1)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a E-a S-a B-a I-a E-a O", [(0, 1), (2, 2), (3, 5)]),
        ("b_x l_x u_x", [(0, 1), (2, 2)]),
        ("B I O B", [(0, 1), (3, 3)]),
        ("NOUN NOUN I", [(0, 0), (1, 1), (2, 2)]),
    ],
)
def test_other_tag_schemes(tags, expected):
    names, indices = np.unique_inverse(tags.split())
    chunks = TagScheme(names).find_chunks(indices, np.array([len(indices)]))
    assert list(zip(chunks.first_steps, chunks.last_steps, strict=True)) == expected


def test_decoding_finds_best_valid_path():
    lengths = np.array([4, 0, 1, 3] * 10)
    logits = np.random.default_rng(0).normal(size=(lengths.sum(), len(TAGS))).astype(np.float32)

    def is_valid(path):
        tags = ["O", *(TAGS[index] for index in path)]
        return all(tag[0] != "I" or tags[step][2:] == tag[2:] for step, tag in enumerate(tags[1:]))

    expected = []
    for rows in np.split(logits, lengths.cumsum()[:-1]):
        paths = filter(is_valid, product(range(len(TAGS)), repeat=len(rows)))
        expected += max(paths, key=lambda path, rows=rows: rows[range(len(rows)), list(path)].sum())
    assert TagScheme(TAGS).decode_valid_tags(logits, lengths).tolist() == expected
