import pytest

from kerasrl.experience import limits

V1 = "memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max", "other/memory.max": 5}),
        ("0::/job/step", {"memory.max": 3000, "job/step/memory.max": 1000}),
        ("3:cpu:/other\n4:memory:/job/step", {f"memory/job/{V1}": 1000, f"memory/job/step/{V1}": 2**63}),
        ("4:memory:/docker/id/step", {f"memory/{V1}": 3000, f"memory/step/{V1}": 1000}),
        ("4:memory:/docker/id", {f"memory/{V1}": 1000}),
        ("", {"memory.max": 1000}),
    ],
)
def test_the_tightest_cgroup_binds(membership, files, tmp_path, monkeypatch):
    for name, value in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    assert limits.memory_limit() == 1000
