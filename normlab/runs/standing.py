"""Is a run new, unfinished or done, and may this code touch it? Free of torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from normlab.runs.files import Record, State, read_log, read_record, run_file, state_of
from normlab.runs.provenance import edits
from normlab.runs.provenance.code import Code
from normlab.runs.settings import Settings
from normlab.support.cli import UserError, require
from normlab.support.disk import read_text


class Wanted(NamedTuple):
    """What some settings ask for, in plain values that another process can take."""

    log: Path
    origin: dict[str, Any]  # its experiment, recipe and script
    steps: int
    config: dict[str, Any]
    may_differ: frozenset[str]  # the settings that may differ between two starts of one run

    @staticmethod
    def of(settings: Settings) -> "Wanted":
        log = settings.log_dir.resolve() / run_file(settings, ".csv").name
        origin = {name: getattr(settings, name) for name in ("experiment", "recipe", "script")}
        may_differ = settings.machine_flags | ({"steps"} if settings.can_extend else set())
        config = json.loads(json.dumps(settings.config()))
        return Wanted(log, origin, int(settings.steps), config, may_differ)

    def is_met_by(self, state: str | None, outcome: Mapping[str, Any], last_step: int) -> bool:
        """Whether a run needs no more training. A larger --steps may extend one that finished."""
        if state != "finished":
            return state == "diverged"
        is_open_ended = outcome.get("censored") or self.config.get("stop_after") == "never"
        return not ("steps" in self.may_differ and is_open_ended and self.steps > last_step)

    def check(self, record: Record, log: Path) -> None:
        """Refuse a record of other settings. Two defaults of a flag share one tag."""
        origin = {name: record[name] for name in self.origin if record.get(name) is not None}
        today = self.origin | self.config
        for name, then in (origin | record["config"]).items():
            now = today.get(name, "no such setting")
            if name not in self.may_differ:
                require(then == now, f"{log} was run with {name} {then}, and this run has {now}")


def inspect(log: Path, code: Code, wanted: Wanted | None = None) -> tuple[State, Record]:
    """What is on disk for this run. Refuses what it could only destroy, or be mistaken for."""
    if not log.exists():
        return "new", {}
    try:
        require(log.with_suffix(".json").exists(), f"{log} has no record")
        record = read_record(log.with_suffix(".json"))
        # With no `wanted`, the run is in a line's receipt, and the line may have run other scripts.
        if wanted or record.get("script") == code.script:
            edits.check(log.parent, record, code)
        if wanted:
            wanted.check(record, log)
        if record["status"] == "running":
            return "unfinished", record
        # Parsing takes 5 ms a log, and is needed only for one that is not as its run left it.
        as_left = read_text(log).endswith(f"\n{record.get('last_row')}\n")
        state = record["status"] if as_left else state_of(record, read_log(log, record))
    except edits.CodeHasChanged as error:
        raise UserError(f"{error}; to start again, use --force") from None
    except UserError as error:
        raise UserError(f"{error}; to start again, use --force or another --log_dir") from None
    if wanted and not wanted.is_met_by(state, record["outcome"], record["last_step"]):
        return "unfinished", record
    return state, record
