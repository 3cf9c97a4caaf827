"""The number of cores that this process may use."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath

import joblib

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_LIST_PATH = Path("/proc/self/cgroup")


def count_usable_cores() -> int:
    """Return the smallest of the CPU affinity and all cgroup quotas.

    joblib reads only the root cgroup, but systemd sets `CPUQuota` on a nested one.
    """
    core_count = joblib.cpu_count()
    with suppress(OSError):
        for line in CGROUP_LIST_PATH.read_text().splitlines():
            if line.startswith("0::"):  # cgroup v2
                cgroup = PurePosixPath(line.removeprefix("0::/"))
                quotas = map(_read_quota, (cgroup, *cgroup.parents))
                core_count = min([core_count, *filter(None, quotas)])
    return core_count


def _read_quota(cgroup: PurePosixPath) -> int | None:
    with suppress(OSError, ValueError):  # ValueError: the quota is "max"
        quota, period = map(int, (CGROUP_ROOT / cgroup / "cpu.max").read_text().split())
        return math.ceil(quota / period)
    return None
