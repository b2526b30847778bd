"""The worker as users meet it. Scheduling is tested with a quick stand-in for a trainer."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from conftest import ROOT, TINY, WORKER, made_up_log, run_worker, wait_for
from filelock import FileLock

import clamp_gen
from benchmarks import stress
from normlab.sweeps import worker

STAND_IN = """
import json, os, sys
with open("calls", "a") as file:
    print(json.dumps([sys.argv[1:], os.environ.get("CUDA_VISIBLE_DEVICES")]), file=file)
action = sys.argv[1]
if action == "fail":
    sys.exit("it broke")
if action == "append":
    print("job.py appended", file=open("queue", "a"))
if action == "delete":
    os.remove("queue")
if action == "replace":
    open("new", "w").write("job.py replace\\njob.py replacement")
    os.replace("new", "queue")
"""


def drain(queue, *flags):
    Path("job.py").write_text(STAND_IN)
    Path("queue").write_text(queue)
    Path("calls").write_text("")
    status = worker.main(["queue", *flags])
    return status, [json.loads(line) for line in Path("calls").read_text().splitlines()]


@pytest.mark.parametrize(
    ("first", "status", "actions", "message"),
    [
        ("job.py append", 0, ["append", "last", "appended"], "3 done"),
        ("job.py fail", 1, ["fail", "last"], "it broke"),
        ("--p x", 2, ["last"], "line 1"),
        ("job.py delete", 2, ["delete"], "cannot read the queue"),
        ("job.py replace", 0, ["replace", "replacement"], "no longer in the queue"),
    ],
)
def test_what_happens_to_the_rest_of_the_queue(first, status, actions, message, capsys):
    result, calls = drain(f"{first}\njob.py last\n", "--jobs", "1")
    assert (result, [args[0] for args, _ in calls]) == (status, actions)
    assert message in "".join(capsys.readouterr())


def test_queue_text_is_never_code():
    _, calls = drain("job.py $(touch x) `touch y`; touch z > w", "--log_dir", "a 'b")
    assert calls[0][0] == [
        *["$(touch", "x)", "`touch", "y`;", "touch", "z", ">", "w"],
        "--log_dir=a 'b",
    ]
    assert not list(Path().glob("[w-z]"))


def test_gpus_are_dealt_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    _, calls = drain("job.py {a,b}\njob.py c --device cpu", "--gpus", "0,1,1")
    assert sorted(calls) == [
        [["a", "--device", "cuda"], "4"],
        [["b", "--device", "cuda"], "6"],
        [["c", "--device", "cpu"], "6"],
    ]
    assert drain("job.py a", "--gpus", "2") == (2, [])
    assert drain("job.py --device cuda:1", "--gpus", "0")[1] == [[["--device", "cuda:1"], "4,6"]]


def test_status_does_not_count_a_users_finished_runs_as_left(capsys):
    drain("job.py one\njob.py two")
    assert worker.main(["queue", "--status"]) == 0
    summary = "2 runs: 0 done, 0 running, 0 left; cannot tell of 2\n"
    assert capsys.readouterr().out.endswith(summary)


def test_status_and_dry_run_change_nothing(capsys):
    made_up_log(1000, seed=0)
    made_up_log(None, last=500, seed=1)  # censored, and the queue asks for more
    running = made_up_log(None, last=500, seed=2, status="running")
    Path("queue").write_text("--seed {0..3}")
    with FileLock(running.with_suffix(".lock")):
        before = sorted(Path().rglob("*"))
        assert worker.main(["queue", "--status", "--jobs", "1"]) == 0
        assert "1 done, 1 running, 2 left" in capsys.readouterr().out
        assert worker.main(["queue", "--dry_run"]) == 0
        commands = [line.split("  #")[0] for line in capsys.readouterr().out.splitlines()]
        assert commands == ["clamp_gen.py --seed 1", "clamp_gen.py --seed 3"]
        assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("option", "on_gpu"),
    [
        ("--gres=gpu:a100:1", True),
        ("--sbatch=--gpus=1", True),
        ("--sbatch=--tres-per-task=gres/gpu:1", True),
        ("--sbatch=--tres-per-task cpu=2,gres/gpu:a100=1", True),
        ("--sbatch=-G a100:2", True),
        ("--sbatch=--gpus-per-n=1", True),
        ("--gres=mps:50", True),
        ("--gres=shard:1", True),
        ("--sbatch=--ntasks-per-gpu=1", True),
        ("--sbatch=--ntasks=1", False),
        ("--sbatch=--gpus 0", False),
        ("--gres=gpu:0", False),
        ("--partition=gpu", False),
    ],
)
def test_a_gpu_asked_of_slurm_is_used(option, on_gpu, capsys):
    Path("queue").write_text(TINY)
    assert worker.main(["queue", "--slurm", "--dry_run", option]) == 0
    assert ("--device cuda" in capsys.readouterr().out) == on_gpu


def test_an_option_of_sbatch_that_lacks_its_value_is_named(capsys):
    Path("queue").write_text(TINY)
    assert worker.main(["queue", "--slurm", "--dry_run", "--sbatch=--gres"]) == 2
    assert "--sbatch: error: argument --gres" in capsys.readouterr().err


def test_it_waits_for_a_run_that_another_process_has(capsys):
    log = made_up_log(None, last=500, status="running")
    lock = FileLock(log.with_suffix(".lock"), thread_local=False)
    lock.acquire()
    threading.Timer(2, lambda: (made_up_log(1000), lock.release())).start()
    assert drain("--seed 0")[0] == 0
    assert "waiting for" in capsys.readouterr().out and not log.with_suffix(".out").exists()


def test_a_refused_run_and_an_unwritable_folder_fail_alone(capsys):
    made_up_log(1000, record=False)
    Path("file").touch()
    status, calls = drain("--seed 0\n--seed 1 --log_dir file/logs\njob.py last")
    errors = capsys.readouterr().err
    assert status == 1 and len(calls) == 1 and "no record" in errors and "file/logs" in errors


def test_real_runs_and_an_edited_copy_from_any_folder():
    folder = 'it\'s my "logs"'
    Path("edited.py").write_text((ROOT / "clamp_gen.py").read_text())
    Path("my queue").write_text(f"{TINY} --steps 30\nedited.py {TINY} --steps 30 --seed 1")
    first = run_worker("my queue", "--log_dir", folder)
    assert first.returncode == 0, first.stderr
    for seed in "01":
        clamp_gen.main([*TINY.split(), "--steps", "30", "--seed", seed])
    twins = {log.name: log.read_bytes() for log in Path("logs").glob("*.csv")}
    assert {
        log.name.replace("_edited", ""): log.read_bytes() for log in Path(folder).glob("*.csv")
    } == twins
    again = run_worker("my queue", "--log_dir", folder)
    assert "skipped 2" in again.stdout


@pytest.mark.parametrize("kill", [os.killpg, os.kill])  # Ctrl-C reaches the whole group
def test_an_interrupt_leaves_no_orphans(kill):
    Path("queue").write_text(f"{TINY} --steps 999999999 --stop_after never --seed {{0,1}}")
    process = subprocess.Popen([WORKER, "queue", "--jobs", "1"], start_new_session=True)
    try:
        wait_for(lambda: any(log.stat().st_size for log in Path().glob("logs/*.csv")))
        kill(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    finally:
        subprocess.run(["pkill", "-KILL", "-g", str(process.pid)])
    assert len(list(Path("logs").glob("*.csv"))) == len(list(Path("logs").glob("*.out"))) == 1


def test_two_workers_survive_sigkill(tmp_path):
    assert stress.count_shared_logs("1 a\n2 a\n1 a\n1 b\n1 b\n2 b\n") == 1
    counts = stress.stress(kills=4, seed=2, folder=tmp_path, with_tuning=False)
    assert counts.pop("runs") >= 2 and counts.pop("hits on runs") >= 1
    assert counts.pop("runs of a user's loop") >= 1
    del counts["resumed"], counts["hits on a user's loop"]
    assert counts == {"failed commands": 0, "differing files": 0, "logs with two writers": 0}


def test_the_default_number_of_jobs_is_that_of_the_quota(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert worker._slots(worker.Flags()) == [None]
