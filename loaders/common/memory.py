"""Where weights can be stored, and how much memory is free."""

import re
from pathlib import Path, PurePosixPath

import psutil

STORAGES = ("auto", "ram", "disk")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files that give a limit, and the lines of memory.stat that count towards it.
_VERSION_1 = ("memory.limit_in_bytes",), "total_rss|total_shmem"
_VERSION_2 = ("memory.max", "memory.high"), "anon|shmem"


def free_ram() -> int:
    """Bytes that can be taken without swapping, within the commit limit and a container's."""
    limits = psutil.virtual_memory().available, free_commit(), _free_in_container()
    return min(limit for limit in limits if limit is not None)


def free_commit() -> int | None:
    """How much more writable memory may be mapped, whether or not it is ever written. None where nothing counts it."""
    if psutil.WINDOWS:  # psutil does not give the commit limit, which is this plus the free page file
        return int(psutil.virtual_memory().available)
    limit = psutil.Process().rlimit(psutil.RLIMIT_DATA)[0] if psutil.LINUX else -1
    return None if limit < 0 else max(int(limit - psutil.Process().memory_info().data), 0)


def _free_in_container() -> int | None:
    """The least that this process's cgroup, or one above it, has left. Cached files give way, and do not count."""
    rooms = []
    for line in _read(_OWN_CGROUPS).splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limits, kinds) = _CGROUPS / controllers, _VERSION_1 if controllers else _VERSION_2
        # A container may see its own group as the root, and none of the folders under that.
        for part in (PurePosixPath(group), *PurePosixPath(group).parents):
            folder = root / str(part).lstrip("/")
            used = sum(map(int, re.findall(rf"(?m)^(?:{kinds}) (\d+)", _read(folder / "memory.stat"))))
            rooms += [int(limit) - used for name in limits if (limit := _read(folder / name).strip()).isdigit()]
    return max(min(rooms), 0) if rooms else None


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def private_memory() -> int:
    """This process's memory, leaving out mapped files."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))
