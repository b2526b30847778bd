"""The worker treats a user's script as it treats our trainers."""

import gzip
import inspect
import os
import pickle
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import OWN_SCRIPT, ROOT, TINY, edit_record
from filelock import FileLock

import normlab
from normlab.support.cli import command
from normlab.sweeps import trainers, worker
from normlab.sweeps.job import job_environment
from normlab.sweeps.warm import CAN_FORK, warm_processes

pytestmark = [pytest.mark.xdist_group("own"), pytest.mark.skipif(not CAN_FORK, reason="too slow")]


@pytest.fixture(scope="module")
def one_warm_process():
    with warm_processes():
        yield


@pytest.fixture(autouse=True)
def work(one_warm_process, capsys):
    """Runs the worker, and returns what it said."""
    Path("mine.py").write_text(OWN_SCRIPT)
    main = command(inspect.unwrap(worker.main))  # which leaves its warm process for the next test

    def run(queue, *flags, status=0):
        Path("queue").write_text(queue)
        capsys.readouterr()
        assert main(["queue", "--jobs", "1", *flags]) == status
        return "".join(capsys.readouterr())

    return run


def test_its_runs_are_counted_and_skipped_without_being_started(work):
    queue = "mine.py --seed {0..2} --no_decays"
    assert "0 done, 0 running, 3 left" in work(queue, "--status") and not Path("logs").exists()
    assert runpy.run_path("mine.py")["main"](["--no_decays"]) == 0
    with FileLock("logs/seed1_decaysFalse_mine.lock"):
        assert "1 done, 1 running, 1 left" in work(queue, "--status")
    assert "skipped 1" in work(queue) and "skipped 3" in work(queue)
    assert [path.read_text().count("\n") for path in Path("logs").glob("*.out")] == [1, 1]
    assert "3 done, 0 running, 0 left" in work(queue, "--status")
    assert not list(Path("logs/code/lines").iterdir())


def test_a_bad_line_is_named_before_anything_runs(work):
    said = work("mine.py --metod a\nmine.py --method wrong\nmine.py", "--dry_run", status=2)
    assert "line 1: --metod is not a flag (did you mean --method?)" in said
    assert "line 2: no such method" in said and "# seed0_mine" in said


def test_two_budgets_for_one_run_are_the_larger(work):
    queue = f"{ROOT}/examples/own_task.py {TINY} --steps {{9000,10000,8000}}"
    (line,) = [line for line in work(queue, "--dry_run").splitlines() if "own_task" in line]
    assert "--steps 10000" in line


def test_a_line_is_done_when_all_the_runs_that_it_executes_are(work):
    Path("fail").touch()
    work("mine.py --twice", status=1)
    Path("fail").unlink()
    assert "0 done, 0 running, 1 left" in work("mine.py --twice", "--status")
    work("mine.py --twice")
    assert "skipped 1" in work("mine.py --twice")
    Path("logs/seed1_twiceTrue_mine.csv").unlink()
    assert "skipped" not in work("mine.py --twice")
    # The run that this line names has been made by the other, but its second run has not.
    work("mine.py --twice --seed 1")
    assert normlab.read_runs()["seed"].tolist() == [0, 1, 2]
    assert "2 done" in work("mine.py --twice --seed {0,1}", "--status")


def test_a_second_run_that_was_stopped_by_hand_is_still_due(work):
    assert runpy.run_path("mine.py")["main"](["--twice"]) == 0
    edit_record(Path("logs/seed1_twiceTrue_mine.csv"), status="running")
    work("mine.py --twice")
    assert normlab.read_runs()["status"].tolist() == ["finished"] * 2


def test_a_line_that_exits_0_with_its_run_unfinished_has_failed(work):
    source = OWN_SCRIPT.replace("sys.exit(main())", "main()")
    refusal = "normlab.require(settings.seed, 'not seed 0')\n    for step"
    Path("mine.py").write_text(source.replace("for step", refusal))
    assert "1 done, 1 failed" in work("mine.py --seed {0,1}", status=1)


def test_some_runs_are_trained_again_after_a_fix_and_the_rest_are_kept(work):
    queue = "mine.py --method {plain,ortho} --seed {0,1}"
    work(queue)
    Path("mine.py").write_text(OWN_SCRIPT.replace("+ 0", "+ (settings.method == 'ortho')"))
    assert work(queue, status=1).count("code has changed") == 1
    assert "keeps no run" in work(queue, "--force", "--where", "method=orto", status=2)
    assert "moved 2 runs" in work(queue, "--force", "--where", "method=ortho")
    assert "skipped 4" in work(queue, "--same_code")
    runs = normlab.read_runs()
    assert runs.groupby("method")["final_loss"].agg(set).to_dict() == {"ortho": {3}, "plain": {2}}
    assert runs["code"].nunique() == 1 and len(list(Path("logs/old").glob("*.csv"))) == 2


def test_an_edit_in_mid_sweep_is_asked_about_again_and_noted(work):
    edited = OWN_SCRIPT.replace("twice: bool", "more: int = 0\n    twice: bool")
    Path("edit.py").write_text(f"open('mine.py', 'w').write({edited!r})")
    said = work("mine.py\nedit.py\nmine.py --more 1")
    assert "2 versions of the code made the runs of mine.py in logs" in said
    assert normlab.read_runs()["more"].max() == 1


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("import absent", "No module named 'absent'"),
        ("import os; os.abort()", "crashed"),
        ("import sys; del sys.argv[1:]", "its command line"),
        ("from normlab import *; execute(RunSettings(), print)", "its command line"),
    ],
)
def test_a_script_that_cannot_be_asked_trains_nothing_and_spares_the_worker(start, cause, work):
    Path("mine.py").write_text(f"{start}\n{OWN_SCRIPT}")
    said = work("mine.py --seed 1", "--status")
    assert cause in said and "cannot tell: mine.py --seed 1" in said and not Path("logs").exists()


@pytest.mark.parametrize(
    ("imports", "call", "is_ours"),
    [
        ("import normlab, other", "other.parse_flags", False),
        ("import normlab\nfrom other import parse_flags", "parse_flags", False),
        ("import normlab  # not normlab.parse_flags", "print", False),
        ("import torch, normlab as nl", "nl.parse_flags", True),
        ("from normlab import (\n    execute,\n    parse_flags as flags,\n)", "flags", True),
    ],
)
def test_only_a_script_that_takes_our_parse_flags_is_asked(imports, call, is_ours):
    source = f"{imports}\n{call}(Settings)".encode()
    assert trainers.can_be_asked(source) == is_ours


def test_a_slow_script_is_waited_for_with_a_line_that_says_so(work, monkeypatch):
    monkeypatch.setattr(trainers, "PATIENCE_SECONDS", 0.05)
    Path("mine.py").write_text(f"import time; time.sleep(0.3)\n{OWN_SCRIPT}")
    said = work("mine.py --seed {0,1}", "--status")
    assert said.count("waiting for mine.py to reach parse_flags") == 1
    assert "0 done, 0 running, 2 left" in said and "cannot tell" not in said


def test_ctrl_c_ends_the_wait_for_a_script_that_never_gets_there(work):
    hanging = "import os\nopen('pid', 'w').write(str(os.getpid()))\n"
    hanging += f"os.kill({os.getpid()}, {signal.SIGINT:d})\nwhile True: pass"
    Path("mine.py").write_text(f"{hanging}\n{OWN_SCRIPT}")
    work("mine.py", "--status", status=130)
    assert not Path("/proc", Path("pid").read_text()).exists() and not Path("logs").exists()


# Each start notes whether it is a fork, in which torch is there before the script imports it.
COUNTING = "import os, sys\nprint('torch' in sys.modules, file=open('starts', 'a'), flush=True)\n"
PARSING = "settings = normlab.parse_flags(Settings, argv)"


@pytest.mark.parametrize(
    ("top", "after_parsing"),
    [
        ("os.environ['WANDB_MODE'] = 'offline'", "pass"),
        ("", "os.environ['WANDB_NAME'] = str(settings.seed)"),
        ("os.environ['OMP_NUM_THREADS'] = '1'", "pass"),  # as the worker has it
        ("import torch", "os.environ['CUDA_VISIBLE_DEVICES'] = ''"),
    ],
)
def test_a_script_that_sets_a_variable_starts_once_for_each_line(top, after_parsing, work):
    source = OWN_SCRIPT.replace(PARSING, f"{PARSING}; {after_parsing}")
    Path("mine.py").write_text(f"{COUNTING}{top}\n{source}")
    assert "1 done, 0 failed" in work("mine.py")
    assert Path("starts").read_text().split() == ["True"] * 2  # and the first is for its flags


def test_a_variable_that_must_precede_torch_makes_each_line_start_cold_from_the_outset(work):
    top = "os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '2'\nimport torch\n"
    top += "print(torch.get_num_threads(), file=open('threads', 'w'), flush=True)"
    Path("mine.py").write_text(f"{COUNTING}{top}\n{OWN_SCRIPT}")
    assert "1 done, 0 failed" in work("mine.py")
    assert Path("starts").read_text().split() == ["True", "False"]
    assert int(Path("threads").read_text()) == min(2, os.cpu_count())


AT_THE_EXIT = """
import atexit, gzip, pickle

class Result:
    pass

notes, packed = open("notes.txt", "w"), gzip.open("notes.gz", "wt")
notes.write("plain"), packed.write("packed")
atexit.register(lambda: open("result.pkl", "wb").write(pickle.dumps(Result())))
"""


@pytest.mark.parametrize("by", ["hand", "worker"])
def test_a_script_ends_as_under_plain_python(by, work, monkeypatch):
    Path("mine.py").write_text(AT_THE_EXIT + OWN_SCRIPT)
    if by == "hand":
        subprocess.run([sys.executable, "mine.py"], env=job_environment(), check=True)
    else:
        work("mine.py")
    assert Path("notes.txt").read_text() == "plain"
    assert gzip.decompress(Path("notes.gz").read_bytes()) == b"packed"
    monkeypatch.setattr(sys.modules["__main__"], "Result", dict, raising=False)
    assert pickle.loads(Path("result.pkl").read_bytes()) == {}


def test_what_a_script_writes_as_it_is_asked_is_no_edit(work):
    Path("count").write_text("0")
    top = "import normlab\nfrom pathlib import Path\n"
    top += "Path('count').write_text(Path('count').read_text() + '0')"
    Path("mine.py").write_text(f"{top}\n{OWN_SCRIPT}")
    work("mine.py")
    assert "skipped 1" in work("mine.py --seed {0,1}")
    Path("count").write_text("1")
    assert "see count" in work("mine.py", "--status", status=2)


SHARING = """
    import json, time
    from filelock import FileLock
    with FileLock(".lock"):
        best = json.load(open("best.json"))
        with open("best.json", "w") as file:
            json.dump([*best, settings.seed], file)
    for path in os.listdir("logs"):
        if path.endswith((".csv", ".json")):
            open(f"logs/{path}").read()
    time.sleep(0.03 * (settings.seed % 3))
    for step"""


def test_runs_that_share_files_and_train_at_the_same_time_are_one_study(work):
    Path("best.json").write_text("[]")
    Path("mine.py").write_text(OWN_SCRIPT.replace("\n    for step", SHARING))
    said = work("mine.py --seed {0..3}", "--jobs", "2")
    assert "4 done, 0 failed" in said and "versions" not in said
    assert "skipped 4" in work("mine.py --seed {0..3}")
    assert normlab.read_runs()["code"].nunique() == 1
