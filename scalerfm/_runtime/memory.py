"""How much memory a fit may use."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

LIBRARY_BYTES = 0.55e9  # roughly Python, torch, Arrow and the compiled loops, before any data
_SHARE_OF_FREE = 0.7  # taken when there is no limit; arbitrary
_SIZE = re.compile(r"(?P<number>\d+\.?\d*(?:e\+?\d+)?) *(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}  # of 1000, or of 1024 for "KiB" and its like

_MEMBERSHIP = Path("/proc/self/cgroup")  # absent except on Linux
_CGROUPS = Path("/sys/fs/cgroup")  # where the hierarchies are mounted


class _Controller(NamedTuple):
    """The names that a version of Linux's control groups gives its memory accounts."""

    mount: str
    limit: str
    usage: str  # of every process in the group and below it, with their page cache
    cache: tuple[str, str]  # the lines of memory.stat that the kernel reclaims before it kills


_V1 = _Controller(
    mount="memory",
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    cache=("total_active_file", "total_inactive_file"),
)
_V2 = _Controller(
    mount="",
    limit="memory.max",
    usage="memory.current",
    cache=("active_file", "inactive_file"),
)


def parse_size(size: str | int | None) -> float | None:
    """Bytes, from a number or from text such as "2GB" or "512 MiB"."""
    if size is None:
        return None
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None or float(match["number"]) == 0:
        expected = "None, bytes, or a size such as '2GB'"
        raise ValueError(f"memory_limit={size!r} is not valid. It must be {expected}.")
    base = 1024 if match["binary"] else 1000
    return float(match["number"]) * float(base ** _POWERS[match["prefix"]])


def budget(limit: str | int | None) -> float:
    """Bytes for the libraries and the work: the limit, unless the machine or container has less."""
    asked = parse_size(limit)
    if asked is None:
        return LIBRARY_BYTES + _SHARE_OF_FREE * _free_bytes()
    return min(asked, LIBRARY_BYTES + _free_bytes())


def _free_bytes() -> float:
    """The least that is left, on the machine or in any control group that holds this process."""
    free = float(psutil.virtual_memory().available)
    own = int(psutil.Process().memory_info().rss)
    for folder, controller in _memory_groups():
        limit = _read(folder / controller.limit)
        if limit.isdigit():  # and not "max", or missing
            # This process's libraries count as cache, but it cannot do without them.
            used = max(_working_set(folder, controller), own)
            free = min(free, int(limit) - used)
    return max(free, 0)


def _memory_groups() -> Iterator[tuple[Path, _Controller]]:
    """This process's groups and all their parents, since a scheduler may limit any of them."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        controller = _V1 if controllers else _V2
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            yield _CGROUPS / controller.mount / folder, controller


def _working_set(folder: Path, controller: _Controller) -> int:
    """What all of a group's processes hold, less the page cache that can be reclaimed."""
    usage = int(_read(folder / controller.usage) or 0)
    statistics = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return usage - sum(int(statistics.get(name, 0)) for name in controller.cache)


def _read(file: Path) -> str:
    """Empty if it cannot be read: a container or a sandbox shows only some of these files."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
