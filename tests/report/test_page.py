"""The HTML page, as a browser renders it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support.cli import SALES_PATH, run_recipe

pytestmark = pytest.mark.system

SCRIPT_ELEMENT = "<script>document.title='executed'</script>"
FEW_EPOCHS = [f"--set={section}.n_iter=3" for section in ("pretrain", "autoencoder", "classifier")]
SECTION_TITLES = {
    "Confusion matrix",
    "Probabilities",
    "Worst mistakes",
    "Reconstructions",
    "Latent space",
    "Learning curves",
    "Filters",
    "PCA spectrum",
    "Stages",
    "Settings",
}
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
VIEWPORT_HEIGHT = 800


@pytest.fixture(scope="module")
def report_paths(tmp_path_factory):
    """Reports on images, on a table with markup in its text, and on a rerun of that table."""
    directory = tmp_path_factory.mktemp("reports")
    table_path = directory / "markup.csv"
    table = pd.read_csv(SALES_PATH).rename(columns={"age": SCRIPT_ELEMENT, "plan": "long" * 60})
    table["churned"] = table["churned"].map({"yes": "<img src=x>$\\bad$", "no": "_no"})
    table.to_csv(table_path, index=False)

    def create_report(dataset, *options):
        options = [*options, *FEW_EPOCHS, "--store", directory / "store"]
        return Path(run_recipe(dataset, *options, recipe="default")["report"])

    return {
        "images": create_report("digits"),
        "table": create_report(table_path, "--label", "churned"),
        "rerun": create_report(table_path, "--label", "churned", "--set=classifier.dropout=0.1"),
    }


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs chromium or google-chrome on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", ["images", "table"])
def test_page_is_self_contained_responsive_and_escaped(browser, report_paths, name, width):
    page_url = report_paths[name].as_uri()
    page = browser.new_page(viewport={"width": width, "height": VIEWPORT_HEIGHT}, offline=True)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(page_url)

    assert [url for url in requested_urls if not url.startswith("data:")] == [page_url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
    titles = set(page.locator("h2").all_inner_texts())
    assert titles >= SECTION_TITLES
    assert (titles >= {"Samples", "Completions"}) == (name != "table")

    page.get_by_role("link", name="Stages").click()
    assert 0 <= page.locator("#stages").bounding_box()["y"] + 1 < VIEWPORT_HEIGHT

    assert page.locator("script, img[src=x]").count() == 0
    assert page.title() != "executed"
    assert (SCRIPT_ELEMENT in page.inner_text("body")) == (name == "table")


def test_only_tables_have_baselines_and_importance(report_paths):
    for name, is_table in (("images", False), ("table", True)):
        page = report_paths[name].read_text(encoding="utf-8")
        assert ("<th>boosted trees</th>" in page) == is_table
        assert ('alt="Permutation importance"' in page) == is_table
        assert ("image/png" in page) != is_table
        assert report_paths[name].with_name("importance.json").exists() == is_table
    importance = json.loads(report_paths["table"].with_name("importance.json").read_text())
    assert importance["metric"] == "log_loss"
    names = [item["column"] for item in importance["columns"]]
    assert names.count(SCRIPT_ELEMENT) == names.count("long" * 60) == 1  # raw, not one-hot columns


def test_stage_table_marks_cached_stages(report_paths):
    assert "<td>cached" not in report_paths["table"].read_text(encoding="utf-8")
    rerun_page = report_paths["rerun"].read_text(encoding="utf-8")
    assert "FinetuneAutoencoder</td><td>cached" in rerun_page
    assert "FinetuneClassifier</td><td>ran" in rerun_page
