"""Artifacts, checkpoints, histories and outputs are no more readable than their source."""

import os
import stat
from io import StringIO
from pathlib import Path

import luigi
import numpy as np
import pytest
from dbnpipe.tasks import Download, Preprocess
from dbnpipe.tasks.stage import Stage
from dbnpipe.tasks.upstream import UpstreamDataset

from dbnpipe import RBM
from dbnpipe.store.artifacts import Artifact
from dbnpipe.store.permissions import compute_source_mask
from dbnpipe.training.checkpoints import Interrupted
from tests.support.cli import TINY_RECIPE, invoke_cli

PRIVATE_MODES = {0o700, 0o600}


@pytest.fixture(autouse=True)
def _create_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o002)
    Path("source").mkdir()
    Path("store").mkdir(0o755)
    np.save("source/x.npy", np.eye(4))
    np.save("y.npy", [0, 1, 0, 1])
    yield
    os.umask(previous_umask)


def get_modes(directory):
    return {stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.rglob("*"))}


@pytest.mark.parametrize(
    ("restricted_path", "source_mode", "store_mode", "expected_modes"),
    [
        ("source/x.npy", 0o444, 0o755, {0o775, 0o664}),
        ("source/x.npy", 0o640, 0o755, {0o770, 0o660}),
        ("source/x.npy", 0o600, 0o755, {0o700, 0o600}),
        ("source", 0o700, 0o755, {0o700, 0o600}),
        ("y.npy", 0o600, 0o755, {0o700, 0o600}),
        ("source/x.npy", 0o600, 0o775, {0o770, 0o660}),
    ],
)
def test_artifacts_follow_source_mode(restricted_path, source_mode, store_mode, expected_modes):
    Path(restricted_path).chmod(source_mode)
    Path("store").chmod(store_mode)
    stage = Download(dataset="source/x.npy", label="y.npy", store="store")
    download = stage.output()
    stage.run()
    assert get_modes(download.path) == expected_modes

    def build(directory):
        assert get_modes(directory) == {max(expected_modes)}
        (directory / "rows").touch()

    derived = Artifact(download.root, {"stage": "Derived", "upstream": {"source": download.key}})
    derived.write(build, ["rows"])
    assert get_modes(derived.path) == expected_modes


def test_source_group_does_not_grant_access_to_another_group(tmp_path, monkeypatch):
    path = tmp_path / "y.npy"
    path.chmod(0o640)
    monkeypatch.setattr("os.getegid", lambda: path.stat().st_gid + 1)
    assert compute_source_mask([path], tmp_path / "store") == 0o077


@pytest.mark.parametrize("location", ["source/inner/x.npy", "link.npy", "link/x.npy"])
def test_any_directory_above_source_restricts_artifact(location):
    Path("source/inner").mkdir()
    Path("source/x.npy").rename("source/inner/x.npy")
    Path("link.npy").symlink_to("source/inner/x.npy")
    Path("link").symlink_to("source/inner")
    Path("source").chmod(0o700)
    stage = Download(dataset=location, store="store")
    stage.run()
    assert get_modes(stage.output().path) == PRIVATE_MODES


@pytest.mark.parametrize(
    ("store_mode", "expected_modes"), [(0o755, PRIVATE_MODES), (0o775, {0o770, 0o660})]
)
def test_copy_of_remote_target_is_private(store_mode, expected_modes):
    class RemoteTarget(luigi.Target):
        path = "x.csv"

        def exists(self):
            return True

        def open(self, mode):
            (download_directory,) = Path("store/.locks").glob("*.draft")
            assert get_modes(download_directory) == {max(expected_modes)}
            return StringIO("a,b\n1,2\n3,5\n")

    Path("store").chmod(store_mode)
    stage = Download(dataset=RemoteTarget(), store="store").resolved
    stage.run()
    assert get_modes(*Path("store/Snapshot").iterdir()) == expected_modes
    assert get_modes(stage.output().path) == expected_modes


@pytest.mark.parametrize(
    ("source_mode", "expected_modes"), [(0o600, PRIVATE_MODES), (0o644, {0o775, 0o664})]
)
def test_copy_of_local_targets_follows_their_modes(tmp_path, source_mode, expected_modes):
    class TwoFiles(luigi.ExternalTask):
        def output(self):
            names = ("source/x.npy", "y.npy")
            return [luigi.LocalTarget(tmp_path / name, luigi.format.Nop) for name in names]

    Path("y.npy").chmod(source_mode)
    UpstreamDataset(TwoFiles()).fetch_location(tmp_path / "store")
    assert get_modes(*Path("store/Snapshot").iterdir()) == expected_modes


def test_checkpoint_of_private_source_is_private():
    class InterruptedFit(Stage):
        def build(self, directory):
            self.fit_context.checkpoints.request_stop()
            RBM(2, random_state=0).fit(np.load(self.dataset.location), context=self.fit_context)

    Path("source/x.npy").chmod(0o600)
    stage = InterruptedFit(dataset="source/x.npy", store="store")
    with pytest.raises((Interrupted, SystemExit)):
        stage.run()
    assert get_modes(stage.output().checkpoint_path) == {0o600}


def test_warm_start_is_as_private_as_its_model():
    RBM(2, n_iter=1, random_state=0).fit(np.eye(4)).save("model")
    Path("model").chmod(0o700)
    np.save("source/x.npy", np.random.default_rng(0).random((40, 4)))
    stage = Preprocess(dataset="source/x.npy", store="store", warm_from="model")
    stage.source.run()
    stage.run()
    assert get_modes(stage.source.output().path) == {0o775, 0o664}
    assert get_modes(stage.output().path) == PRIVATE_MODES


@pytest.mark.usefixtures("skip_figures")
def test_first_history_and_its_page_are_private(rng):
    np.save("source/x.npy", rng.random((300, 10)))
    Path("source/x.npy").chmod(0o600)
    Path("tiny.toml").write_text(TINY_RECIPE)
    arguments = ["tiny.toml", "--dataset=source/x.npy", "--name=x", "--store=store"]
    assert invoke_cli("retrain", *arguments).exit_code == 0
    assert invoke_cli("history", "--store=store", "--html=history.html").exit_code == 0
    paths = [Path("history.html"), *Path("store").glob("*/**/*")]
    assert {path.stat().st_mode & 0o077 for path in paths if path.is_file()} == {0}
    assert Path("store/published/x/history.json") in paths


@pytest.mark.parametrize(
    ("arguments", "private_path", "expected_mode"),
    [
        (["complete", "model", "source/x.npy"], "source/x.npy", 0o600),
        (["transform", "model", "source"], "source/x.npy", 0o600),
        (["score", "model", "source/*.npy"], "source", 0o600),
        (["score", "model", "source"], "model", 0o600),
        (["sample", "model", "--start=source"], "source", 0o600),
        (["sample", "model"], "model", 0o600),
        (["weights", "model"], "model", 0o600),
        (["complete", "model", "source"], "y.npy", 0o664),
    ],
)
def test_output_is_as_private_as_model_and_input(arguments, private_path, expected_mode):
    RBM(2, n_iter=1, random_state=0).fit(np.eye(4)).save("model")
    Path(private_path).chmod(0o700)
    assert invoke_cli(*arguments, "-o", "out.csv").exit_code == 0
    assert get_modes(Path("out.csv")) == {expected_mode}
    assert os.umask(0o002) == 0o002
