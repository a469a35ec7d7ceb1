import pytest

from rollforge.utils import system


@pytest.mark.parametrize(("quota", "expected_cores"), [("max", 64), ("250000", 2), ("50000", 1), ("9900000", 64)])
def test_cgroup_quota_limits_usable_cores(quota, expected_cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(system, "_CPU_QUOTA_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert system.count_usable_cores() == expected_cores
