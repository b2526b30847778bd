import random
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from conftest import ROOT

from normlab.support.cli import UserError
from normlab.support.disk import read_text
from normlab.sweeps.queue import parse_queue

CLEAN = "# a title\n--clamp total --norm {79,82} --eps 1e-16 --seed {0..1}\n--d_hid 128\n"
TAGS = [f"total{n}_lr0.001_T1_seed{s}_wd0_eps1e-16" for n in (79, 82) for s in (0, 1)]
TAGS += ["none0_lr0.001_T1_seed0_wd1_h128"]


def parse(text, log_dir=None):
    Path("queue.txt").write_bytes(text.encode())
    return parse_queue(read_text(Path("queue.txt")), Path("queue.txt"), log_dir)


HABITS = [
    lambda text: text.replace("--d_hid", "--d-hid"),
    lambda text: text.replace("1e-16", "'1e-16'"),
    lambda text: text.replace("--norm ", "--norm="),
    lambda text: text.replace("79,", "79, "),
    lambda text: text.replace("{", "{ ").replace("}", " }"),
    lambda text: text.replace("128", "128  # it's {wide} \\"),
    lambda text: text.replace(" --eps", " \\\n    --eps"),
    lambda text: text.replace(" --seed", " \\\n# the seeds\n --seed"),
    lambda text: text.replace("--seed", "—seed").replace("--clamp", "–clamp"),
    lambda text: text.replace("e-16 ", "e−16 "),
    lambda text: text.replace("total", "“total”").replace("..", "…"),
    lambda text: text.replace("l ", "l\t"),
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: text.replace("}\n", "}\n\n  \n"),
    str.rstrip,
    lambda text: "\ufeff" + text,
]


def test_ordinary_queues_read_like_the_clean_one():
    rng = random.Random(0)
    for _ in range(200):
        text = CLEAN
        for habit in HABITS:
            text = habit(text) if rng.random() < 0.3 else text
        jobs, problems = parse(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])))
        assert ([job.name for job in jobs], problems) == (TAGS, []), text


@pytest.mark.parametrize(
    "script",
    [
        *(
            "clamp_gen.py",
            "./clamp_gen.py",
            "clamp_gen",
            "python clamp_gen.py",
            "python -m clamp_gen",
        ),
        *("python3.11 -u clamp_gen.py", ".venv/bin/python clamp_gen.py", "uv run clamp_gen.py"),
        f"'{ROOT}/clamp_gen.py'",
    ],
)
def test_ways_to_name_the_script(script):
    assert [job.name for job in parse(f"{script} --d_hid 128")[0]] == TAGS[-1:]


def test_the_committed_queue_holds_the_original_runs():
    jobs, problems = parse(read_text(ROOT / "width_queue.txt"))
    settings = [SimpleNamespace(**job.config) for job in jobs]
    ours = {(s.d_hid, s.d_emb, s.norm, f"{s.eps:g}", s.seed): s.steps for s in settings}
    original = pd.read_csv(ROOT / "normlab/studies/clamp/original/width_runs.csv")
    assert not problems and len(original) == 144
    for run in original.itertuples():
        assert ours[run.d_hid, run.d_emb, run.N, f"{run.eps:g}", run.seed] >= run.T
        assert ours[run.d_hid, run.d_emb, None, "1e-08", 0] == 8000


def test_lines_that_mean_the_same_are_one_run_with_the_larger_budget():
    lines = [
        "--seed 1 --steps 5",
        "--steps 9 --eps 0.00000001 --seed 1 --wd 1",
        "--seed=1 --steps 7 --log_dir ./logs/",
    ]
    assert [job.steps for job in parse("\n".join(lines))[0]] == [9]
    assert len(parse("--log_dir {a,b}")[0]) == 2
    assert [job.log_dir for job in parse("--log_dir {a,b}", Path("c"))[0]] == [Path("c").resolve()]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--force", "--force"),
        ("--same_code", "give it to the worker"),
        ("--lr 0,01", "comma"),
        ("--lr {0,001, 0,01}", "comma"),
        ("--wd {0,1, 0,5}", "comma"),
        ("--steps {8,000}", "comma"),
        ("Variant A", "#"),
        ("--norm {1,2", "brace"),
        ("--log_dir 'a", "quote"),
        ("--clamp total --norm {0,-1}", "--norm"),
        ("absent.py --p 5", "absent.py"),
        ("--p 5; touch x", "touch"),
        ("--p $(whoami)", "$(whoami)"),
        ("--help", "--help"),
        ("--p 5 --", "--"),
        ("--seed", "--seed"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_stand(line, cause):
    jobs, (problem,) = parse(f"--p 5 \\\n --seed 1\n{line}\n--p 7")
    assert len(jobs) == 2 and "line 3" in problem and cause in problem


def test_quoted_text_stays_as_it_is():
    name = "it's #1 {a, b} — $(x); `y`"
    (job,), _ = parse(f'--log_dir "{name}" # no more')
    assert job.log_dir.name == name
    assert parse("--log_dir a#b")[0][0].log_dir.name == "a#b"
    jobs, _ = parse("--log_dir ~/a\n--log_dir='~/a'")
    assert [job.log_dir for job in jobs] == [Path.home().resolve() / "a", Path("~/a").resolve()]


def test_braces_may_hold_several_flags_and_other_braces():
    jobs, _ = parse(r"""{--lr {1, 2} --wd 1, --lr 3 --wd 3} --log_dir {'é,\{',"b\"}"}""")
    found = [(job.config["lr"], job.config["wd"], job.log_dir.name) for job in jobs]
    assert found == [(*one, name) for one in [(1, 1), (2, 1), (3, 3)] for name in ("é,\\{", 'b"}')]


def test_an_edited_copy_is_not_taken_for_the_trainer():
    Path("mine").mkdir()
    Path("mine/clamp_gen.py").touch()
    jobs, _ = parse("mine/clamp_gen.py --new {1,2,1}", Path("out"))
    assert [job.args for job in jobs] == [("--new", n, "--log_dir=out") for n in "12"]
    assert parse("mine/clamp_gen.py --log_dir own")[0][0].console.parent == Path("own").resolve()
    assert jobs[0].script == Path("mine/clamp_gen.py").resolve()


@pytest.mark.parametrize(
    "text", ["--seed {0..9999999999}", "--p {1..999} " * 9, "--seed {1..60000}\n" * 2]
)
def test_a_huge_queue_is_refused(text):
    with pytest.raises(UserError, match="100,000"):
        parse(text)


@pytest.mark.parametrize(
    "following", ["--p 11", "{--p=3,--p=5}", "ngpt_train.py --width 8", "python clamp_gen.py"]
)
def test_a_commented_out_ending_does_not_swallow_the_next_line(following):
    jobs, (problem,) = parse(f"--p 7 \\\n#  --seed 1\n{following}\n")
    assert not jobs and "line 1" in problem and "remove the backslash" in problem


def test_a_line_with_one_bad_expansion_schedules_nothing():
    jobs, problems = parse("--clamp total --norm {79,5;82,5}")
    assert not jobs and len(problems) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_two_lines_for_one_run_keep_what_either_asks_for(order):
    lines = ["--steps 900", "--save_every 100 --steps 500", "--save_every 50 --threads 2"]
    (job,), problems = parse("\n".join(lines[::order]))
    settings = SimpleNamespace(**parse(" ".join(job.args))[0][0].config)
    assert (settings.steps, settings.save_every, settings.threads, problems) == (12_000, 50, 2, [])
    (problem,) = parse("--engine {fast,plain}")[1]
    assert "two values of --engine" in problem
