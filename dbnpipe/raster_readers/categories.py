"""Distinguishing categories from groups, among the directories or the files of a source.

A group, such as a patient or a video, stays in one split. A category must be in every split.
"""

import re
from collections import Counter
from collections.abc import Collection

MIN_USUAL_GROUP_COUNT = 10

_CATEGORY_NAME = re.compile(r"(class|category|type|grade|stage) \w+")
_INDIVIDUAL_WORD = re.compile(
    r"\d|\b(patient|subject|person|case|video|clip|seq|sequence|scan|volume|[a-z]$)\b"
)


def has_category_names(names: Collection[str]) -> bool:
    """Return whether the distinct `names` are like "class 1", or are few and like "benign".

    A name consists of lowercase words and numbers, separated by spaces.
    """
    if 2 * sum(bool(_CATEGORY_NAME.fullmatch(name)) for name in names) > len(names):
        return True
    individual_count = sum(bool(_INDIVIDUAL_WORD.search(name)) for name in names)
    return len(names) < MIN_USUAL_GROUP_COUNT and 2 * individual_count <= len(names)


def has_exclusive_labels(label_sets: Collection[set[int]]) -> bool:
    """Return whether most of `label_sets` have a label that no other has."""
    counts = Counter(label for labels in label_sets for label in labels)
    exclusive_count = sum(any(counts[label] == 1 for label in labels) for labels in label_sets)
    return 2 * exclusive_count > len(label_sets)
