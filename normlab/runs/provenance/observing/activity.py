"""The files that some code has read and written, in a bounded space."""

import math
from typing import Generic, NamedTuple, TypeVar

from normlab.runs.provenance.observing import listings
from normlab.runs.provenance.observing.sights import Sight

MOST_FILES = 200  # past this, listings take the place of files
EVERY_FILE = "/"  # the path of a write by another program, of which we know only the time


class Read(NamedTuple):
    """The process has read this file, or one in this listing."""

    path: str
    sight: Sight  # as it was opened
    is_module: bool = False

    @property
    def at(self) -> float:
        return self.sight.at

    def widened_to(self, listing: str) -> "Read":
        return Read(listing, Sight(self.at))


class Write(NamedTuple):
    """From `at` on, the process may have changed this file, or any in this listing or folder."""

    path: str
    at: float
    until: float = math.inf
    replaces: bool = False  # whether it made the file afresh, and had not read it before
    before: Sight | None = None  # the earlier content, unless `replaces`

    def widened_to(self, listing: str) -> "Write":
        return Write(listing, self.at)


Use = TypeVar("Use", Read, Write)


class Uses(dict[str, Use], Generic[Use]):
    """Reads or writes, by their absolute paths."""

    def find(self, path: str) -> Use | None:
        """The use of this file, or of a listing that includes it."""
        known = listings.find(path, self)
        return self.get(known) if known else None

    def add(self, use: Use) -> Use:
        """Return the use as it was stored, which may be as a listing."""
        self[use.path] = use
        if len(self) > MOST_FILES:
            self._shorten()
        return self.find(use.path) or use

    def _shorten(self) -> None:
        """Put one listing in the place of many files."""
        if listing := listings.narrowest_for_many(self):
            included = [path for path in self if listing in listings.listings_with(path)]
            first = min((self.pop(path) for path in included), key=lambda use: use.at)
            self[listing] = first.widened_to(listing)


class Activity:
    """All that one run, or one set of callers outside runs, has read and written."""

    def __init__(self) -> None:
        self.reads = Uses[Read]()
        self.writes = Uses[Write]()
        # No listing takes the place of a module, since that would count an edit to its comments.
        self.modules: dict[str, Read] = {}
        # The programs that the code has started, each as a write to every file, by its start time.
        self.programs: dict[float, Write] = {}

    def add(self, use: Read | Write) -> Read | Write:
        """Return the use as it was stored. Of several writes to a file, the first is kept."""
        if isinstance(use, Read) and use.is_module:
            self.modules[use.path] = use
            return use
        if isinstance(use, Read):
            return self.reads.add(use)
        if use.path != EVERY_FILE:
            return self.writes.find(use.path) or self.writes.add(use)
        self.programs[use.at] = use
        if len(self.programs) > MOST_FILES:
            del self.programs[min(self.programs)]
        return use

    def all_reads(self) -> list[Read]:
        return [*self.reads.values(), *self.modules.values()]

    def all_writes(self) -> list[Write]:
        return [*self.writes.values(), *self.programs.values()]
