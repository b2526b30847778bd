"""This process as a writer of a study's files. It goes through three stages.

1. It **enters** the study at `parse_flags`, or else at its first `execute`, and claims the files
   that the script has written so far.
2. From then on it **claims** each file as the script writes it, in a run or outside one.
3. As the command ends, it **settles**: it tells the ledger what the claimed files hold, and
   releases its claims. A file that is still open, or is written later, is claimed again, and is
   settled as the process exits.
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
from normlab.runs.provenance.observing import listings, opens, sources
from normlab.runs.provenance.observing.activity import Activity, Read, Write
from normlab.support import cli, exiting
from normlab.support.cli import UserError
from normlab.support.disk import make_folder

RUN_FILES = (".csv", ".json", ".out", ".lock")  # the suffixes of a run's files, but for its tensors

_writers: dict[tuple[Path, str], "Writer"] = {}  # by log folder and script


class Writer:
    """This process's claims in one study."""

    def __init__(self, folder: Path, code: Code) -> None:
        self.folder = folder
        self.code = code
        self.has_settled = False
        self._claims: OwnClaims | None = None  # None while it has none
        self._process = os.getpid()

    def claim_earlier_writes(self) -> None:
        """Claim what the script has written outside its runs."""
        activities = self.writing_outside_runs()
        for activity in activities:
            for write in activity.all_writes():
                self._claim(write)
        if activities and self._claims:
            self.note_what_was_there(activities_of(self.code))

    def begin_run(self, log: Path) -> None:
        """Bring the ledger up to date, before the run can write over an edit. Claim its log."""
        make_folder(self.folder / "code", "--log_dir")
        self.claim_earlier_writes()
        abandoned = claims.abandoned(self.folder, self.code.script)
        if self._study_has_inputs():
            with self.updating_the_ledger() as book:
                for name in list(book.entries):
                    book.note_as_it_is(name)
        for path in abandoned:  # the ledger now knows of all that those claims explained
            path.unlink(missing_ok=True)
        for suffix in RUN_FILES:
            self._add(Claim(claims.EVERY_SCRIPT, str(log.with_suffix(suffix)), time.time()))

    def on_write(self, callers: opens.Callers, write: Write) -> None:
        if not _is_the_studys_write(self.code, callers):
            return
        with contextlib.suppress(UserError):  # the script's own call must not fail by ours
            # Once the command has ended, a study without inputs has nothing more to follow.
            if not self.has_settled or self._study_has_inputs():
                self._claim(write)

    def show_life(self) -> None:
        if self._claims:
            self._claims.show_life()

    def note_what_was_there(self, activities: Iterable[Activity]) -> None:
        """Tell the ledger what files held before this process wrote to them.

        The user may have edited one, and the process's own write must not hide that edit.
        """
        seen: list[Read] = []
        for activity in activities:
            seen += [read for read in activity.all_reads() if not listings.is_listing(read.path)]
            seen += [Read(one.path, one.before) for one in activity.all_writes() if one.before]
        if seen and self._study_has_inputs():
            with self.updating_the_ledger() as book:
                for read in sorted(seen, key=lambda read: read.at):
                    name = book.name_of(read.path)
                    if name in book.entries:
                        book.note(name, read.sight)

    def settle(self, *, is_exiting: bool) -> None:
        """Tell the ledger what the claimed files hold, and release every claim.

        A file that the script still has open is then claimed again.
        """
        if self._is_inherited():
            return
        made = list(self._claims.made) if self._claims else []
        has_written = any(claim.script != claims.EVERY_SCRIPT for claim in made)
        still_open = exiting.flush_open_files() if has_written else set()
        # If this fails, the claims stay behind, as those of a killed process do.
        with contextlib.suppress(UserError, OSError):
            self._tell_the_ledger_and_release()
        self._claims = None
        self.has_settled = True
        if not is_exiting:
            for claim in made:
                if claim.path in still_open:
                    self._add(claim)

    def forget_writes(self) -> None:
        """Settled writes must not be claimed again by a later command in this process."""
        for activity in self.writing_outside_runs():
            activity.writes.clear()
            activity.programs.clear()

    def is_over(self) -> bool:
        """Whether nothing is left for this process to do in the study."""
        return (self.has_settled and not self._claims) or self._is_inherited()

    def updating_the_ledger(self) -> contextlib.AbstractContextManager[Ledger]:
        return ledger.updating(self.folder, self.code.script, self.code.folder)

    def writing_outside_runs(self) -> list[Activity]:
        """The activities outside runs whose writes count as the study's."""
        return [
            activity
            for callers, activity in list(opens.outside_runs.items())
            if activity.all_writes() and _is_the_studys_write(self.code, callers)
        ]

    def _tell_the_ledger_and_release(self) -> None:
        if not self._claims:
            return
        if self.folder.is_dir():
            if self.writing_outside_runs():
                self.note_what_was_there(activities_of(self.code))
            self._note_claimed_files(set(self._claims.made))
        self._claims.release()

    def _note_claimed_files(self, made: set[Claim]) -> None:
        """Note them in every script's section, since any script may have read a run's log."""
        for script, script_folder in ledger.scripts_in(self.folder).items():
            with ledger.updating(self.folder, script, script_folder) as book:
                for name in list(book.entries):
                    path = os.path.realpath(book.path_of(name))
                    if any(claim.covers_path(script, path) for claim in made):
                        book.note_as_it_is(name)

    def _study_has_inputs(self) -> bool:
        """Whether any of the study's runs has read a file. Those of our trainers never do."""
        return self.code.script in ledger.scripts_in(self.folder)

    def _is_inherited(self) -> bool:
        """Whether this process is a fork of the one that made the claims."""
        return self._process != os.getpid()

    def _claim(self, write: Write) -> None:
        self._add(Claim(self.code.script, os.path.realpath(write.path), write.at, write.until))

    def _add(self, claim: Claim) -> None:
        with contextlib.suppress(OSError):  # the study has no runs yet, or is read-only
            self._claims = self._claims or OwnClaims(self.folder)
            self._claims.add(claim)


def enter_study(folder: Path, code: Code) -> Writer:
    """From now on, what this code writes is a change by the study in that log folder."""
    for key, earlier in list(_writers.items()):
        if earlier.is_over():
            del _writers[key]
    folder = folder.resolve()
    writer = _writers.setdefault((folder, code.script), Writer(folder, code))
    writer.code = code
    writer.has_settled = False
    opens.hear_from_helpers()
    writer.claim_earlier_writes()
    return writer


def settle(*, is_exiting: bool = False) -> None:
    """The command has ended. Should the script write again, that is settled as the process ends."""
    if _writers:
        opens.hear_from_helpers()
    for writer in _writers.values():
        writer.settle(is_exiting=is_exiting)
    for writer in _writers.values():  # only now, since two studies may share a write
        writer.forget_writes()


def activities_of(code: Code) -> list[Activity]:
    """What this code has opened outside its runs."""
    return [
        activity
        for callers, activity in list(opens.outside_runs.items())
        if callers == opens.RUN_OR_HELPER or code.includes_any_of(callers)
    ]


def _is_the_studys_write(code: Code, callers: opens.Callers) -> bool:
    """Whether a write by these callers is the study's own change, and so no edit."""
    if callers == opens.RUN_OR_HELPER:  # a run, or one of its helpers
        return True
    is_in_a_notebook = bool(sources.statements)  # where the user edits a file from a cell
    return not is_in_a_notebook and code.includes_any_of(callers)


def _on_write(callers: opens.Callers, write: Write) -> None:
    for writer in list(_writers.values()):
        writer.on_write(callers, write)


opens.write_listeners.append(_on_write)
cli.after_each_command.append(settle)
exiting.after_the_scripts_handlers.append(lambda: settle(is_exiting=True))
