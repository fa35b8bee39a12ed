"""Where weights can rest, and how much memory is free."""

import ctypes
import os
import re
import sys
from pathlib import Path

STORAGES = ("auto", "ram", "disk")
"""Where weights may be asked to rest."""

_UNKNOWN = 8 * 10**9


def free_ram() -> int:
    """Bytes that can be taken without swapping, within a container's limit if there is one."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its length first, and free physical memory third
        return int(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else _UNKNOWN
    available = _number("/proc/meminfo", r"MemAvailable:\s*(\d+)")
    if available is None:
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        except (AttributeError, ValueError, OSError):
            return _UNKNOWN
    limit = _number("/sys/fs/cgroup/memory.max", r"^(\d+)")
    used = sum(_number("/sys/fs/cgroup/memory.stat", rf"^{kind} (\d+)") or 0 for kind in ("anon", "shmem"))
    return available * 1024 if limit is None else max(min(available * 1024, limit - used), 0)


def _number(path: str, pattern: str) -> int | None:
    try:
        found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
