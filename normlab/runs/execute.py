"""Before the loop: is this run due, is it ours to train, and which engine and threads has it?"""

import copy
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from filelock import Timeout
from threadpoolctl import threadpool_limits

from normlab.runs import files, standing
from normlab.runs.files import Record
from normlab.runs.provenance import code, versions, writers
from normlab.runs.provenance.code import Code
from normlab.runs.provenance.inputs import Inputs
from normlab.runs.recorder import Recorder
from normlab.runs.resume.checkpoint import StartAgain
from normlab.runs.run import Run
from normlab.runs.settings import Settings, users_script
from normlab.runs.standing import Wanted
from normlab.support import cli
from normlab.support.cli import UserError, is_out_of_memory, require
from normlab.support.disk import make_folder
from normlab.support.terminal import restart, stop_signals, stopping_at_once

AnySettings = TypeVar("AnySettings", bound=Settings)

_first_log = ContextVar[Path]("first_log")  # of the command that is running


def execute(settings: AnySettings, train: Callable[[AnySettings, Run], object]) -> int:
    """Call `train(settings, run)`, unless the run is done or another process has it.

    Returns an exit status.
    """
    return execute_with(settings, train, functions=[train], own_parts=())


def execute_with(
    settings: AnySettings,
    train: Callable[[AnySettings, Run], object],
    functions: Iterable[Any],
    own_parts: Collection[str],
) -> int:
    """`execute`, for our trainers too.

    The run's code is found from `functions`, and `own_parts` names those that the user has brought.
    """
    if cli.is_asked.get():
        raise cli.Asked(None, None)
    if cli.command_file.get() and stop_signals:  # a script that trains several runs ends too
        return 128 + stop_signals[0]
    require(isinstance(settings, Settings), "settings must be a subclass of normlab.RunSettings")
    script = users_script()
    settings.belong_to(script.name)
    today, wanted = code.loaded(script, type(settings), functions), Wanted.of(settings)
    _check_device(settings.device)
    _note_for_the_worker(wanted.log)

    with ExitStack() as stack:
        writer = writers.join_study(settings.log_dir, today)
        if not _goes_on_afterwards(script):
            stack.callback(writers.settle)
        if settings.same_code:
            ours = [{"code": code.UNEDITED}] if today.script in files.TRAINERS else []
            versions.join_latest(settings.log_dir, today, in_a_new_folder=ours)

        found, record = _look_at(settings, wanted, today)
        if found in ("new", "unfinished"):
            engine = _engine(settings, today, record, "model" in own_parts)
            settings.fetch()
            make_folder(settings.log_dir, "--log_dir")
            try:  # a worker that only looks at the lock holds it for a moment
                stack.enter_context(files.run_lock(wanted.log).acquire(timeout=1))
            except Timeout:
                print(f"{settings.tag}: another process is training it")
                return files.TRY_AGAIN
            found, record = _look_at(settings, wanted, today)
        if found in ("finished", "diverged"):
            advice = "use --force or another --log_dir to run it again"
            print(f"{settings.tag}: already {found}; {advice}")
            return 0

        settings = stack.enter_context(_surroundings(settings))
        inputs = stack.enter_context(Inputs(writer, wanted.log))
        recorder = Recorder(settings, today, inputs, engine, record)
        # A user's part may follow a schedule, so such a run cannot be extended.
        is_fixed = settings.can_extend and bool({*own_parts} - {"task"})
        require(
            not is_fixed or recorder.budget == settings.steps,
            f"{settings.tag} began with --steps {recorder.budget}; give that, or use --force",
        )
        try:
            return _train_or_stop(settings, Run(settings, recorder, is_fixed), train)
        except StartAgain:
            files.set_aside(wanted.log)
    writers.settle(is_exiting=True)  # a restart runs no handler of the exit
    restart(Path(sys.argv[0]) if files.RECEIPT in os.environ else script)
    print(f"{settings.tag}: run it again, in a new process or kernel, and it starts from step 0")
    return files.TRY_AGAIN


def _goes_on_afterwards(script: Path) -> bool:
    """Whether the run is part of a command or script, which may hold a file open until its end."""
    if multiprocessing.parent_process():  # which ends without running the handlers of the exit
        return False
    main_file = getattr(sys.modules["__main__"], "__file__", None)
    is_main = main_file is not None and Path(main_file).resolve() == script
    return is_main or cli.command_file.get() is not None


def _note_for_the_worker(log: Path) -> None:
    """The worker must know of every run that a queue line trains. See `sweeps/job.py`."""
    if receipt := os.environ.get(files.RECEIPT):
        with open(receipt, "a", encoding="utf-8") as file:
            print(os.path.relpath(log, Path(receipt).parent), file=file)
    elif cli.command_file.get():
        first = _first_log.get(log)
        _first_log.set(first)
        if first != log and not files.receipt_of(first).exists():
            with suppress(OSError):  # a finished study may be read-only
                files.receipt_of(first).parent.mkdir(parents=True, exist_ok=True)
                files.receipt_of(first).touch()


@contextmanager
def _surroundings(settings: AnySettings) -> Iterator[AnySettings]:
    """The run's threads and seeds, and settings whose folder stays put after an os.chdir."""
    pinned = copy.copy(settings)
    vars(pinned)["log_dir"] = settings.log_dir.absolute()
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(settings.threads, user_api="blas"))
        torch.set_num_threads(settings.threads)
        with suppress(RuntimeError):  # the script has set TF32 through torch's newer switches
            if torch.get_float32_matmul_precision() == "highest":
                torch.backends.cudnn.allow_tf32 = False
        random.seed(settings.seed)
        np.random.seed(settings.seed)
        torch.manual_seed(settings.seed)
        yield pinned


def _look_at(settings: Settings, wanted: Wanted, today: Code) -> tuple[files.State, Record]:
    log = files.run_file(settings, ".csv")
    found, record = ("new", {}) if settings.force else standing.inspect(log, today, wanted)
    require(
        found == "new" or today.has_source or settings.same_code,
        f"{settings.tag} exists, and Python has not kept the source that would show whether this "
        "code made it; say so with --same_code, or use --force or another --log_dir",
    )
    return found, record


def _engine(settings: Any, today: Code, earlier: Record, has_own_model: bool) -> str | None:
    if not settings.definition_files:  # a user's loop, which calls whatever it likes
        return None
    if settings.engine == "fast":
        require(not has_own_model, "--engine fast does not cover your own model; leave it out")
    if settings.engine == "plain" or has_own_model or settings.device != "cpu":
        return "plain"
    if earlier.get("device") == "cpu" and not settings.engine:
        return earlier["engine"]
    if edited := _edited_definition(settings, today):
        if not settings.engine:
            print(f"note: {edited} is edited, so this takes the plain engine (see --same_code)")
            return "plain"
        print(f"note: {edited} is edited, and --engine fast may still train the unedited model")
    return "fast"


def _edited_definition(settings: Settings, today: Code) -> str | None:
    """A file that the kernels copy, unless --same_code has said that its edit changes nothing."""
    folder, definition = settings.log_dir, set(settings.definition_files)
    for other in versions.same_as(today.script, today.version, versions.joins(folder)):
        own = today.own_files if other == today.version else versions.files_of(folder, other)
        is_known = other == today.version or bool(own)  # an unknown one may have had any model
        if other == code.UNEDITED or (is_known and not definition & own.keys()):
            return None
    return min(definition & today.own_files.keys())


def _train_or_stop(settings: Any, run: Run, train: Callable[[Any, Run], object]) -> int:
    with stopping_at_once():
        try:
            last_words = train(settings, run)
            run.finish()
        except BaseException as error:
            if stop_signals:  # any other error is its effect, as on a loader's workers
                how = "the same command goes on" + (", without --force" if settings.force else "")
                print(f"{settings.tag}: stopped at step {run.step}; {how}")
                return 128 + stop_signals[0]
            if is_out_of_memory(error) and not isinstance(error, UserError):
                raise UserError(f"out of memory; lower {settings.size_flags}") from None
            if isinstance(error, Exception) and not isinstance(error, UserError | OSError):
                run.checkpoints.blame(error)
            raise
    if run.has_diverged:
        last_words = f"diverged by step {run.step} (the loss is not finite); try a lower --lr"
    elif not isinstance(last_words, str):
        last_words = f"finished at step {run.step}"
        if "T" in run.outcome:
            last_words += ", censored" if run.outcome["T"] is None else f", T = {run.outcome['T']}"
    print(f"{settings.tag}: {last_words}")
    return int(run.has_diverged)


def _check_device(name: str) -> None:
    if name != "cpu":
        kind, _, index = name.partition(":")
        backend = getattr(torch, kind, None)
        count = backend.device_count() if backend and backend.is_available() else 0
        message = f"--device {name}: PyTorch finds no such device here; use --device cpu"
        require(int(index or 0) < count, message)
