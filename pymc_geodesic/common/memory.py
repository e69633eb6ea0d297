"""Memory checks that reject a computation before it starts."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_memory_limit() -> float:
    """Return the maximum number of bytes that one computation may plan to allocate."""
    return 0.8 * min([psutil.virtual_memory().total, *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup (version 1 or 2) and of its ancestors."""
    paths = ["/"]
    with suppress(OSError):
        paths += [line.split(":", 2)[2] for line in _PROCESS_CGROUPS.read_text().splitlines()]
    groups = {group for path in paths for group in (Path(path), *Path(path).parents)}
    for group in groups:
        for file in (f".{group}/memory.max", f"memory{group}/memory.limit_in_bytes"):
            # A group without a limit has no such file, or has the word "max" in it.
            with suppress(OSError, ValueError):
                yield int((_CGROUP_ROOT / file).read_text())


def require_memory(byte_count: float, purpose: str, advice: str = "") -> None:
    """Raise `MemoryError`, with ``purpose`` and ``advice``, if ``byte_count`` exceeds the limit."""
    if byte_count > 1e8 and byte_count > get_memory_limit():
        raise MemoryError(
            f"{purpose} would need about {byte_count / 1e9:,.1f} GB, and the limit on this "
            f"machine is {get_memory_limit() / 1e9:,.1f} GB. {advice}".strip()
        )
