"""Refusing, before the work starts, a setting that cannot fit in memory."""

import re
from pathlib import Path

import psutil

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_size(size: str | int | None) -> float | None:
    """Bytes, from a number or from text such as "2GB" or "512 MiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None or float(match[1]) == 0:
        raise ValueError(f"memory_limit={size!r} is not valid. It must be None, bytes, or a size such as '2GB'.")
    return float(match[1]) * float((1024 if match[3] else 1000) ** _UNITS[match[2]] if match[2] else 1)


def require_memory(needed: float, limit: str | int | None, what: str, remedy: str) -> None:
    budget = parse_size(limit) or 0.9 * _free_bytes()
    if needed > budget:
        available = f"{budget / 1e9:,.2f} GB is free" if limit is None else f"memory_limit={limit!r}"
        raise MemoryError(f"{what} needs about {needed / 1e9:,.2f} GB, but {available}. {remedy}")


def _free_bytes() -> float:
    """What the machine has free, or less where a container's limit is nearer."""
    free = float(psutil.virtual_memory().available)
    for path in map(Path, _CGROUP_LIMITS):
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free
