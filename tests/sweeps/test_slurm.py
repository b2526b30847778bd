"""--slurm, against a real one-node Slurm on loopback. It needs root and Debian's packages."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import made_up_tuning
import pandas as pd
import pytest
from conftest import OWN_SCRIPT, TINY, wait_for

import clamp_gen
import tune
from normlab.ngpt.text import datasets
from normlab.sweeps import worker

pytestmark = pytest.mark.xdist_group("slurm")  # one process, so one cluster

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def queue_is_empty():
    time.sleep(0.5)  # asking more often would take a core from the jobs
    return not output("squeue", "-h")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    present = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged")))
    if not present and not os.environ.get("NORMLAB_REQUIRE_SLURM"):
        pytest.skip("needs root, slurmctld, slurmd and munged")
    folder = tmp_path_factory.mktemp("slurm")
    host, ports = socket.gethostname().split(".")[0], (free_port(), free_port())
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    daemons = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            daemons += [
                subprocess.Popen(["munged", "-Ff", f"--socket={folder}/munge.sock", *munge])
            ]
            wait_for((folder / "munge.sock").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_for(lambda: output("sinfo", "-h", "-o", "%t") == "idle")
            yield
            output("scancel", "--user=root")
            wait_for(queue_is_empty)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_an_array_survives_a_cancel_and_matches_local_runs(cluster, tmp_path, capsys):
    def worker_says(*flags):
        assert worker.main([*submit, *flags]) == 0
        return capsys.readouterr().out

    folder = tmp_path / 'it\'s 100%j "done" $(touch x)'
    flags = f"{TINY} --engine plain --stop_after never --steps 1500"
    Path("queue").write_text(f"{flags} --seed {{0,1}}")
    submit = ["queue", "--log_dir", str(folder), "--slurm", "--partition", "main", "--time", "5"]

    first = worker_says("--jobs", "1")
    assert "submitted 2 runs" in first
    array = first.split()[-1]
    job = output("scontrol", "show", "job", array)
    assert "ArrayTaskThrottle=1" in job and "TimeLimit=00:05:00" in job
    wait_for(lambda: any(log.stat().st_size for log in folder.glob("*.csv")))
    # So that it cannot finish meanwhile. A cancel wakes it, but would kill a job that Slurm paused.
    subprocess.run(["pkill", "-STOP", "-f", f"clamp_gen.py.*{tmp_path}"], check=True)
    assert "submitted nothing" in worker_says()
    assert worker.main([*submit, "--force"]) == 2 and "squeue" in capsys.readouterr().err
    output("scancel", array)
    wait_for(queue_is_empty)
    assert [json.loads(path.read_text())["status"] for path in folder.glob("*.json")] == ["running"]

    assert "submitted 2 runs" in worker_says()
    wait_for(queue_is_empty, 300)
    assert "nothing to submit" in worker_says()
    assert sum("stopped at step" in path.read_text() for path in folder.glob("*.out")) == 1
    for seed in (0, 1):
        assert clamp_gen.main(f"{flags} --seed {seed}".split()) == 0
    local = {log.name: log.read_bytes() for log in Path("logs").glob("*.csv")}
    assert len(local) == 2 and {log.name: log.read_bytes() for log in folder.glob("*.csv")} == local
    assert not list(Path().rglob("x"))


def test_a_users_line_gets_its_cpus_and_is_done_when_all_its_runs_are(cluster, capsys):
    Path("mine.py").write_text(OWN_SCRIPT)
    Path("queue").write_text("mine.py --twice --threads 2")
    assert worker.main(["queue", "--slurm", "--sbatch=--hold"]) == 0
    array = capsys.readouterr().out.split()[-1]
    assert "CPUs/Task=2" in output("scontrol", "show", "job", array)
    output("scontrol", "update", f"JobId={array}", "CPUsPerTask=1", "NumCPUs=1", "MinCPUsNode=1")
    output("scontrol", "release", array)
    wait_for(queue_is_empty, 300)
    assert worker.main(["queue", "--slurm"]) == 0 and "nothing to" in capsys.readouterr().out
    assert len(list(Path("logs").glob("*.csv"))) == 2


def test_a_refusal_is_shown_as_it_is(cluster, capsys):
    Path("queue").write_text(TINY)
    assert worker.main(["queue", "--slurm", "--partition", "absent"]) == 2
    assert "sbatch: error: invalid partition specified: absent" in capsys.readouterr().err


def test_without_sbatch(monkeypatch, capsys):
    Path("queue").write_text(TINY)
    monkeypatch.setenv("PATH", "")
    assert worker.main(["queue", "--slurm"]) == 2
    assert "needs sbatch" in capsys.readouterr().err and not Path("logs").exists()


@pytest.fixture
def sbatch_calls(monkeypatch):
    """Stand-ins for sbatch, which notes its arguments in the file `calls`, and for squeue."""
    for name, code in {"sbatch": 'echo "$@" >> calls; echo 1', "squeue": ""}.items():
        Path(name).write_text(f"#!/bin/sh\n{code}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    Path("queue").write_text(TINY)
    return Path("calls")


@pytest.mark.parametrize("option", ["--cpus-per-gpu=4", "--tres-per-task=cpu=4", "--mem=1G"])
def test_only_one_option_counts_the_cpus(option, sbatch_calls):
    assert worker.main(["queue", "--slurm", f"--sbatch=--gpus=1 {option}"]) == 0
    assert ("--cpus-per-task" in sbatch_calls.read_text()) == (option == "--mem=1G")


@pytest.mark.parametrize("option", ["--clusters=other", "-M other", "-Mother"])
def test_another_cluster_is_refused(option, sbatch_calls, capsys):
    assert worker.main(["queue", "--slurm", f"--sbatch={option}"]) == 2
    assert "--clusters" in capsys.readouterr().err and not sbatch_calls.exists()


def test_the_novel_is_fetched_before_submitting(sbatch_calls, monkeypatch):
    submitted_by_then = []

    def novel(_):
        submitted_by_then.append(sbatch_calls.exists())
        return "It is a truth. " * 500

    monkeypatch.setattr(datasets, "novel", novel)
    Path("queue").write_text("ngpt_train.py --seed {0..3}")
    assert worker.main(["queue", "--slurm"]) == 0
    assert set(submitted_by_then) == {False} and sbatch_calls.exists()


def test_the_same_command_takes_a_tuning_through_its_rounds(cluster, capsys):
    Path("mine.py").write_text(made_up_tuning.SCRIPT)
    Path("queue").write_text("mine.py --layers 2|5")  # of which one crashes
    command = ["queue", "--trials", "2", "--seeds", "2", "--log_dir", "logs", "--slurm"]
    for runs in (2, 1, 2):
        assert tune.main(command) == 0 and f"submitted {runs} runs" in capsys.readouterr().out
        wait_for(queue_is_empty)
    assert tune.main(command) == 0
    assert pd.read_csv("logs/reports/tune.csv").loc[0, ["best_layers", "failed"]].tolist() == [2, 1]
