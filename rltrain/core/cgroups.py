"""The limits that a container or a scheduler sets through Linux's control groups, of version 1 or 2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> list[int]:
    """In bytes."""
    return [size for (size,) in _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])]


def cpu_limits() -> list[int]:
    """Quotas of time, as whole CPUs."""
    quotas = _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return [math.ceil(time / period) for time, period in quotas]


def _limits(controller: str, *files_of_each_version: list[str]) -> Iterator[list[int]]:
    for group in _groups(controller):
        for files in files_of_each_version:
            with suppress(OSError):
                words = " ".join((group / name).read_text() for name in files).split()
                if words and all(map(str.isdigit, words)):  # no limit reads "max" or -1
                    yield list(map(int, words))


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, since each one's limit holds. A container sees its own as the top one."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names none
                top, own = _MOUNT / controller if controllers else _MOUNT, Path(name.lstrip("/"))
                yield from (top / group for group in (own, *own.parents))
