"""Downloads from a local HTTP server that can simulate failures."""

import gzip
import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import luigi
import numpy as np
import pytest
from dbnpipe.tasks import Download, Preprocess, configure_luigi
from numpy.testing import assert_array_equal

from dbnpipe.datasets.catalog import CATALOG, CatalogEntry, RemoteFile
from dbnpipe.datasets.download import download_dataset
from tests.support.files import encode_idx

IMAGES = np.random.default_rng(0).integers(256, size=(50, 3, 2), dtype=np.uint8)
LABELS = np.arange(50, dtype=np.uint8) % 10
FILE_CONTENTS = {
    "train-images.gz": encode_idx(IMAGES[:40]),
    "train-labels.gz": encode_idx(LABELS[:40]),
    "test-images.gz": encode_idx(IMAGES[40:]),
    "test-labels.gz": encode_idx(LABELS[40:]),
}
FAILURE_MODES = [
    "forbidden",
    "html-page",
    "closed-early",
    "truncated",
    "wrong-content",
    "oversized",
    "no-response",
]


class DatasetRequestHandler(BaseHTTPRequestHandler):
    """Serves /MODE/.../FILE_NAME, where MODE is "valid" or one of `FAILURE_MODES`."""

    def do_GET(self):
        _, mode, *_, file_name = self.path.split("/")
        self.server.requested_modes.append(mode)
        if mode == "no-response":
            return
        if mode == "forbidden":
            self.send_error(403)
            return
        content = FILE_CONTENTS[file_name]
        valid_body = gzip.compress(content)
        body = {
            "html-page": b"<html>Please sign in</html>",
            "truncated": valid_body[: len(valid_body) // 2],
            "wrong-content": gzip.compress(content[:-1] + b"\xff"),
            "oversized": gzip.compress(content + bytes(10**6)),
        }.get(mode, valid_body)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:30] if mode == "closed-early" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("DBNPIPE_MIRROR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetRequestHandler) as http_server:
        http_server.requested_modes = []
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def make_catalog_entry(server, *modes):
    files = tuple(
        RemoteFile(name, len(content), hashlib.sha256(content).hexdigest())
        for name, content in FILE_CONTENTS.items()
    )
    urls = tuple(f"{server.url}/{mode}" for mode in modes)
    return CatalogEntry("tiny", credit="", image_shape=(3, 2), files=files, urls=urls)


@pytest.mark.parametrize("failure_mode", FAILURE_MODES)
def test_download_falls_back_to_next_url(server, failure_mode):
    dataset = download_dataset(make_catalog_entry(server, failure_mode, "valid"))
    assert server.requested_modes[:2] == [failure_mode, "valid"]
    assert_array_equal(dataset.rows, IMAGES.reshape(50, 6))
    assert_array_equal(dataset.labels, LABELS)
    assert_array_equal(dataset.official_test, np.arange(50) >= 40)


def test_failed_download_lists_every_url_and_is_not_cached(server, tmp_path, monkeypatch, caplog):
    configure_luigi()  # logs an InputError without its traceback
    monkeypatch.setitem(CATALOG, "tiny", make_catalog_entry(server, *FAILURE_MODES))
    task = Preprocess(dataset="tiny", store=str(tmp_path))
    assert not luigi.build([task], local_scheduler=True)
    for mode in FAILURE_MODES:
        assert f"{server.url}/{mode}/train-images.gz (" in caplog.text
    assert "403" in caplog.text
    assert "Traceback" not in caplog.text
    assert not list(tmp_path.glob("[!.]*"))

    monkeypatch.setenv("DBNPIPE_MIRROR", f"{server.url}/valid/")
    assert luigi.build([task], local_scheduler=True)
    assert_array_equal(task.load_raw_rows("test")[:], IMAGES[40:].reshape(10, 6))


def test_mirror_directory_takes_precedence_over_urls(server, monkeypatch):
    directory = Path("my mirror/tiny")
    directory.mkdir(parents=True)
    for name, content in FILE_CONTENTS.items():
        (directory / name).write_bytes(gzip.compress(content, compresslevel=1))
    monkeypatch.setenv("DBNPIPE_MIRROR", "my mirror")
    assert len(download_dataset(make_catalog_entry(server, "valid")).rows) == 50
    assert not server.requested_modes


def test_cache_key_depends_on_content_not_on_url(server, monkeypatch, tmp_path):
    original = make_catalog_entry(server, "valid")
    moved = replace(original, name="moved", urls=(f"{server.url}/moved",))
    changed = replace(original, name="changed", files=original.files[::-1])
    keys = {}
    for entry in (original, moved, changed):
        monkeypatch.setitem(CATALOG, entry.name, entry)
        keys[entry.name] = Download(dataset=entry.name, store=str(tmp_path)).output().key
    assert keys["tiny"] == keys["moved"] != keys["changed"]
