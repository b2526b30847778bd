"""tune.py as users meet it, on a made-up script."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, TINY, made_up_log, wait_for
from filelock import FileLock
from made_up_tuning import SCRIPT, tuner  # noqa: F401

import fig_sweep
import normlab
import tune
from normlab.sweeps import worker
from normlab.sweeps.queue import parse_queue

LINE = "mine.py --lr 1e-3:1e-2"
BOTH = "mine.py --method {old,new} --lr 1e-3:2e-2"


def proposals():
    return Path("logs/proposals.txt").read_text().splitlines()


def test_it_finds_each_methods_best_rate_and_its_verdict_is_over_searches(tuner):
    flags = "--trials 12 --searches 3 --seeds 5 --versus method=old"
    assert tuner("mine.py --method {old,new} --lr 1e-3:5e-2", flags) == 0
    old, new = tuner.table.itertuples()
    assert (old.best_lr, new.best_lr) == pytest.approx((0.003, 0.01), rel=0.3)
    assert (old.verdict, new.verdict, new.n, new.seeds) == ("baseline", "faster", 3, 6)

    runs = normlab.read_runs("logs")
    assert (
        runs["censored"].any() and new.failed + old.failed == (runs["status"] == "diverged").sum()
    )
    trials, fresh = runs[runs["seed"] >= 10**6], runs[runs["seed"] < 10**6]
    assert len(trials) == trials["seed"].nunique() == 72
    logs = np.log(fresh.pivot(index="seed", columns="method", values="T"))
    assert list(logs.index) == [100, 101, 1100, 1101, 2100, 2101]
    gaps = (logs["new"] - logs["old"]).groupby(logs.index // 1000).mean()
    margin = 4.303 * gaps.std() / 3**0.5  # Student's t with 2 degrees of freedom
    by_hand = np.exp(gaps.mean() + np.array([-margin, 0, margin]))
    assert [new.low, new.effect, new.high] == pytest.approx(by_hand, rel=1e-3)

    searches = pd.read_csv("logs/reports/tune_searches.csv").query("method == 'new'")
    assert searches["effect"].tolist() == pytest.approx(np.exp(gaps).tolist())
    assert (new.least_lr, new.most_lr) == (searches["best_lr"].min(), searches["best_lr"].max())
    assert set(tuner.figures) == {"tune", "tune_curves", "tune_ranges", "tune_budget"}


def test_it_prints_its_plan_first_and_a_lone_contender_has_one_search(tuner, capsys):
    assert tuner(f"{LINE} --beta 0.9:0.9999 --layers 1:2", "--y acc --dry_run") == 0
    plan = capsys.readouterr().err
    assert "to minimise acc, with 34 runs" in plan and "1 search of 32 trials" in plan
    assert "--beta from 0.9 to 0.9999, on a log scale of the distance from 1" in plan
    assert tuner(BOTH, "--y acc --maximize --dry_run") == 0  # no result has been used yet
    assert "to maximise acc, with 330 runs" in capsys.readouterr().err
    for flags, direction in [("--y acc", "maximise"), ("--minimize", "minimise")]:
        assert tuner(BOTH, f"{flags} --dry_run") == 0
        assert f"to {direction} acc" in capsys.readouterr().err


def test_it_finds_a_beta_near_1_a_choice_and_a_best_value_at_an_end(tuner):
    assert tuner("mine.py --beta 0.999:0.9999 --drop 0:0.5 --act relu|silu", "--trials 16") == 0
    (found,) = tuner.table.itertuples()
    assert (found.best_drop, found.best_act) == (0, "silu")
    assert 1 - found.best_beta == pytest.approx(3e-4, rel=0.5)
    assert found.note == ""  # a drop of 0 is no edge that could be moved


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("mine.py --lr 0.002:0.0025", "lr at its high edge"),
        ("mine.py --drop 0.1:0.5", "drop at its low edge"),
        ("mine.py --width 1|2|4 --steps 2000", "width at its low edge"),
        ("mine.py --width 1:2", ""),
        ("mine.py --lr 0.001:0.01", ""),
    ],
)
def test_the_edge_note_names_an_end_that_could_be_moved(tuner, line, note):
    assert tuner(line, "--trials 10") == 0 and tuner.table["note"][0] == note


def test_an_end_past_which_the_script_refuses_is_no_edge(tuner):
    assert tuner("mine.py --drop 0.1:0.9", "--trials 10 --y loss --maximize") == 0
    assert (tuner.table["best_drop"][0], tuner.table["note"][0]) == (0.9, "")


def test_more_of_anything_and_a_wider_range_keep_what_there_is(tuner, capsys):
    assert tuner(LINE, "--trials 2 --report_only") == 2 and not Path("logs").exists()
    for line, flags, new_runs in [
        (LINE, "--trials 2", 4),
        (LINE, "--trials 2", 0),
        ("mine.py  --threads 1 --lr=0.001:0.01", "--trials 2 --report_only", 0),
        (LINE, "--trials 2 --seeds 3", 1),
        (LINE, "--trials 2 --seeds 4 --searches 2", 4),
        ("mine.py --lr 1e-3:2e-2", "--trials 2", 0),
    ]:
        assert tuner(line, flags) == 0 and len(tuner.trained) == new_runs, (line, flags)
    assert "widened after its last trial" in tuner.table["note"][0]
    before = proposals()
    assert (
        tuner("mine.py --lr 1e-3:2e-2", "--trials 3") == 0 and proposals()[: len(before)] == before
    )
    assert sum(job.config["seed"] > 10**6 for job in tuner.trained) == 1

    assert tuner("mine.py --lr 4e-3:5e-3", "--trials 2") == 0 and tuner.table["best_lr"][0] >= 0.004
    Path("mine.py").write_text(SCRIPT.replace("400", "401"))
    assert tuner(LINE, "--trials 4") == 2 and not tuner.trained
    assert "--same_code" in capsys.readouterr().err.splitlines()[-1]
    assert tuner(LINE, "--trials 2 --report_only") == 0  # which is of the code that ran


def test_a_narrower_line_that_leaves_the_queue_hands_nothing_to_a_wider_one(tuner):
    flags = "--trials 2 --searches 1"
    assert tuner(f"mine.py --lr 6e-3:7e-3\n{LINE}", flags) == 0
    wide = tuner.table["value"][1]
    for line in (LINE, "mine.py --lr 1e-3:2e-2"):
        assert tuner(line, flags) == 0 and not tuner.trained and tuner.table["value"][0] == wide


def test_the_order_of_lines_changes_no_search_and_resuming_asks_for_no_new_point(
    tuner, monkeypatch
):
    assert tuner(BOTH, "--trials 9 --searches 2") == 0
    first, table = sorted(proposals()), tuner.table
    shutil.rmtree("logs")
    assert tuner(BOTH.replace("old,new", "new,old"), "--trials 9 --searches 2") == 0
    assert sorted(proposals()) == first

    for log in sorted(Path("logs").glob("*.csv"))[::7]:
        log.unlink()
    monkeypatch.setattr(tune, "next_points", None)
    monkeypatch.setattr(tune, "best_trial", None)
    assert tuner(BOTH, "--trials 9 --searches 2") == 0 and len(tuner.trained) == 6
    pd.testing.assert_frame_equal(tuner.table, table)


def test_a_refusal_and_a_second_crash_are_results_but_a_full_disk_is_none(tuner, capsys):
    Path("full").touch()
    line = "mine.py --layers 2|4|5|7\nmine.py --layers 2:4 --split b"
    assert (
        tuner(line, "--trials 8 --searches 1") == 1 and "could not end" in capsys.readouterr().err
    )
    assert [len(path.read_text().splitlines()) for path in Path().glob("*/*.failures")] == [2, 2]
    Path("full").unlink()
    assert tuner(line, "--trials 8 --searches 1") == 0
    assert not any(job.config["layers"] == 5 for job in tuner.trained)
    refused = sum(line.startswith('# refused "three layers') for line in proposals())
    assert tuner.table["failed"].tolist() == [2, refused] and refused > 0
    assert "one search cannot show its own luck" in tuner.table["verdict"][1]
    assert not parse_queue("\n".join(proposals()), Path("logs/proposals.txt"), None)[1]


def test_a_first_round_that_all_fails_stops_and_is_tried_again_once_mended(tuner, capsys):
    Path("broken").touch()
    assert tuner(LINE) == 2 and len(tuner.trained) == 16
    assert "ValueError: it broke" in capsys.readouterr().err
    Path("broken").unlink()
    Path("mine.py").write_text(SCRIPT + "\nmended = True")
    assert tuner(LINE, "--trials 2") == 0 and tuner.table["failed"][0] == 0
    assert tuner("mine.py --lr 0.1:1") == 2 and "every trial of" in capsys.readouterr().err


@pytest.mark.parametrize(("y", "said"), [("cots", "no `cots`"), ("beta", "is a setting")])
def test_a_wrong_y_is_refused_after_the_first_run(tuner, y, said, capsys):
    assert tuner(LINE, f"--y {y}") == 2 and len(tuner.trained) == 1
    assert said in capsys.readouterr().err
    assert tuner(LINE, "--y acc --trials 2") == 0


def test_a_forgotten_y_is_refused_at_once_but_not_one_that_only_some_runs_have(tuner, capsys):
    assert tuner(BOTH, "--y bonus --trials 1 --searches 2") == 0
    assert tuner.table["note"].tolist()[0] == "never had a value of bonus in its trials"
    Path("other.py").write_text(re.sub(r"\bT\b", "time", SCRIPT))
    assert tuner("other.py --lr 1e-3:1e-2", "--log_dir other") == 2 and len(tuner.trained) == 1
    assert "name an outcome with --y" in capsys.readouterr().err


def test_y_means_the_outcome_where_a_flag_has_its_name(tuner):
    assert tuner(LINE, "--y lr --trials 8") == 0  # the outcome falls as the flag rises
    (found,) = tuner.table.itertuples()
    assert found.best_lr > 0.007 and found.value == pytest.approx(5 - 100 * found.best_lr)


def test_a_folder_remembers_its_objective_and_a_report_trains_nothing(tuner, capsys):
    flags = "--trials 3 --searches 2"
    assert tuner(BOTH, f"{flags} --y acc --maximize") == 0
    first = tuner.table
    for same in ("", "--y acc", "--report loss T"):
        assert tuner(BOTH, f"{flags} {same}") == 0 and not tuner.trained
        pd.testing.assert_frame_equal(tuner.table[first.columns], first)
    fresh = normlab.read_runs("logs").query("seed < 10**6").groupby("method")["final_loss"].mean()
    assert tuner.table["final_loss_effect"][1] == pytest.approx(fresh["new"] - fresh["old"])
    assert tuner(BOTH, f"{flags} --y loss") == 2 and not tuner.trained
    assert "give --report loss" in capsys.readouterr().err
    assert tuner(BOTH, f"{flags} --report lsos") == 2


def test_force_redoes_one_method_after_an_edit(tuner, capsys):
    flags = "--trials 2 --searches 2"
    assert tuner(BOTH, flags) == 0
    before = tuner.table["value"]
    Path("mine.py").write_text(SCRIPT.replace("0.01, 200", "0.01, 100"))
    assert tuner(BOTH, f"{flags} --force --where method=new") == 0
    assert [job.config["method"] for job in tuner.trained] == ["new"] * 6
    assert "no table yet" in capsys.readouterr().err and len(list(Path().glob("*/old/*.json"))) == 6
    assert tuner(BOTH, f"{flags} --same_code") == 0 and not tuner.trained
    assert tuner.table["value"][0] == before[0] and tuner.table["value"][1] < before[1]


def test_where_does_not_hide_a_mistyped_report(tuner, capsys):
    flags = "--trials 2 --searches 2"
    assert tuner(BOTH, f"{flags} --where method=new") == 0
    assert "6 runs have yet to end" in capsys.readouterr().err
    assert tuner(BOTH, f"{flags} --where method=old --report lose") == 2
    assert "no `lose`" in capsys.readouterr().err


def test_two_conditions_of_versus_name_one_baseline(tuner, capsys):
    queue = "mine.py --width 1 --method {old,new}\nmine.py --width 2"
    assert tuner(queue, "--versus method=old --versus width=2") == 0
    assert list(tuner.table["method, width"]) == ["old, 1", "new, 1", "old, 2"]
    assert list(tuner.table["verdict"])[::2] == ["faster", "baseline"]
    assert tuner.table["effect"][0] == pytest.approx(0.5, rel=0.01)
    assert tuner(queue, "--versus method=new --versus width=2") == 2
    assert "no contender has method=new and width=2" in capsys.readouterr().err


def test_a_smaller_budget_whose_trials_all_failed_moves_no_run(tuner, capsys):
    line = "mine.py --layers 4|5"  # five layers crash
    assert tuner(line, "--searches 4 --trials 8") == 0
    first_trials = [line for line in proposals() if "trial 1," in line]
    crashed = ["--layers 5" in line for line in first_trials]
    # Make a search that began with a crash the first one.
    number = crashed.index(True) + 1
    swap = {"search 1,": f"search {number},", f"search {number},": "search 1,"}
    text = re.sub(r"search \d,", lambda match: swap.get(match[0], match[0]), "\n".join(proposals()))
    Path("logs/proposals.txt").write_text(text)
    assert tuner(line, "--searches 1 --trials 1") == 2 and "it broke" in capsys.readouterr().err
    assert not Path("logs/old").exists() and proposals() == text.splitlines()


def test_a_mended_script_is_tried_again_after_a_larger_dry_run(tuner):
    assert tuner(LINE, "--searches 2 --dry_run") == 0
    Path("broken").touch()
    assert tuner(LINE, "--trials 2") == 2
    Path("broken").unlink()
    assert tuner(LINE, "--trials 2") == 0


def test_a_second_tuner_says_that_one_is_running(tuner, capsys):
    Path("logs").mkdir()
    with FileLock("logs/proposals.lock"):
        assert tuner(LINE) == 2 and not tuner.trained
    assert "another tune.py is running in logs" in capsys.readouterr().err


def test_contenders_with_no_range_are_compared_over_seeds_and_may_be_two_scripts(tuner):
    queue = "mine.py --lr 0.003\nother.py --method new --lr 0.01"
    assert tuner(queue, "--versus script=other.py --seeds 3") == 0
    assert [job.config["seed"] for job in tuner.trained] == [100, 101, 102] * 2
    assert tuner.table.set_index("script, method, lr")[["n", "verdict"]].T.to_dict("list") == {
        "mine.py, old, 0.003": [3, "slower"],
        "other.py, new, 0.01": [0, "baseline"],
    }


def test_the_worker_finds_the_winners_done(tuner, capsys):
    assert tuner(f"{BOTH} --split 'a b{{'", "--trials 2 --searches 2 --seeds 4") == 0
    assert worker.main(["logs/reports/winners.txt", "--status"]) == 0
    assert capsys.readouterr().out.endswith("8 runs: 8 done, 0 running, 0 left\n")


def test_a_longer_run_or_a_script_of_the_same_name_is_not_taken_for_a_contenders(tuner, capsys):
    made_up_log(1000, seed=100), made_up_log(1000, seed=101)
    assert tuner("--steps 500") == 2 and "past its --steps" in capsys.readouterr().err
    Path("new").mkdir()
    Path("new/mine.py").write_text(SCRIPT)
    assert tuner("mine.py\nnew/mine.py --method new") == 2 and not tuner.trained
    assert "rename one" in capsys.readouterr().err


def test_a_dry_run_gives_a_queue_with_integers_and_text_as_they_are_meant(tuner, capsys):
    text = f"mine.py --layers=1:2 --split '80:20' --method 'a|b'\n{TINY} --wd 1:4"
    assert tuner(text, "--trials 8 --searches 1 --dry_run") == 0 and not tuner.trained
    jobs, problems = parse_queue(capsys.readouterr().out, Path("due.txt"), None)
    assert not problems and {job.log_dir for job in jobs} == {Path("logs").resolve()}
    found = {(x.config["layers"], x.config["split"], x.config["method"]) for x in jobs[:8]}
    assert found == {(1, "80:20", "a|b"), (2, "80:20", "a|b")}
    assert len({job.config["wd"] for job in jobs[8:]}) == 8


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("mine.py --lr 0.1:0.01", "with LOW smaller"),
        ("mine.py --lr 0.1:", "cannot be `0.1:`"),
        ("mine.py --lr 1:2 --lr 3:4", "two ranges"),
        ("mine.py --layers 1.5:4", "cannot be `1.5`"),
        ("mine.py --split 20:80", "quote it"),
        ("mine.py --act relu|sliu|tanh", "cannot be `sliu`"),
        ("mine.py --act relu|", "empty choice"),
        ("mine.py --lr 0.1|1e-1", "repeats a choice"),
        ("mine.py --rate 1:2", "not a flag"),
        ("mine.py --lr 1:2 --seed {0..2}", "remove --seed"),
        ("--train_frac 0.5:2", "--train_frac"),
        ("--steps 100:200", "no new run"),
        ("--steps {100,200}", "other --steps"),
    ],
)
def test_a_bad_range_is_refused_by_line_before_anything_trains(tuner, line, said, capsys):
    assert tuner(f"{LINE}\n# a comment\n{line}") == 2
    error = capsys.readouterr().err
    assert "race.txt, line 3: " in error and said in error
    assert not tuner.trained and not Path("logs").exists()


def test_a_damaged_proposal_is_named(tuner, capsys):
    assert tuner(LINE, "--dry_run") == 0
    Path("logs/proposals.txt").write_text("\n".join(proposals()[:2] + ["mine.py --lr"]))
    assert tuner(LINE) == 2 and "proposals.txt, line 3 " in capsys.readouterr().err


def test_a_tuning_of_version_0_3_opens_and_its_command_works(tuner, capsys):
    shutil.copytree(ROOT / "tests/format_1/0.3/tuning", ".", dirs_exist_ok=True)
    then, logs = tuner.table, {path: path.read_bytes() for path in Path("logs").glob("*.csv")}
    flags = "--log_dir logs --where seed=100,101 --versus method=old --within"
    assert fig_sweep.main(flags.split()) == 0
    assert f"{then['effect'][1]:.3g} [{then['low'][1]:.3g}, " in capsys.readouterr().out
    queue = Path("race.txt").read_text()
    assert (
        tuner(queue, "--trials 2 --report_only") == 2 and "fig_sweep.py" in capsys.readouterr().err
    )
    assert tuner(queue, "--trials 2") == 0 and tuner.table["verdict"][1] == "faster"
    assert (
        set(then.columns) <= set(tuner.table.columns) and Path("logs/reports/old/tune.csv").exists()
    )
    assert all(path.read_bytes() == content for path, content in logs.items())


def test_killed_at_random_moments_it_ends_with_an_unbroken_studys_table(tuner):
    queue, flags = "mine.py --lr 1e-3:5e-2 --layers 2|5", "--trials 10 --searches 2"
    assert tuner(queue, flags) == 0
    command = [sys.executable, ROOT / "tune.py", "race.txt", *flags.split(), "--seeds", "2"]
    command += ["--log_dir", "killed"]
    rng = random.Random(0)
    for runs in (rng.randrange(1, 12), rng.randrange(16, 19)):  # in the first round, and the second
        process = subprocess.Popen(command, start_new_session=True)
        wait_for(lambda runs=runs: len(list(Path("killed").glob("*.out"))) >= runs)
        time.sleep(rng.random() / 10)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    subprocess.run([*command, "--jobs", "3"], check=True)
    for name in ("tune.csv", "tune_searches.csv"):
        assert Path("killed/reports", name).read_text() == Path("logs/reports", name).read_text()
    assert tuner.table["failed"][0] > 0
