"""How much memory and disk this process may still take. Where there is no /proc, memory counts as unlimited."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


class Disk(NamedTuple):
    device: int
    free: int  # bytes


def format_bytes(size: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:,.1f} {unit}"
    return f"{size / 1024:,.1f} TiB"


def disk_of(folder: Path) -> Disk | None:
    """Of a folder that may not exist yet. None if it cannot be written."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return None
    usage = shutil.disk_usage(existing)
    return Disk(existing.stat().st_dev, usage.free if usage.total else 1 << 62)  # some FUSE mounts tell no sizes


def memory_problem(private: int, mapped: int = 0, ranks: int = 1) -> str | None:
    """Why `ranks` processes like this one cannot each take `private` more bytes, and map `mapped` bytes of files."""
    status = _read_numbers(PROC / "self/status")
    limits = [(ranks * private, free, "the cgroup's limit leaves") for free in _free_in_cgroups()]
    if "MemAvailable" in (machine := _read_numbers(PROC / "meminfo")):
        limits.append((ranks * private, 1024 * (machine["MemAvailable"] + machine["SwapFree"]), "the machine has"))
    for needed, kind, field, option in [
        (private + mapped, resource.RLIMIT_AS, "VmSize", "-v"),
        (private, resource.RLIMIT_DATA, "VmData", "-d"),
    ]:
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            limits.append((needed, limit - 1024 * status.get(field, 0), f"ulimit {option} leaves"))
    for needed, free, source in sorted(limits, key=lambda limit: limit[1]):
        if needed > max(free, 0):
            return f"needs {format_bytes(needed)} of memory, and {source} {format_bytes(max(free, 0))} free"
    return None


def _free_in_cgroups() -> Iterator[int]:
    """SLURM and containers set the limit on this process's cgroup or on one above it. File pages can be dropped."""
    for line in _read_text(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            root, limit_file, usage_file, prefix = CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit_file, usage_file = CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / group for group in (own, *own.parents)):
            limit, usage = _read_text(folder / limit_file).strip(), _read_text(folder / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                stat = _read_numbers(folder / "memory.stat")
                file_pages = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield int(limit) - int(usage) + file_pages


def _read_numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):?\s+(\d+)", _read_text(path), re.MULTILINE)}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
