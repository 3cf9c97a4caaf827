"""The recurrent recipes through the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dbnpipe
from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.datasets.sequences import Sequences, Symbols
from dbnpipe.datasets.splits import split_rows
from dbnpipe.settings import SplitSettings
from tests.support.cli import enter_working_directory, invoke_cli, run_inference, run_recipe
from tests.support.sequence_examples import create_requests, create_reviews, format_conll

SMALL_NETWORK = "layers = [16]\nembedding_size = 8\nbatch_size = 8\nn_iter = 8\ndropout = 0.1\n"


@pytest.fixture(autouse=True)
def _write_recipes(tmp_path, monkeypatch):
    enter_working_directory(tmp_path, monkeypatch)
    Path("tags.toml").write_text(f"[tagger]\n{SMALL_NETWORK}")
    Path("classes.toml").write_text(f"[sequence_classifier]\n{SMALL_NETWORK}")
    Path("music.toml").write_text("[rnnrbm]\nlayers = [4]\nn_components = 3\nk = 1\nn_iter = 2\n")


def test_tagger_trains_predicts_and_retrains():
    X, y = create_requests(400)
    Path("a.conll").write_text(format_conll(X, y))
    run = run_recipe("a.conll", recipe="tags.toml")
    assert run["metrics"]["test_f1"] > 0.99
    assert "F1 score of the test chunks" in Path(run["report"]).read_text()
    Path("new.conll").write_text("\n\n".join(map("\n".join, X[:3])))
    assert invoke_cli("predict", run["model"], "new.conll", "-o", "out.conll").exit_code == 0
    assert Path("out.conll").read_text() == format_conll(X[:3], y[:3])

    def retrain_model(day, X, y, *options):
        Path("a.conll").write_text(format_conll(X, y))
        arguments = ["--dataset", "a.conll", "--date", f"2027-01-0{day}", "--json", *options]
        return json.loads(invoke_cli("retrain", "tags.toml", *arguments).stdout)

    assert retrain_model(1, X, y)["outcome"] == "published"
    added_X, added_y = create_requests(40, seed=1)
    warm_entry = retrain_model(2, X + added_X, y + added_y, "--warm")
    assert (warm_entry["outcome"], warm_entry["started_from"]) == ("published", "2027-01-01")
    shifted_tags = [[*tags[1:], "O"] for tags in y + added_y]
    assert "collapses" in retrain_model(3, X + added_X, shifted_tags)["reason"]


def test_frequent_new_word_forces_cold_start(skip_figures):
    X, y = create_requests(300)
    arguments = ["tags.toml", "--dataset=a.conll", "--set=tagger.n_iter=1", "--warm", "--force"]
    entries = []
    for day, count in enumerate([0, 3, 30], start=1):
        new_X = [[*tokens, "kindly"] for tokens in X[:count]]
        new_y = [[*tags, "O"] for tags in y[:count]]
        Path("a.conll").write_text(format_conll(X + new_X, y + new_y))
        result = invoke_cli("retrain", *arguments, f"--date=2027-01-0{day}", "--json")
        entries.append(json.loads(result.stdout))
    assert [entry["started_from"] for entry in entries] == ["", "2027-01-01", ""]
    assert "frequent new words" in entries[-1]["reason"]


def test_prediction_reads_token_column_of_training(skip_figures):
    X, y = create_requests(40)
    Path("a.conll").write_text(format_conll([[f"x\t{word}" for word in row] for row in X], y))
    run = run_recipe("a.conll", "--set", "data.text=2", recipe="tags.toml")
    assert run_inference("predict", run["model"], "a.conll")["token"][0] == "flight"


def test_classifier_uses_official_split_and_sweeps():
    Path("reviews").mkdir()
    for seed, (name, count) in enumerate({"train": 200, "dev": 30, "test": 40}.items()):
        texts, labels = create_reviews(count, seed)
        frame = pd.DataFrame({"id": range(count), "text": texts, "label": labels})
        frame.to_json(f"reviews/{name}.jsonl", orient="records", lines=True)
    run = run_recipe("reviews", recipe="classes.toml")
    assert run["metrics"]["test_error"] == run["metrics"]["test_bigram_error"] == 0
    assert "200 training, 30 validation and 40 test rows" in Path(run["report"]).read_text()
    frame.drop(columns="label").to_csv("new.csv", index=False)
    predictions = run_inference("predict", run["model"], "new.csv")
    assert predictions["prediction"].tolist() == labels
    assert predictions["id"].tolist() == list(map(str, range(40)))

    options = ["--dataset", "reviews", "--vary", "sequence_classifier.n_iter=0,8", "--json"]
    ranking = json.loads(invoke_cli("sweep", "classes.toml", *options).stdout)["ranking"]
    assert ranking[0]["validation_error"] == 0 < ranking[1]["validation_error"]


def test_long_table_is_tagged_in_order_of_time():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"unit": np.arange(150).repeat(8), "hour": np.tile(np.arange(8), 150)})
    frame["mode"] = generator.choice(["idle", "busy"], len(frame))
    frame["load"] = generator.normal(size=len(frame))
    frame["label"] = "was_" + frame.groupby("unit")["mode"].shift(fill_value="idle")
    frame.sample(frac=1, random_state=0).to_csv("a.csv", index=False)
    options = ["--set", "data.identifier=unit", "--set", "data.time=hour"]
    run = run_recipe("a.csv", *options, recipe="tags.toml")
    assert run["metrics"]["test_f1"] > 0.99
    frame[:8][::-1].drop(columns="label").to_csv("new.csv", index=False)
    predictions = run_inference("predict", run["model"], "new.csv")
    assert predictions["prediction"].tolist() == frame["label"][:8].tolist()


def test_music_is_scored_sampled_and_continued(monkeypatch):
    monkeypatch.setattr("dbnpipe.estimators.rnn_rbm.MAX_TEMPERATURE_COUNT", 50)
    rolls = np.random.default_rng(0).random((30, 6, 88)) < 0.05
    np.save("a.npy", rolls)
    run = run_recipe("a.npy", recipe="music.toml")
    metrics = run["metrics"]
    assert metrics["log_likelihood"] == pytest.approx(
        metrics["independent_log_likelihood"], rel=0.2
    )
    assert len(run_inference("score", run["model"], "a.npy")) == 30

    dbnpipe.load(run["model"]).write_midi(rolls[0], "start.mid")
    for name in ("b.mid", "b.npy"):
        options = ["--start", "start.mid", "--frames", 5, "-o", name]
        assert invoke_cli("sample", run["model"], *options).exit_code == 0
    expected = np.vstack([rolls[0], np.load("b.npy")[0]])
    assert_array_equal(dbnpipe.read_sequences("*.mid", "frames")[0][0], expected)
    assert "holds one piece" in invoke_cli("sample", run["model"], "-n", 2, "-o", "c.mid").output


def test_copies_of_a_sequence_share_a_split():
    tokens = np.random.default_rng(0).integers(50, size=(300, 4), dtype=np.int32)
    symbols = Symbols(np.vstack([tokens, tokens[::-1]]).ravel(), list(map(str, range(50))))
    sequences = Sequences.from_lengths([4] * 600, tokens=symbols)
    for indices in split_rows(sequences, np.zeros(600, bool), SplitSettings()).values():
        assert_array_equal(indices, 599 - indices[::-1])
        assert len(indices) > 20


def test_named_dataset_is_checked_against_its_digest(monkeypatch):
    Path("jsb").mkdir()
    Path("jsb", CATALOG["jsb"].files[0].name).write_text("[]")
    monkeypatch.setattr(
        "dbnpipe.datasets.download._list_base_urls", lambda _: [Path("jsb").absolute().as_uri()]
    )
    with pytest.raises(ValueError, match="the SHA-256 of jsb-chorales-quarter"):
        dbnpipe.read_sequences("jsb", "frames")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("default --dataset atis", "needs a recipe such as tagger"),
        ("tagger --dataset digits", "needs a recipe such as default"),
        ("default --dataset a.conll", "or the recipe tagger"),
        ("tagger --dataset a.conll --set classifier.init=random", "the only model section"),
    ],
)
def test_mismatched_recipe_is_explained(arguments, message):
    Path("a.conll").write_text("a\tO\n")
    result = invoke_cli("run", *arguments.split())
    assert result.exit_code != 0
    assert message in result.output


def test_inspect_counts_tokens_and_labels():
    Path("a.csv").write_text("text,label\ngood good film,yes\nbad film,no\ngood,yes\n")
    summary = json.loads(invoke_cli("inspect", "a.csv", "--recipe=lstm", "--json").stdout)
    lengths, tokens, labels = summary["columns"]
    assert (summary["row_count"], summary["task"]) == (3, "classification")
    assert lengths["range"] == ["1", "3"]
    assert tokens["top_categories"] == {"good": 3, "film": 2, "bad": 1}
    assert labels["top_categories"] == {"yes": 2, "no": 1}
