"""When a checkpoint is saved, and what a run does that cannot prove one."""

import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import TINY, snapshot, stop_at, train_until, wait_for
from torch import nn

import clamp_gen
import normlab
from normlab.runs import files, tensors
from normlab.runs.recorder import Recorder
from normlab.runs.resume import clocks, proof
from normlab.sweeps.job import job_environment

CHECKPOINT = Path("logs/seed0_test_proof.ckpt")
LOG, RECORD = CHECKPOINT.with_suffix(".csv"), CHECKPOINT.with_suffix(".json")


def main_of(train):
    @normlab.command
    def main(argv):
        return normlab.execute(normlab.parse_flags(normlab.RunSettings, argv), train)

    return main


def unnamed(settings, run):
    counter = itertools.count()
    for _ in run.steps():
        run.log(count=next(counter))


def carrying(settings, run):
    total = 0
    for step in run.steps():
        total += step
        run.log(total=total)


@pytest.mark.parametrize(
    ("log_every", "seconds_to_save", "saved"),
    [
        (1, 0, [(0, 10), (10, 20), (20, 30)]),
        (25, 0, [(0, 10), (10, 26), (26, 51)]),
        (999, 0, [(0, 10), (10, 70), (70, 130)]),
        (1, 1, [(0, 10), (10, 60), (60, 110)]),
    ],
)
def test_a_stretch_has_ten_seconds_and_a_row(log_every, seconds_to_save, saved, monkeypatch):
    now, saves = [0], []

    def save(path, state):
        now[0] += seconds_to_save
        saves.append((state["step"], state.get("proof", {}).get("step")))

    def train(settings, run):
        for step in run.steps():
            now[0] += 1
            if step % log_every == 0:
                run.log(loss=1)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(tensors, "save", save)
    assert normlab.execute(normlab.RunSettings(steps=140), train) == 0
    assert saves[:3] == saved


def test_a_column_that_names_a_clock_need_not_be_reproduced(capsys):
    def train(settings, run):
        for step in run.steps():
            run.log(loss=step, **dict.fromkeys(timings, time.perf_counter()))

    timings = ["seconds", "time", "tokens_per_sec", "stepTime", "iter_ms", "samples/s"]
    stop_at(5, main_of(train), "")
    assert main_of(train)([]) == 0 and "starting again" not in capsys.readouterr().out
    others = ["loss", "rms", "sentiment", "steps", "width", "second_moment", "warm_start"]
    assert not any(map(clocks.names_a_timing, others))


def test_a_carried_local_is_named_at_the_first_checkpoint_after_it_changes(capsys):
    stop_at(2, main_of(carrying), "")
    said = capsys.readouterr().out
    assert "has changed `total`" in said and "run.outcome" in said


@pytest.mark.parametrize(("train", "cause"), [(unnamed, "`count`"), (carrying, "`total`")])
def test_ten_minutes_of_work_are_discarded_only_when_asked(train, cause, capsys):
    main = main_of(train)
    stop_at(7, main, "")
    torch.save(torch.load(CHECKPOINT) | {"seconds": 601}, CHECKPOINT)
    before = snapshot()
    assert main([]) == 2 and snapshot() == before
    assert all(map(capsys.readouterr().err.count, [cause, "--force", "--resume_anyway"]))
    stop_at(20, main, "--resume_anyway")
    assert main(["--resume_anyway"]) == 0 and not Path("logs/old").exists()
    record = json.loads(RECORD.read_text())
    assert record["resumed_anyway"] == [6, 19] and "resume_anyway" not in record["config"]


def test_where_rounding_may_differ_a_run_goes_on_with_a_note(capsys):
    stop_at(7, main_of(unnamed), "")
    assert main_of(unnamed)(["--threads", 2]) == 0 and not Path("logs/old").exists()
    assert "may round differently" in capsys.readouterr().out
    assert json.loads(RECORD.read_text())["resumed_anyway"] == [6]


def test_ten_minutes_of_work_wait_for_a_log_that_was_replaced(capsys):
    stop_at(7, main_of(unnamed), "")
    torch.save(torch.load(CHECKPOINT) | {"seconds": 601}, CHECKPOINT)
    LOG.write_text("step,count\n")
    assert main_of(unnamed)([]) == 2 and "put the log back" in capsys.readouterr().err


def test_a_signal_ends_a_script_that_trains_several_runs():
    @normlab.command
    def main(argv):
        for seed in range(3):
            normlab.execute(normlab.RunSettings(seed=seed), unnamed)

    stop_at(5, main, "")
    assert len(list(Path("logs").glob("*.csv"))) == 1


def test_a_local_that_a_resume_never_binds_means_starting_again():
    def train(settings, run):
        for step in run.steps():
            run.log(loss=step)
            if step == 2:
                early = step
        run.outcome["early"] = early

    stop_at(7, main := main_of(train), "")
    assert [main([]), main([])] == [files.TRY_AGAIN, 0]
    assert normlab.read_runs()["early"].item() == 2


@pytest.mark.parametrize("harm", [LOG.unlink, lambda: LOG.write_text("step,count\n0,0\n")])
@pytest.mark.parametrize("step", [5, 999])
def test_a_log_that_is_replaced_in_mid_run_ends_whole(harm, step):
    def train(settings, run):
        for each in run.steps():
            run.log(count=each)
            if each == step:
                harm()

    assert main_of(train)([]) == 0
    assert normlab.read_logs()["count"].tolist() == list(range(1000))


def test_the_scheduler_of_an_optimiser_that_accelerate_wraps_is_restored(capsys):
    from accelerate import Accelerator

    def train(settings, run):
        model = nn.Linear(2, 1)
        inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        schedule = torch.optim.lr_scheduler.StepLR(inner, 8)
        accelerator = Accelerator(cpu=True)
        model, optimizer, schedule = accelerator.prepare(model, inner, schedule)
        for _ in run.steps(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            with accelerator.accumulate(model):
                model(torch.ones(2)).square().backward()
            optimizer.step()
            schedule.step()
            run.log(lr=inner.param_groups[0]["lr"])
            if run.step == 9:
                break

    stop_at(4, main_of(train), "")
    assert main_of(train)([]) == 0 and "note" not in capsys.readouterr().out
    assert normlab.read_logs()["lr"].tolist() == [0.1] * 7 + [0.01] * 3


def test_a_longer_budget_starts_a_variation_again_unless_it_only_has_a_task(capsys):
    def train(steps, folder, **parts):
        flags = f"{TINY} --steps {steps} --log_dir {folder}".split()
        settings = normlab.parse_flags(normlab.ClampSettings, flags)
        if not parts:
            parts["extra_loss"] = lambda *all, step: all[-1].square().mean() * step / steps
        assert clamp_gen.train(settings, **parts) == 0
        return next(Path(folder).glob("*.csv")).read_text()

    train(20, "logs")
    assert train(40, "logs") == train(40, "unbroken")
    assert "starting again" in capsys.readouterr().out
    train(20, "task", task=torch.sub)
    train(40, "task", task=torch.sub)
    assert "going on" in capsys.readouterr().out


def test_a_run_that_is_stopped_as_it_ends_goes_on_from_its_last_checkpoint(capsys, monkeypatch):
    def train(settings, run):
        for step in run.steps():
            run.log(loss=step)

    def write(recorder, status, *more):
        if status == "finished":
            signal.raise_signal(signal.SIGTERM)
        real_write(recorder, status, *more)

    real_write = Recorder.write
    monkeypatch.setattr(proof, "STRETCH_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "write", write)
        assert normlab.execute(normlab.RunSettings(steps=9), train) == 128 + signal.SIGTERM
    assert normlab.execute(normlab.RunSettings(steps=9), train) == 0
    said = capsys.readouterr().out
    assert "going on from step 8" in said and "starting again" not in said
    (checkpoint,) = Path("logs").glob("*.ckpt")
    assert torch.load(checkpoint)["has_ended"]
    assert list(normlab.read_logs("logs")["loss"]) == list(range(9))


def test_a_finished_checkpoint_holds_the_final_weights():
    assert train_until(0, int, clamp_gen.main, f"{TINY} --steps 45") == 0
    (path,) = Path("logs").glob("*.ckpt")
    final = normlab.load_weights(path.with_suffix(files.WEIGHTS))[0].state_dict()
    torch.testing.assert_close(torch.load(path)["parts"]["model"], final, rtol=0, atol=0)


def test_a_stop_that_the_script_swallows_does_not_finish_the_run():
    def train(settings, run):
        try:
            unnamed(settings, run)
        except KeyboardInterrupt:
            print("ending early")

    stop_at(5, main_of(train), "", signal.SIGINT)
    assert json.loads(RECORD.read_text())["status"] == "running"


LOADING = """
import os, sys, time, torch, normlab
from normlab.runs.resume import proof

proof.STRETCH_SECONDS, calls = 0, []

def train(settings, run):
    calls.append(1)
    loader = torch.utils.data.DataLoader(range(30), shuffle=True, num_workers=1)
    try:
        for step, drawn in zip(run.steps(), loader):
            run.log(drawn=drawn, calls=len(calls))
            if step == 9 and os.environ.get("HANG"):
                open("hanging", "w").close()
                time.sleep(600)
    finally:
        open("cleaning", "w").close()
        time.sleep(600 * (os.environ.get("HANG") == "for good"))

if __name__ == "__main__":
    sys.exit(normlab.execute(normlab.RunSettings(), train))
"""


def start_loading(hang=""):
    Path("loading.py").write_text(LOADING)
    options = dict(stderr=subprocess.PIPE, text=True, start_new_session=True)
    env = job_environment() | {"HANG": hang}
    return subprocess.Popen([sys.executable, "loading.py"], env=env, **options)


def test_loader_workers_stop_quietly_and_the_same_command_ends_the_run(monkeypatch):
    monkeypatch.setattr(proof, "STRETCH_SECONDS", 0)  # as the script does
    process = start_loading("once")
    wait_for(Path("hanging").exists)
    os.killpg(process.pid, signal.SIGTERM)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 143
    assert Path("cleaning").exists() and start_loading().wait(120) == 0
    train = runpy.run_path("loading.py")["train"]
    assert normlab.execute(normlab.RunSettings(log_dir="unbroken"), train) == 0
    resumed, unbroken = (next(Path(one).glob("*.csv")).read_text() for one in ("logs", "unbroken"))
    assert resumed == unbroken and len(list(Path("logs/old").glob("*.csv"))) == 1


def test_a_second_signal_kills():
    process = start_loading("for good")
    wait_for(Path("hanging").exists)
    process.send_signal(signal.SIGINT)
    wait_for(Path("cleaning").exists)
    wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll())
    assert process.returncode == -signal.SIGINT
    subprocess.run(["pkill", "-KILL", "-g", str(process.pid)])
