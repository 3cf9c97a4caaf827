"""`read_sequences` on each format, as people save it."""

import gzip
import json

import mido
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

from dbnpipe import read_sequences
from dbnpipe.errors import InputError
from dbnpipe.sequence_readers.midi import write_midi
from dbnpipe.sequence_readers.tokenizer import tokenize_texts
from tests.support.sequence_examples import format_conll

TOKENS = [["#", "NA", "Zürich"], ["007"], ["go", "on"]]
TAGS = [["O", "O", "B-city"], ["B-code"], ["O", "O"]]
CONLL = format_conll(TOKENS, TAGS)
RECORDS = [{"Tokens": a, "ner_tags": b} for a, b in zip(TOKENS, TAGS, strict=True)]
TAGGED_FILES = {
    "clean.conll": CONLL.encode(),
    "windows.CONLL": f"\ufeff\n\n{CONLL}\n\n".replace("\n", " \r\n").encode(),
    "utf16.txt": CONLL.encode("utf-16"),
    "compressed.conll.gz": gzip.compress(CONLL.encode()),
    "header.iob": f"Word\tTag\n{CONLL}".encode(),
    "comments.conll": f"# newdoc\n# text = x\n{CONLL}".encode(),
    "2003.txt": ("-DOCSTART- -X- O O\n\n" + format_conll(TOKENS, TAGS, " NN  I-NP ")).encode(),
    "records.jsonl": "\n\n".join(map(json.dumps, RECORDS)).encode(),
    "table.csv": "Title\n\ntags;text\nO O B-city;# NA Zürich\nB-code;007\nO O;go on\n".encode(),
}


@pytest.mark.parametrize("name", TAGGED_FILES)
def test_tagged_formats_give_same_sequences(name, tmp_path):
    (tmp_path / name).write_bytes(TAGGED_FILES[name])
    X, y = read_sequences(tmp_path / name, "tags")
    assert (list(X), y) == (TOKENS, TAGS)


def test_conllu_skips_multiword_tokens_and_selects_column(tmp_path):
    rows = ["1-2 du _ _ _", "1 de de ADP P", "2 le le DET D", "", "1 Oui oui INTJ I"]
    lines = ["\t".join([*row.split(), *"_____"]) if row else "" for row in rows]
    (path := tmp_path / "a.conllu").write_text("# sent_id = 1\n" + "\n".join(lines))
    X, y = read_sequences(path, "tags")
    assert (list(X), y) == ([["de", "le"], ["Oui"]], [["ADP", "DET"], ["INTJ"]])
    assert read_sequences(path, "tags", label="5")[1] == [["P", "D"], ["I"]]


@pytest.mark.parametrize(
    ("name", "content", "task", "message"),
    [
        ("a.conll", "a\tO\nb\tO\n\nc\nd\tO\n", "tags", "a.conll, line 4: 'c' has 1 columns"),
        ("a.conll", "a\nb\n", "tags", "has no tags"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": ', "classes", "line 3 is not a JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"label": 0}', "classes", "line 2 lacks the key"),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text": 5}',
            "classes",
            "line 2 is not a sequence",
        ),
        ("a.jsonl", '{"text": "a b", "tags": ["O"]}', "tags", "line 1 has 2 steps, but 1 tags"),
        ("a.csv", "x,label\na,1\nb,0\n", "classes", "name it with data.text"),
        ("a.csv", "text,label\na,1.5\nb,0.25\n", "classes", "continuous"),
        ("a.json", "[[[60], [200]]]", "frames", "frame 2 has the pitch 200"),
        ("a.mid", "MThd", "frames", "cannot read a.mid as MIDI"),
        ("a.mat", "text", "frames", "cannot read piano rolls"),
    ],
)
def test_malformed_file_error_names_cause(name, content, task, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_sequences(tmp_path / name, task)


def test_tokenizer_separates_punctuation():
    texts = ["Don\u2019t go!<br /><br />'10/10'", "", " \u00a0", "हिन्दी 好看"]
    expected = [["Don't", "go", "!", "'", "10", "/", "10", "'"], [], [], ["हिन्दी", "好", "看"]]
    assert list(tokenize_texts(texts, splits_punctuation=True)) == expected


def test_directory_has_layout_of_imdb(tmp_path):
    names = ["train/pos/1_9", "train/neg/2_1", "train/unsup/3_0", "train/urls_pos", "test/neg/4_2"]
    for name in [*names, "valid/pos/5_8", "imdbEr"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(f"café {name[-1]}")
    X, y = read_sequences(tmp_path, "classes", split="train")
    assert (list(X), y.tolist()) == ([["café", "1"], ["café", "9"]], ["neg", "pos"])
    assert read_sequences(tmp_path, "classes", split="test")[1].tolist() == ["neg"]


def test_text_table_merges_spellings_of_classes(tmp_path):
    frame = pd.DataFrame({"Body": ["a", None, "b c", "d"], "Class": ["Pos", "neg", " pos", "NA"]})
    frame.to_parquet(tmp_path / "a.parquet")
    X, y = read_sequences(tmp_path / "a.parquet", "classes")
    assert (list(X), y.tolist()) == ([["a"], [], ["b", "c"], ["d"]], ["Pos", "neg", "Pos", None])


def test_long_table_is_ordered_by_time(tmp_path):
    rows = ["unit;day;load;state", "b;13/01/2024;3,5;x", "a;01/02/2024;2;y", "a;02/01/2024;1;"]
    (path := tmp_path / "a.csv").write_text("\n".join([*rows, "b;12/01/2024;;x"]))
    settings = {"identifier": "unit", "time": "day", "label": "state"}
    X, y = read_sequences(path, "classes", **settings)
    assert_array_equal(np.hstack(list(X)), [[np.nan, 1], [3.5, 2]])
    assert y.tolist() == ["x", "y"]
    assert read_sequences(path, "tags", **settings)[1] == [["x", "x"], [None, "y"]]
    for row, message in (
        ("b;14/01/2024;1;y", "label 'state' differs"),
        (";14/01/2024;1;y", "empty"),
    ):
        path.write_text("\n".join([*rows, row]))
        with pytest.raises(InputError, match=f"line 5: .*{message}"):
            read_sequences(path, "classes", **settings)


def test_music_formats_give_same_rolls(tmp_path):
    rolls = list((np.random.default_rng(0).random((2, 9, 88)) < 0.1).astype(np.uint8))
    rolls[1][-2:] = 0
    pitches = [[(np.flatnonzero(frame) + 21).tolist() for frame in roll] for roll in rolls]
    (tmp_path / "a.json").write_text(json.dumps({"train": pitches[:1], "valid": pitches[1:]}))
    np.save(tmp_path / "a.npy", 100 * np.array(rolls))
    savemat(tmp_path / "a.mat", {"traindata": rolls[0], "testdata": rolls[1]})
    for index, roll in enumerate(rolls):
        write_midi(roll, tmp_path / f"{index}.mid", 0.3)
    for name in ("a.json", "a.npy", "a.mat", "*.mid"):
        assert_array_equal(list(read_sequences(tmp_path / name, "frames")[0]), rolls)
    assert len(read_sequences(tmp_path / "a.json", "frames", split="validation")[0]) == 1


def test_midi_follows_tempo_and_skips_percussion(tmp_path):
    messages = [
        mido.Message("note_on", note=60),
        mido.Message("note_on", note=40, channel=9),
        mido.MetaMessage("set_tempo", tempo=1_000_000, time=480),
        mido.Message("note_on", note=64),
        mido.Message("note_on", note=60, velocity=0, time=240),
        mido.Message("note_off", note=64, time=240),
    ]
    for name in ("a.mid", "b.MID"):
        mido.MidiFile(tracks=[mido.MidiTrack(messages)]).save(tmp_path / name)
    roll = read_sequences(tmp_path, "frames", frame_seconds=0.5)[0][0]
    assert [(np.flatnonzero(frame) + 21).tolist() for frame in roll] == [[60], [60, 64], [64]]


def test_file_and_class_names_need_not_be_utf8(tmp_path):
    for name in ("a", "caf\udce9"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.txt").write_text("some text")
        write_midi(np.eye(4, 88), tmp_path / name / "1.mid", 0.5)
    assert read_sequences(tmp_path, "classes")[1].tolist() == ["a", r"caf\xe9"]
    assert len(read_sequences(tmp_path, "frames")[0]) == 2


def test_ragged_features_are_rejected_with_line_number(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": [[1, [2]]], "label": "a"}\n')
    with pytest.raises(InputError, match="line 1 is not an array of numbers"):
        read_sequences(path, "classes")
