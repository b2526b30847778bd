"""Around the loop: is this run due, is it ours to train, and how did it end?"""

import copy
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from filelock import Timeout
from threadpoolctl import threadpool_limits

from normlab.runs import files, receipts, standing
from normlab.runs.engine import choose_engine
from normlab.runs.files import Record
from normlab.runs.provenance import code, same_code, writers
from normlab.runs.provenance.code import Code
from normlab.runs.provenance.inputs import Inputs
from normlab.runs.recorder import Recorder
from normlab.runs.resume.checkpoint import StartAgain
from normlab.runs.run import Run
from normlab.runs.script import users_script
from normlab.runs.settings import Settings
from normlab.runs.standing import Wanted
from normlab.support import cli
from normlab.support.cli import UserError, is_out_of_memory, require
from normlab.support.disk import make_folder
from normlab.support.terminal import restart, status_of_stop, stop_signals, stopping_at_once

AnySettings = TypeVar("AnySettings", bound=Settings)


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
        return status_of_stop()
    require(isinstance(settings, Settings), "settings must be a subclass of normlab.RunSettings")
    script = users_script()
    settings.belong_to(script.name)
    today = code.of_this_process(script, type(settings), functions)
    wanted = Wanted.of(settings)
    _check_device(settings.device)
    receipts.note_run(wanted.log)

    with ExitStack() as stack:
        writer = writers.enter_study(settings.log_dir, today)
        if not _goes_on_afterwards(script):
            stack.callback(writers.settle)
        if settings.same_code:
            ours = [{"code": code.UNEDITED}] if today.script in files.TRAINERS else []
            same_code.join_latest(settings.log_dir, today, in_a_new_folder=ours)

        state, record = _look_at(settings, wanted, today)
        if state in ("new", "unfinished"):
            engine = choose_engine(settings, today, record, "model" in own_parts)
            settings.fetch()
            make_folder(settings.log_dir, "--log_dir")
            try:  # a worker that only looks at the lock holds it for a moment
                stack.enter_context(files.run_lock(wanted.log).acquire(timeout=1))
            except Timeout:
                print(f"{settings.tag}: another process is training it")
                return files.TRY_AGAIN
            state, record = _look_at(settings, wanted, today)  # which that one may have changed
        if state in ("finished", "diverged"):
            advice = "use --force or another --log_dir to run it again"
            print(f"{settings.tag}: already {state}; {advice}")
            return 0

        settings = stack.enter_context(_surroundings(settings))
        inputs = stack.enter_context(Inputs(writer, wanted.log))
        recorder = Recorder(settings, today, inputs, engine, record)
        # A user's function may follow a schedule, so such a run cannot be given other --steps.
        may_depend_on_steps = settings.can_extend and any(name != "task" for name in own_parts)
        require(
            not may_depend_on_steps or recorder.budget == settings.steps,
            f"{settings.tag} began with --steps {recorder.budget}; give that, or use --force",
        )
        try:
            return _train_or_stop(settings, Run(settings, recorder, may_depend_on_steps), train)
        except StartAgain:
            files.set_aside(wanted.log)
    return _start_again_in_a_new_process(settings, script)


def _start_again_in_a_new_process(settings: Settings, script: Path) -> int:
    """A failed resume may have changed the script's globals, so this process cannot be used."""
    writers.settle(is_exiting=True)  # a restart runs no handler of the exit
    restart(Path(sys.argv[0]) if receipts.is_under_a_worker() else script)
    # `restart` has returned, so this is a notebook or another program, which we must not replace.
    print(f"{settings.tag}: run it again, in a new process or kernel, and it starts from step 0")
    return files.TRY_AGAIN


def _goes_on_afterwards(script: Path) -> bool:
    """Whether the run is part of a command or script, which may hold a file open until its end."""
    if multiprocessing.parent_process():  # which ends without running the handlers of the exit
        return False
    main_file = getattr(sys.modules["__main__"], "__file__", None)
    is_main = main_file is not None and Path(main_file).resolve() == script
    return is_main or cli.command_file.get() is not None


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
            if torch.get_float32_matmul_precision() == "highest":  # so convolutions get that too
                torch.backends.cudnn.allow_tf32 = False
        random.seed(settings.seed)
        np.random.seed(settings.seed)
        torch.manual_seed(settings.seed)
        yield pinned


def _look_at(settings: Settings, wanted: Wanted, today: Code) -> tuple[files.State, Record]:
    log = files.run_file(settings, ".csv")
    if settings.force:
        return "new", {}
    state, record = standing.inspect(log, today, wanted)
    require(
        state == "new" or today.has_source or settings.same_code,
        f"{settings.tag} exists, and Python has not kept the source that would show whether this "
        "code made it; say so with --same_code, or use --force or another --log_dir",
    )
    return state, record


def _train_or_stop(settings: Any, run: Run, train: Callable[[Any, Run], object]) -> int:
    with stopping_at_once():
        try:
            returned = train(settings, run)
            run.finish()
        except BaseException as error:
            if stop_signals:  # any other error is its effect, as on a loader's workers
                how = "the same command goes on" + (", without --force" if settings.force else "")
                print(f"{settings.tag}: stopped at step {run.step}; {how}")
                return status_of_stop()
            if is_out_of_memory(error) and not isinstance(error, UserError):
                raise UserError(f"out of memory; lower {settings.size_flags}") from None
            if isinstance(error, Exception) and not isinstance(error, UserError | OSError):
                run.checkpoints.on_error(error)
            raise
    print(f"{settings.tag}: {_last_words(run, returned)}")
    return int(run.has_diverged)


def _last_words(run: Run, returned: object) -> str:
    """How the run ended. `train` may have `returned` its own words for that."""
    if run.has_diverged:
        return f"diverged by step {run.step} (the loss is not finite); try a lower --lr"
    if isinstance(returned, str):
        return returned
    if "T" not in run.outcome:
        return f"finished at step {run.step}"
    goal = "censored" if run.outcome["T"] is None else f"T = {run.outcome['T']}"
    return f"finished at step {run.step}, {goal}"


def _check_device(name: str) -> None:
    if name == "cpu":
        return
    kind, _, index = name.partition(":")
    backend = getattr(torch, kind, None)
    count = backend.device_count() if backend and backend.is_available() else 0
    message = f"--device {name}: PyTorch finds no such device here; use --device cpu"
    require(int(index or 0) < count, message)
