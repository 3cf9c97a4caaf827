"""Segmentation through the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import dbnpipe
from dbnpipe.datasets.catalog import CATALOG
from tests.support.cli import enter_working_directory, invoke_cli, run_recipe, snapshot_directory
from tests.support.mask_examples import SMALL_SEGMENTER, create_blocks, save_images


@pytest.fixture(autouse=True)
def _write_recipe(tmp_path, monkeypatch):
    enter_working_directory(tmp_path, monkeypatch)
    lines = [f"{key} = {value}" for key, value in SMALL_SEGMENTER.items()]
    Path("tiny.toml").write_text("\n".join(["[segmenter]", *lines]))


def save_examples(directory, images, masks):
    save_images(f"{directory}/images/{{}}.png", images)
    save_images(f"{directory}/masks/{{}}.png", masks)


def retrain_model(day, images, masks, *options):
    np.savez("a.npz", images=images, masks=masks)
    arguments = ["--dataset", "a.npz", "--date", f"2027-01-0{day}", "--json", *options]
    arguments += ["--set", "split.validation=0.3"]
    return json.loads(invoke_cli("retrain", "tiny.toml", *arguments).stdout)


def test_run_reports_overlays_and_predict_writes_masks():
    images, masks = create_blocks(12)
    save_examples("cells/train", images[:11], masks[:11])
    save_examples("cells/test", images[11:], masks[11:])
    run = run_recipe("cells")
    assert run["metrics"]["test_jaccard"] > 0.9
    assert "test/images/0.png" in Path(run["report"]).read_text()
    for _ in range(2):  # its own masks may be replaced
        assert invoke_cli("predict", run["model"], "cells/test", "-o", "out").exit_code == 0
    expected = dbnpipe.load(run["model"]).predict(images[11:])[0]
    assert_array_equal(Image.open("out/images/0.png"), expected)
    assert len(list(Path("out").rglob("*.png"))) == 1

    files = snapshot_directory("cells")
    result = invoke_cli("predict", run["model"], "cells/test/images", "-o", "cells/test/masks")
    assert "masks/0.png is an input or was not predicted" in result.output
    assert snapshot_directory("cells") == files


def test_signals_are_segmented_line_by_line(skip_figures):
    signals, labels = create_blocks(30)
    np.savez("a.npz", signal=signals, label=labels)
    options = ["--set=segmenter.architecture=cnn1d", "--set=segmenter.filter_size=3"]
    run = run_recipe("a.npz", *options)
    assert invoke_cli("predict", run["model"], "a.npz", "-o", "b.npy").exit_code == 0
    assert np.mean(np.load("b.npy") == labels) > 0.9
    np.save("line.npy", signals[3, 5])
    assert invoke_cli("predict", run["model"], "line.npy", "-o", "c.npy").exit_code == 0
    assert_array_equal(np.load("c.npy"), np.load("b.npy")[3, 5])


def test_batched_prediction_matches_each_file_with_its_masks(monkeypatch):
    monkeypatch.setattr("dbnpipe.inference.masks.MAX_BATCH_PIXELS", 1000)
    images, masks = create_blocks(10)
    model = dbnpipe.Segmenter(**SMALL_SEGMENTER, random_state=0).fit(images, masks)
    model.save("model")
    inputs = [image[: 12 - index % 3] for index, image in enumerate(images[:7])]
    save_images("new/{}.png", inputs)
    np.savez("stacks.npz", first=images[7:9], second=images[9] * 1.0, third=images[:1])
    for source in ("new", "stacks.npz"):
        assert invoke_cli("predict", "model", source, "-o", "out").exit_code == 0
    for index, expected in enumerate(model.predict(inputs)):
        assert_array_equal(Image.open(f"out/{index}.png"), expected)
    expected = model.predict(images)
    for name, index in {"first": slice(7, 9), "second": 9, "third": slice(1)}.items():
        assert_array_equal(
            np.load(f"out/stacks-{name}-predicted.npy"), expected[index], strict=True
        )


def test_unknown_label_in_test_mask_stops_run_before_training(monkeypatch, caplog):
    monkeypatch.delattr(dbnpipe.Segmenter, "fit")
    images, masks = create_blocks(8)
    save_examples("cells/train", images[:7], masks[:7])
    save_examples("cells/test", images[7:], masks[7:] // 5)
    result = invoke_cli("run", "tiny.toml", "--dataset", "cells")
    assert result.exit_code != 0
    assert "test/images/0.png has the unknown label 51" in caplog.text


def test_retraining_warm_starts_and_refuses_collapse(skip_figures):
    images, masks = create_blocks(60, (8, 8))
    assert retrain_model(1, images[:55], masks[:55])["outcome"] == "published"
    entry = retrain_model(2, images, masks, "--warm")
    assert (entry["outcome"], entry["started_from"]) == ("published", "2027-01-01")
    assert retrain_model(3, images, masks[::-1])["outcome"] != "published"


def test_retraining_compares_models_despite_unlabeled_images(skip_figures):
    images, masks = create_blocks(42, (8, 8))
    masks = masks.astype(int)
    masks[::3] = -1
    retrain_model(1, images[:40], masks[:40])
    entry = retrain_model(2, images, masks, "--tolerance=10")
    assert entry["outcome"] == "published"


def test_named_dataset_holds_out_last_five_slices():
    names = [file.name for file in CATALOG["isbi2012"].files if file.directory == "test"]
    assert names == [
        f"{role}/{index}.png" for role in ("image", "label") for index in range(25, 30)
    ]


def test_inspect_counts_pixels_of_each_label():
    images, masks = create_blocks(3)
    save_examples("cells", images, masks)
    summary = json.loads(invoke_cli("inspect", "cells", "--recipe=unet", "--json").stdout)
    columns = {column["name"]: column for column in summary["columns"]}
    assert (summary["row_count"], summary["task"]) == (3, "segmentation")
    assert columns["width"]["range"] == ["16", "16"]
    assert columns["channel 0"]["range"] == [str(images.min()), str(images.max())]
    assert columns["masks"]["top_categories"] == {"0": np.sum(masks == 0), "255": np.sum(masks > 0)}
