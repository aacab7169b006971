"""How much memory a fit may use."""

import re
from pathlib import Path

import psutil

LIBRARY_BYTES = 0.55e9  # Python, torch, Arrow and the compiled loops, before any data
_SHARE_OF_FREE = 0.7
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_CGROUPS = Path("/sys/fs/cgroup")


def parse_size(size: str | int | None) -> float | None:
    """Bytes, from a number or from text such as "2GB" or "512 MiB"."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None or float(match[1]) == 0:
        raise ValueError(f"memory_limit={size!r} is not valid. It must be None, bytes, or a size such as '2GB'.")
    return float(match[1]) * float((1024 if match[3] else 1000) ** _UNITS[match[2]] if match[2] else 1)


def budget(limit: str | int | None) -> float:
    """For the libraries and the work together: the limit, unless the machine or its container allows less."""
    asked = parse_size(limit)
    room = LIBRARY_BYTES + (1 if asked else _SHARE_OF_FREE) * _free_bytes()
    return min(asked or room, room)


def _free_bytes() -> float:
    free, used = float(psutil.virtual_memory().available), int(psutil.Process().memory_info().rss)
    return max(min([free, *(limit - used for limit in _cgroup_limits())]), 0)


def _cgroup_limits() -> list[int]:
    """Of this process's group and all its parents, since a batch scheduler sets the limit part of the way down."""
    membership, limits = Path("/proc/self/cgroup"), []
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            own = Path(group.lstrip("/"))
            files = (root / folder / name for folder in (own, *own.parents))
            limits += [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdigit()]
    return limits
