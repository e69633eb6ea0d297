import psutil
import pytest

from pymc_geodesic.common import memory


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, 2000),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_memory_limit_reads_cgroups(tmp_path, monkeypatch, cgroup, files, limit):
    for name, text in {"cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == 0.8 * limit
