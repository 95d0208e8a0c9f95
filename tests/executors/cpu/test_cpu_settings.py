import math

import pytest

from executors import CPUExecutor
from executors.cpu import cores


def test_threads_follow_the_cpu_set_the_quota_and_affinity(monkeypatch):
    cpu = min(cores.allowed_cpus())
    assert CPUExecutor(affinity=[cpu] * 3).threads == 3
    monkeypatch.setattr(cores, "allowed_cpus", lambda: set(range(8)))
    for quota, threads in [(math.inf, 8), (2.5, 3), (0.1, 1), (20, 8)]:
        monkeypatch.setattr(cores, "cgroup_quota", lambda quota=quota: quota)
        assert CPUExecutor().threads == threads


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "4 1"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, quota):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cgroup_quota(tmp_path / "self", tmp_path) == quota


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"threads": 0}, ValueError, "at least 1"),
        ({"threads": 1.5}, TypeError, "whole number"),
        ({"threads": True}, TypeError, "whole number"),
        ({"affinity": 0}, TypeError, "list of CPU numbers"),
        ({"affinity": "01"}, TypeError, "whole number"),
        ({"affinity": []}, ValueError, "at least one"),
        ({"affinity": [-1]}, ValueError, "may use only"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        CPUExecutor(**settings)
