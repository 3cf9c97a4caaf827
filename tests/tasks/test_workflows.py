"""dbnpipe's tasks inside a user's own Luigi workflow."""

import gzip
import sqlite3
import threading
from contextlib import closing
from datetime import date
from functools import partial
from http.client import HTTPConnection
from http.server import HTTPServer, SimpleHTTPRequestHandler
from io import BytesIO, TextIOWrapper
from pathlib import Path

import luigi
import pytest
from dbnpipe.tasks import Download, Evaluate, Retrain
from dbnpipe.tasks.stage import Stage

import dbnpipe
from dbnpipe.errors import InputError
from tests.support.cli import REPOSITORY_ROOT, SALES_PATH, STORE_PATH, invoke_cli, run_program
from tests.support.sales_pipeline import SALES_PARAMETERS, list_artifacts

pytestmark = pytest.mark.usefixtures("sales", "skip_figures")

HOST = "127.0.0.1"
CLASHING_MODULE = """
import luigi
import dbnpipe.tasks

class Download(luigi.ExternalTask):
    def output(self):
        return luigi.LocalTarget("sales.csv")

class Report(luigi.Task):
    def requires(self):
        return dbnpipe.tasks.Download(recipe="sales.toml", dataset=Download(), label="churned")

    def run(self):
        print(self.input().path)
"""
PLUGIN_MODULE = "import pathlib\npathlib.Path('imported').touch()\n"


class ExportSales(luigi.Task):
    path = luigi.Parameter()

    def output(self):
        return luigi.LocalTarget(self.path)

    def run(self):
        with self.output().open("w") as file:
            file.write(SALES_PATH.read_text())


class HttpTarget(luigi.Target):
    """A file on the test's server, which has no local path."""

    def __init__(self, port, name, decode=lambda file: file):
        self.port = port
        self.path = f"http://{HOST}:{port}/{name}"
        self.name = name
        self.decode = decode

    def fetch_content(self):
        with closing(HTTPConnection(HOST, self.port, timeout=10)) as connection:
            connection.request("GET", f"/{self.name}")
            response = connection.getresponse()
            content = response.read()
            return content if response.status == 200 else None

    def exists(self):
        return self.fetch_content() is not None

    def open(self, mode):
        return self.decode(BytesIO(self.fetch_content()))


class Greeting(Stage):
    text = luigi.Parameter()
    verbosity = luigi.IntParameter(default=0, significant=False)
    products = ("greeting.txt",)

    def build(self, directory):
        (directory / "greeting.txt").write_text(self.text)


@pytest.fixture
def port(tmp_path):
    """The port of a server for the files in `tmp_path`."""
    with HTTPServer((HOST, 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server.server_port
        server.shutdown()
        thread.join()


def build_task(task):
    return luigi.build([task], local_scheduler=True, log_level="WARNING") and task.complete()


def create_stage(stage_type, dataset):
    return stage_type(**SALES_PARAMETERS | {"dataset": dataset})


def test_task_is_a_static_dependency_and_key_comes_from_content(tmp_path):
    export = ExportSales(str(tmp_path / "export.csv"))
    stage = create_stage(Evaluate, export)
    assert stage.deps() == [export]
    assert not stage.complete()
    with pytest.raises(InputError, match="ExportSales does not exist yet"):
        stage.product()
    assert build_task(stage)
    assert stage.product() == Evaluate(**SALES_PARAMETERS).product()
    assert list(dbnpipe.load(stage.product("model")).classes_) == ["no", "yes"]


def test_changed_target_gets_a_new_artifact(sales):
    stage = create_stage(Download, luigi.LocalTarget("sales.csv"))
    assert build_task(stage)
    sales[:100].to_csv("sales.csv", index=False)
    assert not stage.complete()
    assert build_task(stage)
    assert stage.load_dataset().metadata.row_count == 100


@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("sales.csv", lambda file: file),
        ("sales.csv", partial(TextIOWrapper, encoding="utf-8")),
        ("sales.csv.gz", gzip.open),
        ("query", lambda file: file),
    ],
)
def test_remote_target_has_key_of_local_file(port, name, decode):
    Path("sales.csv.gz").write_bytes(gzip.compress(SALES_PATH.read_bytes()))
    Path("query").write_bytes(SALES_PATH.read_bytes())
    stage = create_stage(Download, HttpTarget(port, name, decode))
    assert build_task(stage)
    assert stage.product() == Download(**SALES_PARAMETERS).product()


def test_missing_remote_target_is_a_missing_dependency(port):
    assert not build_task(create_stage(Download, HttpTarget(port, "absent.csv")))
    assert not list_artifacts()


def test_binary_target_that_is_opened_as_text_names_the_format(port, sales):
    sales.to_parquet("sales.parquet")
    stage = create_stage(
        Download, HttpTarget(port, "sales.parquet", partial(TextIOWrapper, encoding="utf-8"))
    )
    with pytest.raises(InputError, match=r"format=luigi\.format\.Nop"):
        stage.complete()


def test_remote_target_is_retrained_and_its_copy_is_collected(port):
    parameters = SALES_PARAMETERS | {"dataset": HttpTarget(port, "sales.csv")}
    tasks = [Retrain(date(2027, 1, day), **parameters) for day in (1, 2)]
    assert all(map(build_task, tasks))
    assert [task.load_entry().outcome for task in tasks] == ["published", "unchanged"]
    assert tasks[0].registry.name == "sales-churned"
    assert len(list_artifacts("Snapshot")) == 1
    for _ in range(2):  # the first command ends this process's leases
        invoke_cli("gc")
    assert not list_artifacts("Snapshot")


@pytest.mark.system
def test_user_tasks_may_have_names_of_stages():
    Path("workflow.py").write_text(CLASHING_MODULE)
    arguments = ["--module", "workflow", "Report", "--local-scheduler", "--no-lock", "--workers=2"]
    result = run_program("luigi", *arguments, PYTHONPATH=".")
    assert result.stdout.strip() == str(Download(**SALES_PARAMETERS).output().path), result.stderr


def test_significant_parameters_of_custom_stage_are_in_its_key():
    stages = [Greeting(dataset="digits", text=text) for text in ("hello", "goodbye")]
    assert all(map(build_task, stages))
    assert [stage.product().read_text() for stage in stages] == ["hello", "goodbye"]
    assert Greeting(dataset="digits", text="hello", verbosity=2).complete()


@pytest.mark.system
def test_command_line_overrides_task_sections_of_configuration():
    override = 'set = ["classifier.n_iter=1"]\ndevice = cuda'
    sections = ("Retrain", "Report", "Evaluate", "FinetuneClassifier")
    Path("luigi.cfg").write_text("".join(f"[{name}]\n{override}\n" for name in sections))
    options = [f"--{name}={value}" for name, value in SALES_PARAMETERS.items()]
    options += ["--date=2027-01-01", "--set=classifier.n_iter=2", "--set=device=cpu"]
    result = run_program(
        "luigi", "--module=dbnpipe.tasks", "Retrain", "--local-scheduler", *options
    )
    assert result.returncode == 0, result.stderr
    assert len(dbnpipe.load(STORE_PATH / "published/sales-churned/latest").history_) == 2


@pytest.mark.system
def test_import_option_reaches_working_directory():
    Path("plugin.py").write_text(PLUGIN_MODULE)
    assert run_program("dbnpipe", "status", "--dataset=digits", "--import=plugin").returncode == 0
    assert Path("imported").exists()
    result = run_program("dbnpipe", "status", "--import=absent")
    assert result.stderr.startswith("Error: cannot import the module 'absent'")


@pytest.mark.system
def test_entry_point_adds_model_family():
    metadata_directory = Path("centroids-1.dist-info")
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: centroids\nVersion: 1\n")
    entry_points = "[dbnpipe.plugins]\ncentroids = tests.support.centroid_family\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    Path("recipe.toml").write_text("[centroid]\n")
    arguments = ["status", "recipe.toml", "--dataset=digits"]
    result = run_program("dbnpipe", *arguments, PYTHONPATH=f".:{REPOSITORY_ROOT}")
    assert "Centroid" in result.stdout, result.stderr


@pytest.mark.system
def test_documented_workflow_survives_a_broken_export(sales):
    def run_night(day, table):
        with closing(sqlite3.connect("shop.db")) as connection:
            table.to_sql("customers", connection, index=False, if_exists="replace")
        options = [
            f"--date=2027-01-0{day}",
            "--Database-path=shop.db",
            "--Retrain-recipe=sales.toml",
        ]
        arguments = ["--module=nightly", "CallList", "--local-scheduler", "--no-lock", *options]
        result = run_program("luigi", *arguments, PYTHONPATH=str(REPOSITORY_ROOT / "docs/examples"))
        assert "This progress looks :)" in result.stderr, result.stderr
        return Path(f"calls/2027-01-0{day}.txt").read_text().split()

    table = sales.assign(churned=sales.churned[:400])
    customer_ids = run_night(1, table)
    assert not Path("alerts.log").exists()
    churn_rate = (sales.set_index("customer_id").churned[customer_ids] == "yes").mean()
    assert churn_rate > 1.5 * (sales.churned == "yes").mean()

    assert run_night(2, table[300:]) == customer_ids
    assert "2027-01-02: the export has 200 rows, against 500" in Path("alerts.log").read_text()
