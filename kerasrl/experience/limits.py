"""How much memory this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from kerasrl.spaces.spec import Spec

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# What the default layers hold of it, while they value a whole rollout.
_BYTES_FOR_AN_ITEM = 512


def memory_limit() -> float:
    # Windows has no sysconf, and needs none: it refuses an allocation that it cannot back.
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf]
    return min(limits + [int(text) for text in map(_read, _limit_files()) if text.isdigit()])


def _limit_files() -> Iterator[Path]:
    """Those of this process's cgroup and of each one above it, in versions 1 and 2. Any of them can bind."""
    for line in ["0::/", "0:memory:/", *_read(_MEMBERSHIP).splitlines()]:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_CGROUPS / controllers, "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        parts = PurePosixPath(group).parts[1:]
        if ".." in parts:
            continue
        # A container may mount its own cgroup as the root, while the path still starts at the host's.
        start = next((index for index in range(len(parts)) if root.joinpath(*parts[index:]).is_dir()), 0)
        for end in range(start, len(parts) + 1):
            yield root.joinpath(*parts[start:end], name)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def require_memory(what: str, size: float, fix: str) -> None:
    if size > (limit := memory_limit()):
        raise ValueError(f"{what} needs {size / 1e9:,.1f} GB, and this machine has {limit / 1e9:,.1f} GB. {fix}")


def require_rollout_memory(spec: Spec, steps: int, slots: int = 0) -> None:
    """`slots` are those of all sets together."""
    size = sum(array.nbytes for array in spec.zeros((1,), False).arrays) + slots * _BYTES_FOR_AN_ITEM
    require_memory(f"A rollout of {steps:,} steps", 2.0 * size * steps, "Lower `rollout_steps`.")
