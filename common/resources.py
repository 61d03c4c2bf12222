"""The cores and the memory that this process may use, within a container's limits."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def cpu_count() -> int:
    """Returns the cores that this process may run on, or its cgroup's CPU quota, rounded up, if that is less."""
    quotas = [*_read_limits("", "cpu.max"), *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([_affinity(), *(math.ceil(quota / period) for quota, period in quotas)])


def memory_bytes() -> int:
    """Returns the machine's memory, or the limit of this process's cgroup if that is less."""
    limits = [*_read_limits("", "memory.max"), *_read_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def quota_threads() -> int:
    """Returns the threads that a CPU quota leaves a library, or 0 if none binds and its own default will do."""
    return cores if (cores := cpu_count()) < _affinity() else 0


def limit_thread_pools() -> None:
    """Sizes the thread pools of torch, Arrow and NumPy to a CPU quota, unless `OMP_NUM_THREADS` is set.

    They would start a thread for each of the host's cores. Polars, DuckDB and the JVM read the quota themselves, and
    Numba's kernels follow torch.
    """
    if "OMP_NUM_THREADS" in os.environ or not (cores := quota_threads()):
        return
    os.environ["OMP_NUM_THREADS"] = str(cores)
    # These read the variable when they are imported.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(cores, torch.get_num_threads()))
    if arrow := sys.modules.get("pyarrow"):
        arrow.set_cpu_count(min(cores, arrow.cpu_count()))


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in these files, for this process's cgroup and each one above it that sets a limit.

    `controller` names a hierarchy of cgroup v1, and is empty for v2. A container may see its own cgroup at the root,
    whatever path it is told, so the root is always read.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller not in controllers.split(","):
            continue
        cgroup = Path(path.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / level for level in (cgroup, *cgroup.parents)):
            with suppress(OSError):
                words = [word for file in files for word in (folder / file).read_text().split()]
                # No limit is written as "max" or -1.
                if words and all(word.isdigit() for word in words):
                    yield [int(word) for word in words]
