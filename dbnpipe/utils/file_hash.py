"""SHA-256 digests of files, cached within the process."""

import hashlib
import time
from pathlib import Path

# Timestamps are coarse, so two writes within this interval can get the same modification time.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9

_digest_cache: dict[tuple[int, ...], str] = {}


def hash_file(path: Path, *, is_external: bool = False) -> str:
    """Return the hexadecimal SHA-256 digest of a file, reading it again only if it has changed.

    Parameters
    ----------
    path : Path
    is_external : bool
        Whether another program may modify the file in place. Its digest is then cached only if
        its timestamps are older than `TIMESTAMP_RESOLUTION_NS`.
    """
    stat = path.stat()
    age_ns = time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns)
    is_cacheable = not is_external or age_ns > TIMESTAMP_RESOLUTION_NS
    cache_key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if is_cacheable and cache_key in _digest_cache:
        return _digest_cache[cache_key]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_cacheable:
        _digest_cache[cache_key] = digest
    return digest
