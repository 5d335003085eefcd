import pytest

from lookup import host


@pytest.mark.parametrize(
    ("logical", "physical", "mask", "cpu_max", "expected"),
    [
        pytest.param(16, 8, 16, "max 100000", 8, id="physical cores"),
        pytest.param(4, 2, 4, "max 100000", 4, id="a small machine uses its hardware threads"),
        pytest.param(2, 1, 2, "max 100000", 2, id="but no more than it has"),
        pytest.param(16, None, 16, "max 100000", 16, id="physical cores unknown"),
        pytest.param(None, None, None, "max 100000", 1, id="nothing known"),
        pytest.param(16, 8, None, "max 100000", 8, id="no affinity masks, as on macOS"),
        pytest.param(16, 8, 12, "max 100000", 12, id="an affinity mask"),
        pytest.param(16, 8, 16, "290000 100000", 2, id="a quota is rounded down"),
        pytest.param(16, 8, 16, "50000 100000", 1, id="but not to zero"),
        pytest.param(16, 8, 3, "600000 100000", 3, id="a mask below the quota"),
        pytest.param(16, 8, 16, "3200000 100000", 8, id="a quota above the machine"),
    ],
)
def test_usable_cores(monkeypatch, tmp_path, logical, physical, mask, cpu_max, expected):
    (tmp_path / "membership").write_text("0::/")
    (tmp_path / "cpu.max").write_text(cpu_max)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    counts = {True: logical, False: physical}
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical=True: counts[logical])
    if mask is None:
        monkeypatch.delattr(host.os, "sched_getaffinity", raising=False)
    else:
        monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: set(range(mask)), raising=False)
    assert host.usable_cores() == expected
