"""Cached file digests."""

import hashlib

import pytest

from dbnpipe.utils.file_hash import hash_file


@pytest.mark.parametrize(("is_external", "new_content"), [(False, b"longer"), (True, b"new")])
def test_digest_follows_content(tmp_path, is_external, new_content):
    path = tmp_path / "file"
    for content in (b"old", new_content):
        path.write_bytes(content)
        assert hash_file(path, is_external=is_external) == hashlib.sha256(content).hexdigest()
