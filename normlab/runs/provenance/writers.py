"""This process as a writer of a study's files.

From its `parse_flags` or first `execute` on, the process claims each file that the script writes,
whether before, in or after a run. As the command ends, it tells the ledger what it has left there.
A file that is still open then, or is written later, stays claimed until the process exits.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from normlab.runs.provenance import claims, ledger
from normlab.runs.provenance.claims import Claim, OwnClaims
from normlab.runs.provenance.code import Code
from normlab.runs.provenance.ledger import Ledger
from normlab.support import cli, exiting, listings, opens, sources
from normlab.support.activity import Activity, Read, Write
from normlab.support.cli import UserError
from normlab.support.disk import make_folder

RUN_FILES = (".csv", ".json", ".out", ".lock")  # that normlab writes, but for the weights

_writers: dict[tuple[Path, str], "Writer"] = {}  # by log folder and script


class Writer:
    """This process's claims in one study."""

    def __init__(self, folder: Path, code: Code) -> None:
        self.folder, self.code = folder, code
        self.has_settled = False
        self._claims: OwnClaims | None = None
        self._process = os.getpid()

    def updating(self) -> contextlib.AbstractContextManager[Ledger]:
        return ledger.updating(self.folder, self.code.script, self.code.folder)

    def is_over(self) -> bool:
        """Whether its command has ended, or it belongs to the process that this is a fork of."""
        return (self.has_settled and not self._claims) or self._process != os.getpid()

    def has_ledger(self) -> bool:
        """Whether any of the study's runs has read a file. Those of our trainers never do."""
        return self.code.script in ledger.scripts_in(self.folder)

    def claim_earlier_writes(self) -> None:
        """Claim what the script has written outside its runs."""
        activities = self.writing_outside_runs()
        for activity in activities:
            for write in activity.all_writes():
                self._claim(write)
        if activities and self._claims:
            self.note_what_was_there(outside_runs(self.code))

    def begin_run(self, log: Path) -> None:
        """Look at the study's files before the run can write over an edit to one of them."""
        make_folder(self.folder / "code", "--log_dir")
        self.claim_earlier_writes()
        abandoned = claims.abandoned(self.folder, self.code.script)
        if self.has_ledger():
            with self.updating() as book:
                for name in list(book.entries):
                    book.note_as_it_is(name)
        for path in abandoned:
            path.unlink(missing_ok=True)
        for suffix in RUN_FILES:
            self._add(Claim(claims.ANY_SCRIPT, str(log.with_suffix(suffix)), time.time()))

    def on_write(self, callers: opens.Callers, write: Write) -> None:
        if not _counts_writes_by(self.code, callers):
            return
        with contextlib.suppress(UserError):  # the script's own call must not fail by ours
            # Once the command has ended, a study without inputs has nothing more to follow.
            if not self.has_settled or self.has_ledger():
                self._claim(write)

    def show_life(self) -> None:
        if self._claims:
            self._claims.show_life()

    def note_what_was_there(self, activities: Iterable[Activity]) -> None:
        """The process saw some files before it wrote to them, and they may have held an edit."""
        seen: list[Read] = []
        for activity in activities:
            seen += [read for read in activity.all_reads() if not listings.is_listing(read.path)]
            seen += [Read(one.path, one.before) for one in activity.all_writes() if one.before]
        if seen and self.has_ledger():
            with self.updating() as book:
                for read in sorted(seen, key=lambda read: read.at):
                    name = book.name_of(read.path)
                    if name in book.entries:
                        book.note(name, read.sight)

    def settle(self, *, is_exiting: bool) -> None:
        """Tell the ledger what the claimed files hold now, and release those that are closed."""
        if self._process != os.getpid():  # a fork of the process that made them
            return
        made = list(self._claims.made) if self._claims else []
        has_written = any(claim.script != claims.ANY_SCRIPT for claim in made)
        still_open = exiting.flush_open_files() if has_written else set()
        # If this fails, the claims stay behind, as those of a killed process do.
        with contextlib.suppress(UserError, OSError):
            if self._claims and self.folder.is_dir():
                if self.writing_outside_runs():
                    self.note_what_was_there(outside_runs(self.code))
                self._note_claimed_files(set(self._claims.made))
            if self._claims:
                self._claims.release()
        self._claims, self.has_settled = None, True
        for claim in made:
            if claim.path in still_open and not is_exiting:
                self._add(claim)

    def forget_writes(self) -> None:
        for activity in self.writing_outside_runs():
            activity.writes.clear()
            activity.programs.clear()

    def _note_claimed_files(self, made: set[Claim]) -> None:
        for script, script_folder in ledger.scripts_in(self.folder).items():
            with ledger.updating(self.folder, script, script_folder) as book:
                for name in list(book.entries):
                    path = os.path.realpath(book.path_of(name))
                    if any(claim.covers(script, path) for claim in made):
                        book.note_as_it_is(name)

    def writing_outside_runs(self) -> list[Activity]:
        """The activities outside runs whose writes count as the study's."""
        return [
            activity
            for callers, activity in list(opens.outside_runs.items())
            if activity.all_writes() and _counts_writes_by(self.code, callers)
        ]

    def _claim(self, write: Write) -> None:
        self._add(Claim(self.code.script, os.path.realpath(write.path), write.at, write.until))

    def _add(self, claim: Claim) -> None:
        with contextlib.suppress(OSError):  # the study has no runs yet, or is read-only
            self._claims = self._claims or OwnClaims(self.folder)
            self._claims.add(claim)


def join_study(folder: Path, code: Code) -> Writer:
    """From now on, what this code writes is a change by the study in that log folder."""
    for key in [key for key, writer in _writers.items() if writer.is_over()]:
        del _writers[key]
    folder = folder.resolve()
    writer = _writers.setdefault((folder, code.script), Writer(folder, code))
    writer.code, writer.has_settled = code, False
    opens.hear_from_helpers()
    writer.claim_earlier_writes()
    return writer


def settle(*, is_exiting: bool = False) -> None:
    """The command has ended. Should the script write again, that is settled as the process ends."""
    if _writers:
        opens.hear_from_helpers()
    for writer in _writers.values():
        writer.settle(is_exiting=is_exiting)
    for writer in _writers.values():
        writer.forget_writes()


def outside_runs(code: Code) -> list[Activity]:
    """What this code has opened outside its runs."""
    every = list(opens.outside_runs.items())
    return [one for callers, one in every if callers == opens.ANY_CODE or code.is_among(callers)]


def _counts_writes_by(code: Code, callers: opens.Callers) -> bool:
    # In a notebook, to write a file from a cell is how one edits it.
    return callers == opens.ANY_CODE or (not sources.statements and code.is_among(callers))


def _on_write(callers: opens.Callers, write: Write) -> None:
    for writer in list(_writers.values()):
        writer.on_write(callers, write)


opens.write_listeners.append(_on_write)
cli.after_each_command.append(settle)
exiting.after_the_scripts_handlers.append(lambda: settle(is_exiting=True))
