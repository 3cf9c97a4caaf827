"""The manual's examples run, its links resolve, and its generated page is current."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from dbnpipe.tasks.cli import main

from dbnpipe.recipes import SHIPPED_RECIPES, Recipe
from tests.support.cli import REPOSITORY_ROOT, SALES_PATH, invoke_cli, run_program

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _limit_automatic_epochs(monkeypatch):
    """These tests check that the examples run, not how well they train."""
    monkeypatch.setattr("dbnpipe.estimators.auto_defaults.MAX_EPOCH_FACTOR", 0)
    monkeypatch.setattr("dbnpipe.estimators.auto_defaults.MAX_COMPANION_EPOCHS", 2)
    monkeypatch.setattr("dbnpipe.estimators.auto_defaults.TABLE_STEP_COUNT", 100)
    monkeypatch.setattr("dbnpipe.estimators.embedding_defaults.MAX_EPOCH_COUNT", 2)


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@for_each_page
def test_python_and_toml_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBNPIPE_STORE", "store")
    for code in find_code_blocks(page, "python"):
        if re.search("register_family|configure_luigi|event_handler", code):  # global state
            subprocess.run([sys.executable, "-c", code], check=True)
        else:
            exec(code, {})
    for text in find_code_blocks(page, "toml"):
        assert Recipe.from_dict("example", tomllib.loads(text)).sections


@for_each_page
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@for_each_page
def test_commands_parse_and_run_on_bundled_data(page, tmp_path, monkeypatch, skip_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBNPIPE_STORE", str(tmp_path.parent / "manual"))  # pages repeat some runs
    Path("data").mkdir()
    for name in ("data/sales.csv", "sales.csv", "new.csv", "with-missing.csv"):
        shutil.copy(SALES_PATH, name)
    script = "".join(find_code_blocks(page, "sh")).replace("\\\n", "")
    model_directory = None
    for line in re.findall(r"(?m)^dbnpipe .*", script):
        _, command, *arguments = shlex.split(line, comments=True)
        parameters = main.commands[command].make_context(command, list(arguments)).params
        if parameters.get("recipe") in SHIPPED_RECIPES:
            Recipe.load(parameters["recipe"], parameters.get("set", ()))
        if command == "run":
            model_directory = None
            if parameters["dataset"] == "digits" or Path(parameters["dataset"]).is_file():
                result = invoke_cli(command, *arguments, "--json")
                model_directory = json.loads(result.stdout)["model"]
        elif model_directory and arguments[0] == "MODEL":
            assert invoke_cli(command, model_directory, *arguments[1:]).exit_code == 0
            assert Path(arguments[arguments.index("-o") + 1]).is_file()


def test_settings_page_is_current():
    render = runpy.run_path(REPOSITORY_ROOT / "docs/write_settings.py")["render_settings_page"]
    assert (REPOSITORY_ROOT / "docs/settings.md").read_text("utf-8").strip() == render()


@pytest.mark.parametrize("name", ["", *main.commands])
def test_help_has_examples_that_parse(name):
    examples = re.findall(r"(?m)^ *dbnpipe (\w+)(.*)", main.commands.get(name, main).help)
    assert examples
    for command, arguments in examples:
        if "--help" not in arguments:
            main.commands[command].make_context(command, shlex.split(arguments))


@pytest.mark.parametrize(
    ("arguments", "expected_suggestion"),
    [
        ("rnu", "run"),
        ("run --datset digits", "--dataset"),
        ("run --dataset mnsit", "mnist"),
        ("run spikng --dataset digits", "spiking"),
        ("run --dataset digits --set energy.metod=cd", "energy.method"),
        ("run --dataset sales.csv --label churnd", "churned"),
    ],
)
@pytest.mark.system
def test_misspelled_name_gets_nearest_suggestion(arguments, expected_suggestion, tmp_path):
    shutil.copy(SALES_PATH, tmp_path)
    process = run_program("dbnpipe", *arguments.split(), cwd=tmp_path)
    assert process.returncode != 0
    assert re.search(f"(?i)did you mean.*'{expected_suggestion}'", process.stderr), process.stderr
