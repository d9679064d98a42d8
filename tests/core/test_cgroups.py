"""Limits as Docker and Slurm set them, in files that stand for the kernel's."""

import os
from pathlib import Path

import pytest

from rltrain.core import cgroups, devices

V1 = "9:name=systemd:/other\n4:memory:/{0}\n1:cpu,cpuacct:/{0}\n0::/"
NO_LIMIT_V1 = "9223372036854771712"


@pytest.fixture
def machine(monkeypatch):
    """Of 64 CPUs."""

    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(cgroups, "_MOUNT", Path())
    monkeypatch.setattr(devices, "_cpu_quotas", cgroups.cpu_limits)
    monkeypatch.setattr(devices, "_cpu_limit", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"memory.max": 9000, "job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("0::/job:1/step", {"job:1/step/memory.max": 5000, "other/memory.max": 1}),
        (V1.format("job/step"), {"memory/job/memory.limit_in_bytes": 5000, "memory/other/memory.limit_in_bytes": 1}),
        (V1.format("job"), {"memory/job/memory.limit_in_bytes": 5000, "memory/memory.limit_in_bytes": NO_LIMIT_V1}),
        (V1.format("docker/unseen"), {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_least_memory_limit_of_the_groups_above_a_process_holds(machine, membership, files):
    machine(membership, files)
    assert devices.memory_limit() == 5000


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/one", {"pod/cpu.max": "250000 100000", "pod/one/cpu.max": "max 100000"}, 3),
        (V1.format("docker/unseen"), {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        (V1.format(""), {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("0::/", {}, 64),
    ],
)
def test_a_quota_of_time_counts_as_cpus(machine, membership, files, cpus):
    machine(membership, files)
    assert devices.allowed_cpus() == cpus
