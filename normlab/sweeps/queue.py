"""Read a queue: text in, checked jobs out. Nothing here, or after it, hands a line to a shell."""

import itertools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import bracex

from normlab.runs.settings import as_words
from normlab.support.cli import UserError, flag_names, require
from normlab.sweeps.job import Job
from normlab.sweeps.trainers import OURS, jobs_of

MOST_RUNS = 100_000

QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_COMMENT = r"\s#.*"
_DASHES = "\u2010-\u2015\u2212"
_LAUNCHER = re.compile(r"uv|poetry|run|(.*/)?(python[\d.]*|py)|--?[um]")


def parse_queue(text: str, path: Path, log_dir: Path | None) -> tuple[list[Job], list[str]]:
    """The distinct runs in order, and a message for each bad line."""
    problems: dict[int, str] = {}
    lines = expanded_lines(text, path, problems)
    jobs: dict[Path, Job] = {}
    for number, own in jobs_by_line(lines, path, log_dir, problems).items():
        try:
            merged: dict[Path, Job] = {}
            for job in own:
                twin = merged.get(job.console) or jobs.get(job.console)
                merged[job.console] = _as_one(twin, job) if twin else job
            jobs |= merged
        except UserError as error:
            problems[number] = str(error)
    return list(jobs.values()), [f"{path}, line {n}: {problems[n]}" for n in sorted(problems)]


def jobs_by_line(
    expanded: dict[int, list[str]], path: Path, log_dir: Path | None, problems: dict[int, str]
) -> dict[int, list[Job]]:
    """A job for each expansion. A bad line goes to `problems` instead."""
    commands: dict[int, list[tuple[Path, list[str]]]] = {}
    for number, lines in expanded.items():
        try:
            commands[number] = [
                command_of(shlex.split(line), path.parent, log_dir) for line in lines
            ]
        except (UserError, OSError, ValueError) as error:
            problems[number] = str(error)
    by_script = defaultdict(list)
    for script, args in itertools.chain(*commands.values()):
        by_script[script].append(args)
    answers = {one: iter(jobs_of(one, lines)) for one, lines in by_script.items()}

    jobs = {}
    for number, own in commands.items():
        found = [next(answers[script]) for script, _ in own]
        # All or none: one bad expansion means that the others are not as meant either.
        if faults := [one for one in found if isinstance(one, str)]:
            problems[number] = faults[0]
        else:
            jobs[number] = [one for one in found if isinstance(one, Job)]
    return jobs


def expanded_lines(text: str, path: Path, problems: dict[int, str]) -> dict[int, list[str]]:
    """Each line's expansions, by its number. A bad line goes to `problems` instead."""
    expanded, count = {}, 0
    for number, parts in _logical_lines(text):
        try:
            _check_one_line(parts)
            expanded[number] = _expand(" ".join(parts).strip())
            count += len(expanded[number])
            if count > MOST_RUNS:
                raise bracex.ExpansionLimitException
        except bracex.ExpansionLimitException:
            message = f"{path}, line {number}: the queue expands past {MOST_RUNS:,} runs; split it"
            raise UserError(message) from None
        except UserError as error:
            problems[number] = str(error)
    return expanded


def _as_one(first: Job, second: Job) -> Job:
    """Two lines for one run: the larger budget, and whatever else either asks for."""
    require(first.script == second.script, f"{first.script} and {second.script} share a name")
    longer, other = (second, first) if second.steps > first.steps else (first, second)
    has, more = longer.machine_flags, {}
    for name, asked in sorted(other.machine_flags.items()):
        values = {one for one in (has.get(name), asked) if one is not None}
        if name == "save_every" and values and max(values) % min(values) == 0:
            values = {min(values)}  # whose snapshots include the other's
        require(len(values) < 2, f"{longer.name} is queued with two values of --{name}")
        if values - {has.get(name)}:
            more[name] = values.pop()
    return replace(longer, args=(*longer.args, *as_words(more)), machine_flags=has | more)


def _logical_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Lines joined where they end in a backslash, each as the parts between its comments."""
    start, parts = 0, [""]
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        raw = raw.replace("\ufeff", "").strip()
        line = re.sub(f"({QUOTED})|{_COMMENT}", r"\1", " " + raw).strip()
        start = start if any(parts) else number
        if line:
            parts[-1] += " " + line.removesuffix("\\")
        if raw.startswith("#") or line.endswith("\\"):
            if line != raw and parts[-1]:
                parts.append("")
        else:
            if "".join(parts).strip():
                yield start, parts
            parts = [""]


def _check_one_line(parts: list[str]) -> None:
    """With its last part commented out, a continued line runs on into the next one."""
    flags: set[str] = set()
    for number, part in enumerate(parts):
        bare = re.sub(f"[{_DASHES}]", "--", re.sub(QUOTED, "''", part))
        own = {name.replace("-", "_") for name in re.findall(r"(?<![^\s{,])--+([a-z][\w-]*)", bare)}
        clues = [f"repeats --{name}" for name in sorted(own & flags)]
        word = next(iter(part.split()), "").strip("'\"")
        is_script = word.endswith(".py") or word in [script.stem for script in OURS]
        if number and (is_script or _LAUNCHER.fullmatch(word)):
            clues.append(f"names {word}")
        if clues:
            raise UserError(
                f"it goes on past a comment into what seems another line, which {clues[0]}; "
                "remove the backslash before the comment"
            )
        flags |= own


def _expand(line: str) -> list[str]:
    """Undo what word processors do, and expand braces and ~; all only outside quotes."""
    require("\0" not in line, "this is not plain text; save the queue as UTF-8")
    line = re.sub(f"({QUOTED})|[“”]", lambda match: match[1] or '"', line)
    pattern, depth = "", 0
    # Bare pieces alternate with those that are quoted, or are a brace with the spaces inside it.
    for number, piece in enumerate(re.split(rf"({QUOTED}|\{{\s*|\s*\}})", line)):
        if piece.strip() in ("{", "}"):
            depth += 1 if "{" in piece else -1
            pattern += piece.strip()
        else:
            pattern += _escaped(piece) if number % 2 else _tidied(piece, in_braces=depth > 0)
    require(depth == 0, "a brace is not closed")
    return list(bracex.iexpand(pattern, limit=MOST_RUNS))


def _tidied(bare: str, in_braces: bool) -> str:
    require(not re.search("['\"]", bare), "a quote is not closed")
    bare = re.sub(r"\s", " ", bare)
    bare = re.sub(f"(?<!\\S)(-?[{_DASHES}][-{_DASHES}]?)(?=[a-z])", "--", bare)
    bare = re.sub(f"[{_DASHES}]", "-", bare).replace("…", "..")
    if in_braces:
        require(
            not re.search(r"\d,0\d|^\d+,\d+(, +\d+,\d+)+$", bare),
            f"{{{bare}}} seems to hold a comma inside a number; write 0.5 and 8000",
        )
        bare = re.sub(r" *(,|\.\.(?!/)) *", r"\1", bare)
    home = _escaped(shlex.quote(os.path.expanduser("~")))
    return re.sub(r"(?<![^ =,])~(?=/| |$)", lambda _: home, bare)


def _escaped(text: str) -> str:
    """So that the expansion of braces leaves it as it is."""
    return re.sub(r"[\\{},]", r"\\\g<0>", text)


def command_of(words: list[str], queue_dir: Path, log_dir: Path | None) -> tuple[Path, list[str]]:
    """A line's script, and the words that it is given."""
    while words and _LAUNCHER.fullmatch(words[0]):
        words = words[1:]
    require(words, "the line names no script and no flags")
    if words[0].startswith("-"):
        script, args = next(iter(OURS)), words
    else:
        script, args = _find_script(words[0], queue_dir), words[1:]
    for name in sorted({"force", "same_code"} & flag_names(args)):
        raise UserError(f"--{name} acts once; give it to the worker, not to a line")
    return script, [*args, f"--log_dir={log_dir}"] if log_dir else args


def _find_script(word: str, queue_dir: Path) -> Path:
    """In the working directory, else beside the queue, else among the trainers."""
    name = word.removesuffix(".py") + ".py"
    for candidate in (Path(name), queue_dir / name):
        if candidate.is_file():
            return candidate.resolve()
    for script in OURS:
        if Path(name) == Path(script.name):
            return script
    require(not word.endswith(".py"), f"there is no script {word}")
    raise UserError(f"`{word}` is neither a script nor a flag; start a title or a comment with #")
