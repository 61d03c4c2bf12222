import os
import sys
from types import SimpleNamespace

import pytest

from clickcross.common import resources

GIB = 2**30
V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out the cgroups of a host with 64 cores and 256 GiB."""
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "root")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get)

    def lay_out(own, files):
        if own:
            resources.OWN_CGROUPS.write_text(own)
        for name, content in files.items():
            path = resources.CGROUP_ROOT / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return lay_out


@pytest.mark.parametrize(
    ("own", "files", "cores", "gib"),
    [
        (None, {}, 64, 256),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 256),
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": 4 * GIB}, 3, 4),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1, 256),
        ("0::/\n", {"cpu.max": "12800000 100000", "memory.max": 512 * GIB}, 64, 256),
        (
            "0::/pod/app\n",
            {
                "pod/cpu.max": "200000 100000",
                "pod/app/cpu.max": "max 100000",
                "pod/memory.max": 8 * GIB,
                "pod/app/memory.max": 6 * GIB,
                "other/memory.max": GIB,
            },
            2,
            6,
        ),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": 200000,
                "cpu/cpu.cfs_period_us": 50000,
                "memory/memory.limit_in_bytes": 2 * GIB,
            },
            4,
            2,
        ),
        (
            V1,
            {
                "cpu/docker/abc/cpu.cfs_quota_us": -1,
                "cpu/docker/abc/cpu.cfs_period_us": 100000,
                "memory/docker/abc/memory.limit_in_bytes": 9223372036854771712,
            },
            64,
            256,
        ),
    ],
)
def test_the_tightest_limit_counts(cgroups, own, files, cores, gib):
    cgroups(own, files)
    assert (resources.cpu_count(), resources.memory_bytes()) == (cores, gib * GIB)


@pytest.mark.parametrize(
    ("quota", "chosen", "variable", "sizes"),
    [("200000", None, "2", [2, 2]), ("200000", "8", "8", []), ("max", None, None, [])],
)
def test_thread_pools_follow_a_quota_unless_the_user_chose(
    cgroups, monkeypatch, quota, chosen, variable, sizes
):
    cgroups("0::/\n", {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": chosen} if chosen else {})
    resized = []
    torch = SimpleNamespace(get_num_threads=lambda: 32, set_num_threads=resized.append)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(
        sys.modules, "pyarrow", SimpleNamespace(cpu_count=lambda: 64, set_cpu_count=resized.append)
    )
    resources.limit_thread_pools()
    assert (os.environ.get("OMP_NUM_THREADS"), resized) == (variable, sizes)
