"""Is a run new, unfinished or done, and may this code touch it? Free of torch."""

import json
from pathlib import Path

from normlab.runs import versions
from normlab.runs.code import Code
from normlab.runs.files import Record, State, read_log, read_record, run_file, state_of
from normlab.runs.settings import Settings
from normlab.support.cli import UserError, require
from normlab.support.disk import read_text


def inspect(settings: Settings, code: Code) -> tuple[State, Record]:
    """What is on disk for this run. Refuses what it could only destroy, or be mistaken for."""
    log, record_path = run_file(settings, ".csv"), run_file(settings, ".json")
    if not log.exists():
        return "new", {}
    try:
        require(record_path.exists(), f"{log} has no record")
        record = read_record(record_path)
        check_origin(record, settings, log)
        versions.check(log.parent, record, code)
        check_settings(record, settings, log)
        if record["status"] == "running":
            return "unfinished", record
        # Parsing takes 5 ms a log, and is needed only for one that is not as its run left it.
        as_left = read_text(log).endswith(f"\n{record.get('last_row')}\n")
        state = record["status"] if as_left else state_of(record, read_log(log, record))
    except versions.EditedCode:
        raise
    except UserError as error:
        raise UserError(f"{error}; use --force to start again, or another --log_dir") from None
    return ("unfinished" if state == "finished" and settings.extends(record) else state), record


def check_origin(record: Record, settings: Settings, log: Path) -> None:
    require(
        (record["experiment"], record["recipe"]) == (settings.experiment, settings.recipe),
        f"{log} comes from {record['experiment']} recipe {record['recipe']}, "
        f"and this code is {settings.experiment} recipe {settings.recipe}",
    )
    author = record.get("script") or settings.script
    require(author == settings.script, f"{log} was written by {author}, not by {settings.script}")


def check_settings(record: Record, settings: Settings, log: Path) -> None:
    """Tags leave out defaults, so runs on both sides of an edited default share one."""
    config = json.loads(json.dumps(settings.config()))
    may_differ = settings.machine_flags | ({"steps"} if settings.can_extend else set())
    for name, then in record["config"].items():
        now = config.get(name, "no such setting")
        if name not in may_differ:
            require(then == now, f"{log} was run with {name} {then}, and this run has {now}")
