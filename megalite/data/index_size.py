"""The size of a job's sample indices, and whether they fit, worked out before any is built."""

import functools
from collections.abc import Sequence
from pathlib import Path

from megalite.data.cache import DISK_FIX, MEMORY_FIX, SMALL_BYTES, Entry, IndexCache
from megalite.data.resources import disk_of, format_bytes, memory_problem
from megalite.errors import some_of


class IndexSize:
    def __init__(self, entries: Sequence[Entry], cache: IndexCache) -> None:
        self._entries = list(dict.fromkeys(entries))
        self._folders = {entry: folder for entry in self._entries if (folder := cache.find(entry))}
        self.missing = [entry for entry in self._entries if entry not in self._folders]
        self._full: tuple[Path, int] | None = None  # a folder that lacks room, and its free bytes
        self._place_missing(cache)

    @property
    def has_no_folder(self) -> bool:
        """Whether some would be kept in each rank's memory."""
        return len(self._folders) < len(self._entries)

    def describe(self) -> str:
        places = list(dict.fromkeys(map(str, self._folders.values()))) + ["each rank's memory"] * self.has_no_folder
        text = f"sample indices: {format_bytes(_total(self._entries))} in {some_of(places)}"
        if not self.missing:
            return f"{text}; all cached"
        return (
            f"{text}; {format_bytes(_total(self.missing))} not cached yet. Building takes up to "
            f"{format_bytes(self._peak_bytes())} of memory, and `megalite index` with these flags does it beforehand"
        )

    def problems(self, ranks_on_node: int) -> list[str]:
        """One line each."""
        problems = []
        unstored = _total([entry for entry in self.missing if entry not in self._folders])
        subject = f"the sample indices ({format_bytes(_total(self._entries))})"
        if self._full and unstored > SMALL_BYTES:
            folder, free = self._full
            problems.append(f"{subject} do not fit in {folder}, which has {format_bytes(free)} free; {DISK_FIX}")
        if problem := memory_problem(0, mapped=_total(self._entries)):
            problems.append(f"mapping {subject} {problem}; raise that limit, or shorten the run")
        elif problem := memory_problem(self._peak_bytes()):
            problems.append(f"building {subject} {problem}; {MEMORY_FIX}")
        elif problem := memory_problem(unstored, ranks=ranks_on_node):
            problems.append(f"a copy of {subject} for each rank {problem}; give a writable --data-cache-path")
        return problems

    def _peak_bytes(self) -> int:
        """Entries are built one at a time, and only those that cannot be stored stay in memory."""
        kept = peak = 0
        for entry in self.missing:
            peak = max(peak, kept + entry.size + entry.scratch)
            if entry not in self._folders:
                kept += entry.size
        return peak

    def _place_missing(self, cache: IndexCache) -> None:
        """As the cache will: each goes to the first of its folders that can be written and has room."""
        find_disk = functools.cache(disk_of)
        taken: dict[int, int] = {}  # bytes, by device
        for entry in self.missing:
            for folder in cache.folders(entry):
                disk = find_disk(folder)
                if disk is None:
                    continue
                needed = taken.get(disk.device, 0) + entry.size
                if needed <= disk.free:
                    taken[disk.device] = needed
                    self._folders[entry] = folder
                    break
                self._full = self._full or (folder, disk.free)


def _total(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries)
