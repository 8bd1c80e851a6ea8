"""Detection of the CPU quota of a control group."""

import math

import pytest

from cil.runtime import Classifier
from cil.runtime.common import concurrency


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected_quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a.slice/b", {"a.slice/cpu.max": "200000 100000", "a.slice/b/cpu.max": "400000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("2:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_lowest_quota_of_the_control_groups_is_found(tmp_path, membership, limit_files, expected_quota):
    contents = {tmp_path / "sys/fs/cgroup" / name: text for name, text in limit_files.items()}
    contents[tmp_path / "proc/self/cgroup"] = membership
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert concurrency.read_cpu_quota(tmp_path) == expected_quota


def test_thread_count_follows_the_quota(bundle_directory, monkeypatch):
    monkeypatch.setattr(concurrency, "read_cpu_quota", lambda root: 0.3)
    assert concurrency.get_cpu_count() == 1
    with Classifier.load(bundle_directory, backend="cpu") as classifier:
        assert classifier.backend.select_bulk_backend(1000).worker_count == 1
