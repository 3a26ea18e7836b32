"""How much memory this process may use."""

import math
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> float:
    # Windows has no sysconf, and needs none: it refuses an allocation that it cannot back.
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def require_memory(what: str, size: float, fix: str) -> None:
    if size > (limit := memory_limit()):
        raise ValueError(f"{what} needs {size / 1e9:,.1f} GB, and this machine has {limit / 1e9:,.1f} GB. {fix}")
