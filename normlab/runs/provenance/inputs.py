"""The files that a run reads beside its code, each by its path from the script and its version.

A record lists them under `inputs`, with one exception. A run may write a file afresh and then read
it, as when it saves its best weights and loads them for a test. Such a file is an output, and is
listed under `read_back`. A change to it is no edit, unless it turns out to be a cache: that is,
unless some run of the study has read it without writing it first.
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
from normlab.runs.provenance.observing import libraries, listings, opens
from normlab.runs.provenance.observing.activity import Activity, Read
from normlab.runs.provenance.observing.sights import Sight
from normlab.runs.provenance.writers import Writer
from normlab.support.cli import UserError

# Files in these places are never inputs.
_TOPS = "bin dev etc lib lib64 nix proc run sys usr var/cache var/lib Library System private/etc"
_SYSTEM = (f"{sys.prefix}/", f"{sys.base_prefix}/", *(f"/{top}/" for top in _TOPS.split()))
_HIDDEN = re.compile(r"(^|/)\.[^./]")
_OF_A_TOOL = re.compile(r"(^|/)(Caches|torchinductor_\w*|[^/]*\.(egg|dist)-info)/")

# The log folder and the inputs of this process's latest run, by its code's folder and version.
_of_earlier_runs: dict[tuple[Path, str], tuple[Path, dict[str, str]]] = {}


class Inputs:
    """The files that this process and its helpers read for one run. Enter it around the run."""

    def __init__(self, writer: Writer, log: Path) -> None:
        self._writer = writer
        self._code = writer.code
        self._log = log
        self._began = time.time()
        self._inputs: dict[str, str] = {}  # versions by name
        self._read_back: dict[str, str] = {}
        self._judged: set[str] = set()  # the paths of the reads that have been dealt with
        self._made_before_a_stop: set[str] = set()  # by name

    def __enter__(self) -> "Inputs":
        opens.hear_from_helpers()
        self._writer.begin_run(self._log)
        self._reads_before = self._take_reads_outside_runs() + self._reads_of_earlier_run()
        self._ending = contextlib.ExitStack()
        self._activity = self._ending.enter_context(opens.during_a_run())
        return self

    def __exit__(self, *_: object) -> None:
        # An error of ours must not hide one that the run has raised.
        with self._ending, contextlib.suppress(UserError):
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
        """The record's fields that concern files. This also tells the ledger of new reads."""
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

    def _take_reads_outside_runs(self) -> list[Read]:
        """The latest read of each file, since a script may read one again to take up an edit."""
        reads: list[Read] = []
        for activity in writers.activities_of(self._code):
            reads += activity.all_reads()
        if of_helpers := opens.outside_runs.get(opens.RUN_OR_HELPER):
            # Helpers' reads name no script, and the next run may be another script's. So they count
            # for this run, and are then forgotten.
            of_helpers.reads.clear()
        in_order = sorted(reads, key=lambda read: read.at)
        return list({read.path: read for read in in_order}.values())

    def _reads_of_earlier_run(self) -> list[Read]:
        """The inputs of this process's previous run, which the script may have kept in memory."""
        key = self._code.folder, self._code.version
        if key not in _of_earlier_runs:
            return []
        folder, inputs = _of_earlier_runs[key]
        book = Ledger(folder, self._code.script, self._code.folder)
        reads = []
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
            if not is_known and self._can_be_an_input(read.path):
                together.add(read)
        new = [read for read in together.all_reads() if read.path not in self._judged]
        if new:
            with self._writer.updating_the_ledger() as book:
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
            for file in list(self._inputs):
                if read.path in listings.listings_with(book.path_of(file)):
                    del self._inputs[file]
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
        # A log grows after we have read it, if its run is still training. That run updates only
        # the entries that the ledger already has. So a new entry must start from the log as it is
        # now, or the growth would look like an edit.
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
        """The files that the run has written afresh. After a stop, it may read them back."""
        paths = [write.path for write in self._activity.all_writes() if write.replaces]
        names = {
            os.path.relpath(path, self._code.folder)
            for path in filter(self._can_be_an_input, paths)
        }
        return names | self._made_before_a_stop

    def _can_be_an_input(self, path: str) -> bool:
        """Whether a file can be an input: the user's own, and not a part of the code."""
        name = os.path.relpath(path, self._code.folder)
        if _HIDDEN.search(name) or _OF_A_TOOL.search(name) or libraries.is_installed(path):
            return False
        if name.startswith("../") and path.startswith(_SYSTEM):
            return False
        real = os.path.realpath(path)
        is_this_runs_own = real.startswith(f"{self._log.with_suffix('')}.")
        is_bookkeeping = real.startswith(f"{self._writer.folder}/code/")
        is_code = Path(real) in self._code.paths.values()
        return not (is_this_runs_own or is_bookkeeping or is_code)


def read_by(record: Record, folder: Path, code: Code) -> dict[str, str]:
    """The version of each file whose edit would make this record's run an old one."""
    read_back = record.get("read_back", {})
    # An unfinished run may read any of these again. For an ended one, only the caches count.
    if read_back and record["status"] != "running":
        read_back = {name: v for name, v in read_back.items() if _is_input(folder, code, name)}
    return read_back | record.get("inputs", {})


# Cached, since a queue's runs share their files. Each reading of the queue makes a new `Code`, and
# so looks at the files afresh.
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
