"""Read a queue: text in, checked jobs out. Nothing here, or after it, hands a line to a shell."""

import itertools
import shlex
from dataclasses import replace
from pathlib import Path

from normlab.runs.settings import as_words
from normlab.support.cli import UserError, require
from normlab.support.flag_by_flag import flag_names
from normlab.sweeps.job import Job
from normlab.sweeps.lines import LAUNCHER, expanded_lines
from normlab.sweeps.trainers import OURS, Command, jobs_of


def parse_queue(text: str, path: Path, log_dir: Path | None) -> tuple[list[Job], list[str]]:
    """The distinct runs in order, and a message for each bad line."""
    problems: dict[int, str] = {}  # by line number
    lines = expanded_lines(text, path, problems)
    jobs: dict[Path, Job] = {}  # by console file, which is the same for the same run
    for number, own in _jobs_by_line(lines, path, log_dir, problems).items():
        try:
            jobs |= _merged(own, jobs)
        except UserError as error:
            problems[number] = str(error)
    return list(jobs.values()), described(problems, path)


def described(problems: dict[int, str], path: Path) -> list[str]:
    return [f"{path}, line {number}: {problems[number]}" for number in sorted(problems)]


def as_queue_line(job: Job) -> str:
    _python, script, *args = job.command()
    line = shlex.join([job.script.name if job.script in OURS else script, *args])
    return f"{line}  # {job.name}" if job.wanted else line


def _jobs_by_line(
    expanded: dict[int, list[str]], path: Path, log_dir: Path | None, problems: dict[int, str]
) -> dict[int, list[Job]]:
    """A job for each expansion. A bad line goes to `problems` instead."""
    commands: dict[int, list[Command]] = {}
    for number, lines in expanded.items():
        try:
            commands[number] = [
                command_of(shlex.split(line), path.parent, log_dir) for line in lines
            ]
        except (UserError, OSError, ValueError) as error:
            problems[number] = str(error)
    answers = iter(jobs_of(list(itertools.chain(*commands.values()))))

    jobs = {}
    for number, own in commands.items():
        found = [next(answers) for _ in own]
        # All or none: one bad expansion means that the others are not as meant either.
        if faults := [one for one in found if isinstance(one, str)]:
            problems[number] = faults[0]
        else:
            jobs[number] = [one for one in found if isinstance(one, Job)]
    return jobs


def _merged(new: list[Job], earlier: dict[Path, Job]) -> dict[Path, Job]:
    """One line's jobs, each merged with any earlier job for the same run."""
    merged: dict[Path, Job] = {}
    for job in new:
        twin = merged.get(job.console) or earlier.get(job.console)
        merged[job.console] = _as_one(twin, job) if twin else job
    return merged


def _as_one(first: Job, second: Job) -> Job:
    """Two lines for one run: the larger budget, and whatever else either asks for."""
    require(first.script == second.script, f"{first.script} and {second.script} share a name")
    longer, other = (second, first) if second.steps > first.steps else (first, second)
    has = longer.machine_flags
    more = {}
    for name, asked in sorted(other.machine_flags.items()):
        values = {one for one in (has.get(name), asked) if one is not None}
        if name == "save_every" and values and max(values) % min(values) == 0:
            values = {min(values)}  # whose snapshots include the other's
        require(len(values) < 2, f"{longer.name} is queued with two values of --{name}")
        if values - {has.get(name)}:
            more[name] = values.pop()
    return replace(longer, args=(*longer.args, *as_words(more)), machine_flags=has | more)


def command_of(words: list[str], queue_dir: Path, log_dir: Path | None) -> Command:
    """A line's script, and the words that it is given."""
    while words and LAUNCHER.fullmatch(words[0]):
        words = words[1:]
    require(words, "the line names no script and no flags")
    if words[0].startswith("-"):
        script = next(iter(OURS))  # clamp_gen.py
        args = words
    else:
        script = _find_script(words[0], queue_dir)
        args = words[1:]
    given = flag_names(args)
    for name in ("force", "same_code"):
        require(name not in given, f"--{name} acts once; give it to the worker, not to a line")
    if log_dir:
        args = [*args, f"--log_dir={log_dir}"]
    return script, args


def _find_script(word: str, queue_dir: Path) -> Path:
    """Look in the working directory, then beside the queue, and then among our trainers."""
    name = word.removesuffix(".py") + ".py"
    for candidate in (Path(name), queue_dir / name):
        if candidate.is_file():
            return candidate.resolve()
    for script in OURS:
        if Path(name) == Path(script.name):
            return script
    require(not word.endswith(".py"), f"there is no script {word}")
    raise UserError(f"`{word}` is neither a script nor a flag; start a title or a comment with #")
