"""Distinguishing masks from inputs by their names, and pairing them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from dbnpipe.datasets.formats import escape_file_name, find_split_name
from dbnpipe.errors import InputError

_MASK_WORD = re.compile(
    r"(mask|label|annotation|annot|anno|target|segmentation|seg|trimap)s?|gt|(ground ?)?truth"
    r"|ground|segmentationclass"
)
_INPUT_WORD = re.compile(r"(image|img|input|signal|original|jpegimage)s?")
# A split's name that is joined to a role's, as in "trainannot".
_JOINED_SPLIT_WORD = re.compile(
    rf"(train|training|val|valid|validation|test)({_MASK_WORD.pattern}|{_INPUT_WORD.pattern})"
)
_TRAINING_WORDS = ("train", "training")
_ARRAY_WORDS = {"x": "input", "data": "input", "features": "input", "y": "mask"}

type Key = tuple[tuple[str, ...], ...]
type PartsByEntry = dict[Entry, list[str]]


class Entry(NamedTuple):
    """An image file, a .npy file or an array in a .npz file."""

    path: PurePath  # relative to the source
    member: str = ""  # of a .npz file

    def __str__(self) -> str:
        return escape_file_name(f"{self.path}[{self.member}]" if self.member else str(self.path))

    @property
    def is_array(self) -> bool:
        return self.path.suffix.lower() in (".npy", ".npz")

    @property
    def parts(self) -> list[str]:
        """The directories, the stem and any member."""
        return [*self.path.parent.parts, self.path.stem, *filter(None, [self.member])]

    def find_role(self, label: str = "") -> str:
        """Return "mask", "input" or "". `label` is one more name of the masks."""
        *directories, stem = self.path.with_suffix("").parts
        for part in filter(None, [self.member, *reversed(directories), stem]):
            words = _split_words(part)
            if part == label or (not label and any(map(_MASK_WORD.fullmatch, words))):
                return "mask"
            if any(map(_INPUT_WORD.fullmatch, words)):
                return "input"
            if self.is_array and (roles := {_ARRAY_WORDS.get(word) for word in words} - {None}):
                return str(roles.pop()) if len(roles) == 1 else ""
        return ""

    def find_split(self) -> str:
        """Return "test", "validation" or "". An image's own name does not count."""
        parts = self.parts if self.is_array else self.parts[:-1]
        return find_split_name(" ".join(_split_words("/".join(parts))))

    def find_group(self) -> str:
        """Return the words of all parts but the last that name neither a role nor a split."""
        return self._join_specific_words(self.parts[:-1])

    def find_name(self) -> str:
        """Return the words of all parts that name neither a role nor a split."""
        return self._join_specific_words(self.parts)

    def _join_specific_words(self, parts: Sequence[str]) -> str:
        words = [word for part in _create_key(self, parts) for word in part]
        return " ".join(
            word for word in words if not (word in _TRAINING_WORDS or find_split_name(word))
        )


class Pair(NamedTuple):
    """An input and its mask."""

    image: Entry
    mask: Entry


def select_inputs(entries: Sequence[Entry], label: str = "") -> list[Entry]:
    """Return the entries that are not masks. In a .npz file with named inputs, only those.

    Likewise if `label` is given, as the other entries may be alternative masks.
    """
    roles = [entry.find_role(label) for entry in entries]
    if label and "input" in roles:
        return [entry for entry, role in zip(entries, roles, strict=True) if role == "input"]
    named_paths = {
        entry.path for entry, role in zip(entries, roles, strict=True) if role == "input"
    }
    return [
        entry
        for entry, role in zip(entries, roles, strict=True)
        if role == "input" or (not role and entry.path not in named_paths)
    ]


def pair_entries(entries: Sequence[Entry], label: str, source_name: str) -> list[Pair]:
    """Return each input with its mask. `label` is the name of the masks' directory or array."""
    mask_parts = {
        entry: [part for part in entry.parts if part != label]
        for entry in entries
        if entry.find_role(label) == "mask"
    }
    if not mask_parts:
        expected = repr(label) if label else "masks or labels; name another with --label"
        raise InputError(f"{source_name} has no directory or array named {expected}")
    image_parts = {entry: entry.parts for entry in select_inputs(entries, label)}
    matches = _match_masks(image_parts, mask_parts)
    if not any(matches.values()):
        matches = _match_masks(*map(_remove_common_suffixes, (image_parts, mask_parts)))

    images_by_mask: dict[Entry, Entry] = {}
    for image, mask in matches.items():
        if mask is None:
            raise InputError(f"{image} has no mask in {source_name}")
        if (other := images_by_mask.setdefault(mask, image)) != image:
            raise InputError(f"{other} and {image} both match the mask {mask}; keep one")
    for mask in mask_parts:
        if mask not in images_by_mask:
            raise InputError(f"the mask {mask} has no image or signal in {source_name}")
    return [Pair(image, mask) for mask, image in images_by_mask.items()]


def _match_masks(image_parts: PartsByEntry, mask_parts: PartsByEntry) -> dict[Entry, Entry | None]:
    masks: dict[Key, Entry] = {}
    for mask, parts in mask_parts.items():
        if (other := masks.setdefault(_create_key(mask, parts), mask)) != mask:
            raise InputError(f"{other} and {mask} are masks of the same input; keep one")
    return {
        image: next((masks[key] for key in _list_keys(image, parts) if key in masks), None)
        for image, parts in image_parts.items()
    }


def _remove_common_suffixes(parts_by_entry: PartsByEntry) -> PartsByEntry:
    """Remove the last words that all image files of a directory share, as in "21_manual1.gif"."""
    reversed_names = defaultdict(list)
    for entry in parts_by_entry:
        reversed_names[entry.path.parent].append(_split_words(entry.path.stem)[::-1])
    suffix_lengths = {
        directory: len(list(takewhile(lambda words: len(set(words)) == 1, zip(*names))))  # noqa: B905
        for directory, names in reversed_names.items()
    }
    shortened = dict(parts_by_entry)
    for entry, parts in parts_by_entry.items():
        words = _split_words(entry.path.stem)
        if not entry.is_array and 0 < (length := suffix_lengths[entry.path.parent]) < len(words):
            shortened[entry] = [*parts[:-1], " ".join(words[:-length])]
    return shortened


def _list_keys(image: Entry, parts: list[str]) -> Iterator[Key]:
    """Yield the key of all parts, and then without each one, which may be an unusual role name."""
    yield _create_key(image, parts)
    for index in range(len(parts) if image.is_array else len(parts) - 1):
        yield _create_key(image, parts[:index] + parts[index + 1 :])


def _create_key(entry: Entry, parts: Sequence[str]) -> Key:
    """Return the words of `parts` that do not name a role."""

    def is_role_word(word: str) -> bool:
        is_array_word = entry.is_array and word in _ARRAY_WORDS
        return bool(is_array_word or _MASK_WORD.fullmatch(word) or _INPUT_WORD.fullmatch(word))

    key = (tuple(word for word in _split_words(part) if not is_role_word(word)) for part in parts)
    return tuple(filter(None, key))


def _split_words(name: str) -> list[str]:
    words: list[str] = []
    for word in re.findall(r"\d+|[^\W\d_]+", name.casefold()):
        match = _JOINED_SPLIT_WORD.fullmatch(word)
        words += match.group(1, 2) if match else [word]
    return words
