"""Learn from a script's real settings which runs its lines stand for.

To **ask** a user's script is to run it as far as its `parse_flags`, which then hands us its class
of settings. That happens in a process of its own, which runs this module.
"""

import contextlib
import itertools
import os
import pickle
import runpy
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normlab.clamp.settings import ClampSettings
from normlab.ngpt.settings import NGPTSettings
from normlab.runs.provenance import code, syntax, writers
from normlab.runs.provenance.code import Code
from normlab.runs.provenance.observing import journal
from normlab.runs.settings import Settings
from normlab.runs.standing import Wanted
from normlab.support import cli, terminal
from normlab.support.cli import UserError, require
from normlab.support.flag_by_flag import parse_each_flag
from normlab.sweeps import warm
from normlab.sweeps.job import Job, job_environment

OURS = {code.ROOT / kind.script: kind for kind in (ClampSettings, NGPTSettings)}
PATIENCE_SECONDS = 30.0  # after this long, the user is told what we are waiting for

Command = tuple[Path, list[str]]  # a script, and the words that it is given
Lines = Sequence[Sequence[str]]
Answers = list[Job | str]  # for each line, its job or what is wrong with it


def jobs_of(commands: Sequence[Command]) -> Answers:
    """An answer for each command, in order. Each script is asked once, about all its lines."""
    by_script = defaultdict(list)
    for script, args in commands:
        by_script[script].append(args)
    answers = {script: iter(_jobs_of_script(script, lines)) for script, lines in by_script.items()}
    return [next(answers[script]) for script, _ in commands]


def _jobs_of_script(script: Path, lines: Lines) -> Answers:
    if script in OURS:
        today = code.on_disk(script, OURS[script].experiment)
        return [_job(script, OURS[script], today, args) for args in lines]
    if can_be_asked(script.read_bytes()):
        try:
            return _ask(script, lines)
        except UserError as error:
            print(f"note: cannot tell which runs {script.name} trains: {error}", file=sys.stderr)
    return [Job(script, tuple(args), _log_dir_in(args).resolve()) for args in lines]


def can_be_asked(source: bytes) -> bool:
    """A script that never calls our `parse_flags` would run to its end, and so train."""
    return ("normlab", "parse_flags") in syntax.names_in(source)


def _log_dir_in(args: Sequence[str]) -> Path:
    """The last --log_dir among the flags of a script that cannot be asked."""
    folder = "logs"
    for word, following in itertools.pairwise([*args, ""]):
        flag, has_value, value = word.partition("=")
        if flag in ("--log_dir", "--log-dir"):
            folder = (value if has_value else following) or folder
    return Path(folder)


def _job(script: Path, kind: Any, today: Code, args: Sequence[str]) -> Job | str:
    try:
        given = parse_each_flag(kind, args)
        wanted = Wanted.of(kind(**given))
    except Exception as error:  # a user's own check may raise anything
        return str(error) or repr(error)
    machine_flags = kind.machine_flags - {"log_dir"}
    machine = {name: value for name, value in given.items() if name in machine_flags}
    return Job(script, tuple(args), wanted.log.parent, wanted, today, machine)


def settings_class(script: Path, args: Sequence[str]) -> tuple[Any, Code]:
    """A script's class of settings and its code, from running it here as far as `parse_flags`."""
    require(script.is_file(), f"there is no script {script}")
    before = sys.argv
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    token = cli.is_asked.set(True)
    kind: Any = None
    try:
        with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(SystemExit):
            runpy.run_path(str(script), run_name="__main__")
    except cli.Asked as answer:
        kind, words = answer.args
    finally:
        sys.argv = before
        cli.is_asked.reset(token)
    is_plain = isinstance(kind, type) and issubclass(kind, Settings) and words == list(args)
    require(is_plain, f"{script.name} does not start by giving its command line to parse_flags")

    def bind(settings: Any) -> None:
        """`execute` would do this, and so put the script's name in the tag."""
        kind.__post_init__(settings)
        settings.belong_to(script.name)

    bound = type(kind.__name__, (kind,), {"__post_init__": bind})
    return bound, code.of_this_process(script.resolve(), kind)


def _ask(script: Path, lines: Lines) -> Answers:
    with tempfile.TemporaryDirectory() as folder:
        question, answer, console = (Path(folder, name) for name in ("in", "out", "console"))
        question.write_bytes(pickle.dumps((script, lines)))
        command = [sys.executable, "-P", "-m", __name__, str(question), str(answer)]
        process = warm.start(command, console, job_environment(), may_fork=True, asks=script)
        _wait_for(process, script)
        last_words = console.read_text(errors="replace").strip().rpartition("\n")[2]
        require(process.poll() == 0 and answer.exists(), last_words or "it crashed")
        return pickle.loads(answer.read_bytes())


def _wait_for(process: warm.Process, script: Path) -> None:
    """Wait however long it takes, since a script may load its data before it parses its flags."""
    began = time.monotonic()
    has_said_so = False
    try:
        while process.poll() is None:
            terminal.raise_if_stopping()
            if not has_said_so and time.monotonic() - began > PATIENCE_SECONDS:
                print(f"note: waiting for {script.name} to reach parse_flags", file=sys.stderr)
                has_said_so = True
            time.sleep(0.02)
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
    terminal.raise_if_stopping()


@cli.command
def _answer(_: cli.Argv) -> None:
    """The other end of `_ask`, in the process that it has started."""
    question, answer = map(Path, sys.argv[1:])
    script, lines = pickle.loads(question.read_bytes())
    kind, today = settings_class(script, lines[0])
    jobs = [_job(script, kind, today, args) for args in lines]
    # The top of the script may have written to a file that its runs read.
    for folder in {job.log_dir for job in jobs if isinstance(job, Job)}:
        writers.enter_study(folder, today)
    writers.settle(is_exiting=True)
    journal.discard()
    answer.write_bytes(pickle.dumps(jobs))
    os._exit(0)  # whatever threads the script has left


if __name__ == "__main__":
    sys.exit(_answer())
