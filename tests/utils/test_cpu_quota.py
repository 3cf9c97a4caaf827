"""The core count under nested cgroups."""

import pytest

from dbnpipe.utils import cpu_quota


@pytest.mark.parametrize(
    ("slice_quota", "service_quota", "expected"),
    [("max", "max", 16), ("max", "250000", 3), ("200000", "400000", 2)],
)
def test_smallest_quota_applies(tmp_path, monkeypatch, slice_quota, service_quota, expected):
    service_directory = tmp_path / "system.slice/dbnpipe.service"
    service_directory.mkdir(parents=True)
    (service_directory / "cpu.max").write_text(f"{service_quota} 100000\n")
    (service_directory.parent / "cpu.max").write_text(f"{slice_quota} 100000\n")
    (tmp_path / "cgroup").write_text("1:cpu:/\n0::/system.slice/dbnpipe.service\n")
    monkeypatch.setattr(cpu_quota, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_quota, "CGROUP_LIST_PATH", tmp_path / "cgroup")
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    assert cpu_quota.count_usable_cores() == expected
