"""The files that a run reads beside its code, each by its path from the script and its version.

A record lists them under `inputs`. A file that the run made from nothing before it read it, as it
may its best weights, is listed under `read_back`. That is an output, and what becomes of it is no
edit, until some run of the study reads it as it finds it, as it would a cache.
"""

import contextlib
import functools
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from normlab.runs.files import Record
from normlab.runs.provenance import ledger, writers
from normlab.runs.provenance.code import Code
from normlab.runs.provenance.ledger import Ledger
from normlab.runs.provenance.writers import Writer
from normlab.support import libraries, listings, opens
from normlab.support.activity import Activity, Read
from normlab.support.cli import UserError
from normlab.support.sights import Sight

_TOPS = "bin dev etc lib lib64 nix proc run sys usr var/cache var/lib Library System private/etc"
_SYSTEM = (f"{sys.prefix}/", f"{sys.base_prefix}/", *(f"/{top}/" for top in _TOPS.split()))
_HIDDEN = re.compile(r"(^|/)\.[^./]")
_OF_A_TOOL = re.compile(r"(^|/)(Caches|torchinductor_\w*|[^/]*\.(egg|dist)-info)/")

# The log folder and the inputs of this process's latest run, by its code's folder and version.
_of_earlier_runs: dict[tuple[Path, str], tuple[Path, dict[str, str]]] = {}


class Inputs:
    """The files that this process and its helpers read for one run. Enter it around the run."""

    def __init__(self, writer: Writer, log: Path) -> None:
        self._writer, self._code, self._log = writer, writer.code, log
        self._began = time.time()
        self._inputs: dict[str, str] = {}  # versions by name
        self._read_back: dict[str, str] = {}
        self._judged: set[str] = set()  # the paths of the reads that have been dealt with
        self._made_before_a_stop: set[str] = set()  # by name

    def __enter__(self) -> "Inputs":
        opens.hear_from_helpers()
        self._writer.begin_run(self._log)
        outside = writers.outside_runs(self._code)
        reads = _latest_of_each([read for activity in outside for read in activity.all_reads()])
        if helpers := opens.outside_runs.get(opens.ANY_CODE):
            helpers.reads.clear()  # they may belong to other code than that of later runs
        self._reads_before = reads + self._of_earlier_run()
        self._ending = contextlib.ExitStack()
        self._activity = self._ending.enter_context(opens.during_a_run())
        return self

    def __exit__(self, *_: object) -> None:
        with self._ending, contextlib.suppress(UserError):  # which must not hide the run's own
            opens.hear_from_helpers()
            if self._activity.writes:
                self._writer.note_what_was_there([self._activity])

    def go_on(self, earlier: Record) -> None:
        """The run resumes from the point at which this record was written."""
        self._began = earlier.get("began", self._began)
        self._inputs.update(earlier.get("inputs", {}))
        self._read_back.update(earlier.get("read_back", {}))
        self._made_before_a_stop.update(earlier.get("written", []))

    def for_record(self, has_ended: bool) -> dict[str, Any]:
        opens.hear_from_helpers()
        self._writer.show_life()
        self._judge_new_reads()
        _of_earlier_runs[self._code.folder, self._code.version] = self._writer.folder, self._inputs
        fields = {"began": self._began, "inputs": dict(sorted(self._inputs.items()))}
        if self._read_back:
            fields["read_back"] = dict(sorted(self._read_back.items()))
        if not has_ended:
            fields["written"] = sorted(self._made_so_far())
        return fields

    def _of_earlier_run(self) -> list[Read]:
        """What an earlier run of this process has read, this one may take from memory."""
        key = self._code.folder, self._code.version
        if key not in _of_earlier_runs:
            return []
        folder, inputs = _of_earlier_runs[key]
        book, reads = Ledger(folder, self._code.script, self._code.folder), []
        for name, version in inputs.items():
            sight = book.look(name)
            if sight and book.version_of(name, sight) == version:
                reads.append(Read(book.path_of(name), sight))
        return reads

    def _judge_new_reads(self) -> None:
        # Of two reads of one file the first counts, and those before the run come first.
        together = Activity()
        for read in self._reads_before + self._activity.all_reads():
            is_known = together.reads.find(read.path) or read.path in together.modules
            if not is_known and self._is_users(read.path):
                together.add(read)
        new = [read for read in together.all_reads() if read.path not in self._judged]
        if new:
            with self._writer.updating() as book:
                for read in new:
                    self._judge(read, book)
            self._judged.update(read.path for read in new)

    def _judge(self, read: Read, book: Ledger) -> None:
        """Give a file its name and version, as an input or as one that was read back."""
        name = book.name_of(read.path)
        sight = self._sight_of(read, book, name)
        if not sight:
            return
        version = book.note(name, sight)
        if listings.is_listing(read.path):  # which takes the place of its files
            for one in list(self._inputs):
                if read.path in listings.listings_with(book.path_of(one)):
                    del self._inputs[one]
        if name not in self._inputs and self._has_made(read, name):
            self._read_back.setdefault(name, version)
        else:
            self._inputs.setdefault(name, version)
            book.mark_as_input(name)

    def _sight_of(self, read: Read, book: Ledger, name: str) -> Sight | None:
        """The sight to judge a read by. None for a file that has gone, as a temporary one does."""
        if listings.is_listing(read.path):
            return book.look(name)
        if not os.path.isfile(read.path):
            return None
        # A run tells the ledger only of files that are in it already. So a log that is new to the
        # ledger is taken as it is now, in case its run has ended since it was read.
        is_log = Path(read.path).parent.resolve() == self._writer.folder
        if is_log and read.path.endswith(writers.RUN_FILES) and name not in book.entries:
            return book.look(name)
        return read.sight

    def _has_made(self, read: Read, name: str) -> bool:
        """Whether this run wrote the whole file before it read it."""
        activities = [*self._writer.writing_outside_runs(), self._activity]
        writes = [activity.writes.get(read.path) for activity in activities]
        is_made = any(write and write.replaces and write.at <= read.at for write in writes)
        return is_made or name in self._made_before_a_stop

    def _made_so_far(self) -> set[str]:
        paths = [write.path for write in self._activity.all_writes() if write.replaces]
        names = {os.path.relpath(path, self._code.folder) for path in filter(self._is_users, paths)}
        return names | self._made_before_a_stop

    def _is_users(self, path: str) -> bool:
        """Whether a file can be an input: the user's own, and not a part of the code."""
        name = os.path.relpath(path, self._code.folder)
        if _HIDDEN.search(name) or _OF_A_TOOL.search(name) or libraries.is_installed(path):
            return False
        if name.startswith("../") and path.startswith(_SYSTEM):
            return False
        real = os.path.realpath(path)
        ours = f"{self._log.with_suffix('')}.", f"{self._writer.folder}/code/"
        return not real.startswith(ours) and Path(real) not in self._code.paths.values()


def _latest_of_each(reads: list[Read]) -> list[Read]:
    """Outside runs, a file may have been read again to take up an edit."""
    in_order = sorted(reads, key=lambda read: read.at)
    return list({read.path: read for read in in_order}.values())


def read_by(record: Record, folder: Path, code: Code) -> dict[str, str]:
    """The version of each file whose edit would make this record's run an old one."""
    read_back = record.get("read_back", {})
    if read_back and record["status"] != "running":  # else it may read any of them again
        read_back = {name: v for name, v in read_back.items() if _is_input(folder, code, name)}
    return read_back | record.get("inputs", {})


# A queue's runs share their files and their `Code`, which lasts until the queue is read again.
@functools.lru_cache(maxsize=4096)
def version_today(folder: Path, code: Code, name: str) -> str | None:
    """An input's version. None if it is absent, or a library's, as some that 0.3 recorded are."""
    if libraries.target_of(code.folder / name):
        return None
    return ledger.version_today(folder, code.script, code.folder, name)


@functools.lru_cache(maxsize=4096)
def _is_input(folder: Path, code: Code, name: str) -> bool:
    entry = Ledger(folder, code.script, code.folder).entries.get(name)
    return bool(entry and entry.is_input)
