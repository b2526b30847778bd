"""Read a queue: text in, checked jobs out. Nothing here, or after it, hands a line to a shell."""

import dataclasses
import functools
import hashlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bracex

from normlab.runs.settings import MACHINE_FLAGS, Settings, as_words
from normlab.support.cli import UserError, flag_names, parse_each_flag, require

MOST_RUNS = 100_000

Trainers = Mapping[Path, type[Settings]]  # by script; the first is for lines that name none

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_COMMENT = r"\s#.*"
_DASHES = "\u2010-\u2015\u2212"
_LAUNCHER = re.compile(r"uv|poetry|run|(.*/)?(python[\d.]*|py)|--?[um]")


@dataclass(frozen=True)
class Job:
    script: Path
    args: tuple[str, ...]
    settings: Settings | None  # None for a user's own script, whose flags only it knows
    log_dir: Path

    @functools.cached_property
    def name(self) -> str:
        return self.settings.tag if self.settings else shlex.join([self.script.name, *self.args])

    @functools.cached_property
    def console(self) -> Path:
        """The file for its output. Two jobs with the same one are the same run."""
        if self.settings:
            return self.log_dir / f"{self.name}.out"
        digest = hashlib.sha256(repr((self.script, self.args)).encode()).hexdigest()
        return self.log_dir / f"{self.script.stem}_{digest[:12]}.out"

    @property
    def steps(self) -> int:
        return self.settings.steps if self.settings else 0

    @property
    def names_a_card(self) -> bool:
        return bool(re.search(r"(^| )--device[ =]cuda:", " ".join(self.args)))

    def command(self, *, gpu: bool = False) -> list[str]:
        """With `gpu`, a line that chose neither a device nor the CPU's engine goes to the GPU."""
        chosen = re.search(r"(^| )--(device[ =]|engine[ =]fast)", " ".join(self.args))
        device = ["--device", "cuda"] if gpu and not chosen else []
        return [sys.executable, str(self.script), *self.args, *device]


def parse_queue(
    text: str, path: Path, trainers: Trainers, log_dir: Path | None
) -> tuple[list[Job], list[str]]:
    """The distinct runs in order, and a message for each bad line."""
    problems: dict[int, str] = {}
    expanded: dict[int, list[str]] = {}
    count = 0
    for number, parts in _logical_lines(text):
        try:
            _check_one_line(parts, trainers)
            expanded[number] = _expand(" ".join(parts).strip())
            count += len(expanded[number])
            if count > MOST_RUNS:
                raise bracex.ExpansionLimitException
        except bracex.ExpansionLimitException:
            message = f"{path}, line {number}: the queue expands past {MOST_RUNS:,} runs; split it"
            raise UserError(message) from None
        except UserError as error:
            problems[number] = str(error)

    jobs: dict[Path, Job] = {}
    for number, lines in expanded.items():
        try:  # all or none: one bad expansion means that the others are not as meant either
            own = [_job(shlex.split(line), path.parent, trainers, log_dir) for line in lines]
            merged: dict[Path, Job] = {}
            for job in own:
                twin = merged.get(job.console) or jobs.get(job.console)
                merged[job.console] = _as_one(twin, job) if twin else job
            jobs |= merged
        except (UserError, OSError, ValueError) as error:
            problems[number] = str(error)
    return list(jobs.values()), [f"{path}, line {n}: {problems[n]}" for n in sorted(problems)]


def _as_one(first: Job, second: Job) -> Job:
    """Two lines for one run: the larger budget, and whatever else either asks for."""
    longer, other = (second, first) if second.steps > first.steps else (first, second)
    if longer.settings is None:
        return longer
    has, asked = (parse_each_flag(type(longer.settings), job.args) for job in (longer, other))
    more: dict[str, Any] = {}
    for name in sorted(asked.keys() & MACHINE_FLAGS - {"log_dir"}):
        values = {one for one in (has.get(name), asked[name]) if one is not None}
        if name == "save_every" and values and max(values) % min(values) == 0:
            values = {min(values)}  # whose snapshots include the other's
        require(len(values) < 2, f"{longer.name} is queued with two values of --{name}")
        if values - {has.get(name)}:
            more[name] = values.pop()
    settings = dataclasses.replace(longer.settings, **more)
    return Job(longer.script, (*longer.args, *as_words(more)), settings, longer.log_dir)


def _logical_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Lines joined where they end in a backslash, each as the parts between its comments."""
    start, parts = 0, [""]
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        raw = raw.replace("\ufeff", "").strip()
        line = re.sub(f"({_QUOTED})|{_COMMENT}", r"\1", " " + raw).strip()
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


def _check_one_line(parts: list[str], trainers: Trainers) -> None:
    """With its last part commented out, a continued line runs on into the next one."""
    flags: set[str] = set()
    for number, part in enumerate(parts):
        bare = re.sub(f"[{_DASHES}]", "--", re.sub(_QUOTED, "''", part))
        own = {name.replace("-", "_") for name in re.findall(r"(?<![^\s{,])--+([a-z][\w-]*)", bare)}
        clues = [f"repeats --{name}" for name in sorted(own & flags)]
        word = next(iter(part.split()), "").strip("'\"")
        is_script = word.endswith(".py") or word in [script.stem for script in trainers]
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
    line = re.sub(f"({_QUOTED})|[“”]", lambda match: match[1] or '"', line)
    quoted = re.findall(_QUOTED, line)
    places = iter(range(len(quoted)))
    bare = re.sub(_QUOTED, lambda _: f"\0q{next(places)}\0", line)
    require(not re.search("['\"]", bare), "a quote is not closed")
    require(bare.count("{") == bare.count("}"), "a brace is not closed")
    bare = re.sub(r"\s", " ", bare)
    bare = re.sub(f"(?<!\\S)(-?[{_DASHES}][-{_DASHES}]?)(?=[a-z])", "--", bare)
    bare = re.sub(f"[{_DASHES}]", "-", bare).replace("…", "..")
    for braces in re.findall(r"\{.*?\}", bare):
        require(
            not re.search(r"\d,0\d|^\{ *\d+,\d+(, +\d+,\d+)+ *\}", braces),
            f"{braces} seems to hold a comma inside a number; write 0.5 and 8000",
        )
        bare = bare.replace(braces, re.sub(r" *([{},]|\.\.) *", r"\1", braces))
    quoted.append(shlex.quote(os.path.expanduser("~")))
    bare = re.sub(r"(?<![^ ={,])~(?=/| |$)", f"\0q{len(quoted) - 1}\0", bare)
    lines = bracex.iexpand(bare, limit=MOST_RUNS)
    return [re.sub("\0q(\\d+)\0", lambda match: quoted[int(match[1])], one) for one in lines]


def _job(words: list[str], queue_dir: Path, trainers: Trainers, log_dir: Path | None) -> Job:
    while words and _LAUNCHER.fullmatch(words[0]):
        words = words[1:]
    require(words, "the line names no script and no flags")
    if words[0].startswith("-"):
        script, args = next(iter(trainers)), words
    else:
        script, args = _find_script(words[0], queue_dir, trainers), words[1:]
    require("--force" not in args, "--force would repeat the run for ever; use it by hand")
    names = flag_names(args)
    require("same_code" not in names, "--same_code acts once; give it to the worker, not to a line")
    if log_dir:
        args = [*args, f"--log_dir={log_dir}"]
    if script not in trainers:
        folders = re.findall("\0--log[_-]dir[=\0]([^\0]+)", "\0".join(["", *args]))
        return Job(script, tuple(args), None, Path(["logs", *folders][-1]).resolve())
    settings = trainers[script](**parse_each_flag(trainers[script], args))
    return Job(script, tuple(args), settings, settings.log_dir.resolve())


def _find_script(word: str, queue_dir: Path, trainers: Trainers) -> Path:
    """In the working directory, else beside the queue, else among the trainers."""
    name = word.removesuffix(".py") + ".py"
    for candidate in (Path(name), queue_dir / name):
        if candidate.is_file():
            return candidate.resolve()
    for script in trainers:
        if Path(name) == Path(script.name):
            return script
    require(not word.endswith(".py"), f"there is no script {word}")
    raise UserError(f"`{word}` is neither a script nor a flag; start a title or a comment with #")
