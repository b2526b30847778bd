"""After an edit, a run is never skipped, continued or averaged with newer ones."""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, TINY, TINY_NGPT, edit_record, edited_main, made_up_log, snapshot, stop_at

import clamp_gen
import fig_sweep
import knee_find
import ngpt_train
import normlab
import width_summarize
from examples import own_task
from normlab import read_runs
from normlab.runs.provenance import code, edits, versions
from normlab.runs.provenance.syntax import meaning_hash
from normlab.support.cli import UserError
from normlab.sweeps import worker

CLAMP = f"{TINY} --clamp total --norm 9 --steps 40"
SCRIPT = """
import sys
from dataclasses import dataclass
import normlab

@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    steps: int = 9

def train(settings, run):
    for step in run.steps():
        # early
        from parts.task import value
        run.log(loss=value + 0)

@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)

if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.fixture
def mine(monkeypatch):
    """Runs train.py as a new process would. It imports two modules, late and in a function."""
    Path("parts").mkdir()
    Path("parts/task.py").write_text("from .base import one\nvalue = one")
    Path("parts/base.py").write_text("one = 1")
    Path("train.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)  # so that a stale .pyc would show

    def main(argv, script="train.py"):
        try:
            return runpy.run_path(script)["main"](argv)
        finally:
            for name in [name for name in sys.modules if name.startswith("parts")]:
                del sys.modules[name]

    return main


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def assert_refused(main, flags, capsys, *words):
    before, _ = snapshot(), capsys.readouterr()
    assert main(flags.split()) == 2
    error = capsys.readouterr().err
    assert all(word in error for word in ("--force", "--log_dir", *words)), error
    assert error.count("--log_dir") == 1 and snapshot() == before


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    ("file", "old", "new"), [("train.py", "+ 0", "+ 1"), ("parts/base.py", "1", "2")]
)
def test_an_edit_is_refused_and_kept_apart(mine, file, old, new, is_finished, capsys):
    assert mine(["--seed", 1]) == 0
    assert mine([]) == 0 if is_finished else not stop_at(4, mine, "")
    edit(file, old, new)
    assert_refused(mine, "", capsys, "code has changed", file, "--same_code")
    assert mine(["--force"]) == 0
    runs = read_runs()
    assert runs["final_loss"].tolist() == [2, 1] and runs["code"].nunique() == 2
    assert Path("logs/code", runs["code"][0], file).read_text() == Path(file).read_text()
    assert fig_sweep.main(["--y", "final_loss", "--x", "seed", "--out_dir", "out"]) == 0
    assert pd.read_csv("out/fig_sweep.csv")["code"].nunique() == 2


def test_comments_docstrings_and_formatting_are_no_edit(mine, capsys):
    stop_at(4, mine, "")
    edit(
        "train.py", "run.log(loss=value + 0)", '"""Why."""\n        run.log(\nloss=(value+0))  # x'
    )
    assert mine([]) == 0 and "going on from step 3" in capsys.readouterr().out


def test_the_hash_is_the_same_in_every_python():
    source = b'def f(a, /, *b, c=None):\n  "Doc."\n  return f"{a:>{c}}!", lambda: [x for x in b]'
    assert meaning_hash(source) == "edffcbbccd22b840"
    others = ["c=0", "c=False", "c=0.0", "c=''", "c=[]", "c=()", "c"]
    assert len({meaning_hash(source.replace(b"c=None", one.encode())) for one in others}) == 7


def test_the_field_that_python_3_15_adds_to_imports_changes_no_hash(monkeypatch):
    before = meaning_hash(b"import os")
    monkeypatch.setattr(ast.Import, "_fields", (*ast.Import._fields, "is_lazy"))
    for is_lazy in (0, 1):
        monkeypatch.setattr(ast.Import, "is_lazy", is_lazy, raising=False)
        assert (meaning_hash(b"import os #%d" % is_lazy) == before) == (not is_lazy)


def test_two_scripts_of_one_name_are_never_one(mine, capsys):
    Path("b").mkdir()
    Path("b/train.py").write_text(SCRIPT.replace("+ 0", "+ 5"))
    assert mine([]) == mine(["--seed", 1], "b/train.py") == 0
    assert_refused(lambda argv: mine(argv, "b/train.py"), "", capsys, "train.py")
    assert read_runs()["code"].nunique() == 2


def test_same_code_joins_just_the_latest_two_versions_and_only_once(mine, capsys):
    for seed in range(2):
        assert mine(["--seed", seed]) == 0
        edit("parts/base.py", "= ", "= 1 * ")
    capsys.readouterr()
    assert mine(["--seed", 2, "--same_code"]) == 0
    assert "-one = 1 * 1\n+one = 1 * 1 * 1" in capsys.readouterr().out
    assert mine(["--seed", 1, "--same_code"]) == mine(["--seed", 1]) == 0
    first, second, third = read_runs()["code"]
    assert first != second == third
    assert_refused(mine, "--same_code", capsys, "parts/base.py")


def test_same_code_joins_nothing_after_an_edit_that_changed_no_meaning(mine, capsys):
    assert mine([]) == 0
    edit("parts/base.py", "1", "100")
    assert mine(["--seed", 1]) == 0
    edit("train.py", "# early", "# a comment")
    assert mine(["--seed", 2, "--same_code"]) == mine(["--seed", 3, "--same_code"]) == 0
    assert read_runs().groupby("code")["final_loss"].mean().sort_values().tolist() == [1, 100]


def test_same_code_joins_the_nearest_version_under_the_latest_name(mine):
    assert mine([]) == 0
    edit("train.py", "+ 0", "+ 99")
    assert mine(["--seed", 1]) == 0
    edit("train.py", "+ 99", "+ 0")
    for seed in range(2, 6):
        edit("train.py", "# early", f"print({seed})\n        # early")
        assert mine(["--seed", seed, "--same_code"]) == 0
        first, idea, *later = read_runs()["code"]
        assert {first} == set(later) != {idea}
        assert Path("logs/code", first, "train.py").read_text() == Path("train.py").read_text()


def test_logs_without_records_are_kept_apart_from_those_with_them(capsys):
    made_up_log(1000, seed=0)
    made_up_log(9000, seed=1, record=False, folder="copied")
    assert read_runs("logs", "copied")["code"].tolist() == ["unedited", "unknown"]
    assert fig_sweep.main(["--log_dir", "logs", "copied", "--out_dir", "out"]) == 0
    assert len(pd.read_csv("out/fig_sweep.csv")) == 2 and "no record" in capsys.readouterr().err


def test_the_code_is_what_the_process_loaded(mine):
    edit("train.py", "# early", 'open("parts/base.py", "w").write("one = 77")')
    edit("train.py", "@normlab.command", 'open("train.py", "w").close()\n@normlab.command')
    source = Path("train.py").read_text()
    assert mine([]) == 0
    (run,) = read_runs().itertuples()
    assert Path("logs/code", run.code, "train.py").read_text() == source
    assert Path("logs/code", run.code, "parts/base.py").read_text() == f"one = {run.final_loss:.0f}"


@pytest.mark.parametrize("file", ["train.py", "parts/base.py"])
def test_an_edit_before_normlab_is_imported_is_not_taken_for_the_loaded_code(mine, file):
    meddling = "import parts.task, time; time.sleep(0.05)\n"
    meddling += f'open("{file}", "a").write("\\none = 5")\nimport normlab'
    edit("train.py", "import normlab", meddling)
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, env=env)
    assert done.returncode == 2 and f"{file} was edited before" in done.stderr


def test_the_worker_passes_on_a_warning_once_and_not_an_earlier_trys(capsys):
    Path("mine.py").write_text("import warnings; warnings.warn('eps is shrinking'); print('done')")
    Path("queue").write_text("mine.py {1,2}")
    assert worker.main(["queue"]) == 0
    assert capsys.readouterr().out.count(": eps is shrinking") == 1
    Path("mine.py").write_text("")
    assert worker.main(["queue"]) == 0 and "note from" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("main", "flags", "part"),
    [(clamp_gen.main, CLAMP, "relu"), (ngpt_train.main, f"{TINY_NGPT} --epochs 1", "gelu")],
)
def test_weights_do_not_open_in_a_model_that_computes_otherwise(main, flags, part, monkeypatch):
    assert main(flags.split()) == 0
    (path,) = Path("logs").rglob("*.weights.pt")
    model, _ = normlab.load_weights(path)
    monkeypatch.setattr(f"torch.nn.functional.{part}", lambda x: x.relu() ** 2)
    with pytest.raises(UserError, match="has been edited since"):
        normlab.load_weights(path)
    assert normlab.load_weights(path, model=model)[0] is model


def test_with_no_source_skipping_needs_same_code():
    source = "start = lambda **flags: execute(RunSettings(**flags), lambda _, run: run.log(loss=1))"
    exec(source, names := {"execute": normlab.execute, "RunSettings": normlab.RunSettings})
    assert names["start"]() == 0
    with pytest.raises(UserError, match="--same_code"):
        names["start"]()
    assert names["start"](same_code=True) == 0


def test_a_users_run_of_version_0_1_is_kept_apart_until_same_code():
    shutil.copytree(ROOT / "tests/format_1/0.1/stopped", "logs")
    flags = f"{TINY} --power 3 --steps 60".split()
    assert own_task.main(flags) == own_task.main([*flags, "--seed", 1]) == 0
    codes = read_runs().groupby("script")["code"].agg(list)
    assert codes["clamp_gen.py"] == codes["ngpt_train.py"] == ["unedited"]
    assert codes["own_task.py"][0] == "unknown" != codes["own_task.py"][1]
    assert own_task.main([*flags, "--same_code"]) == 0
    assert read_runs().query("power == 3")["code"].nunique() == 1


def test_an_edited_trainer_is_kept_apart_from_ours(capsys):
    assert clamp_gen.main(CLAMP.split()) == 0
    edited = edited_main("clamp_gen.py", ("manual_seed(settings.seed)", "manual_seed(7)"))
    assert_refused(edited, CLAMP, capsys, "clamp_gen.py")
    assert edited(f"{CLAMP} --seed 1".split()) == width_summarize.main([]) == 0
    assert len(pd.read_csv("results/width_knees.csv")) == 2


def test_an_edited_default_is_not_already_finished(capsys):
    assert clamp_gen.main(CLAMP.split()) == 0
    (record,) = Path("logs").glob("*.json")
    config = json.loads(record.read_text())["config"]
    edit_record(record, config=config | {"beta2": 0.99})  # as if that had been the default
    assert_refused(clamp_gen.main, CLAMP, capsys, "beta2")
    del config["beta2"]
    edit_record(record, config=config | {"threads": 4, "engine": "plain", "device": "cuda"})
    assert clamp_gen.main(CLAMP.split()) == 0
    assert "already finished" in capsys.readouterr().out


def test_an_unfinished_run_keeps_its_engine_unless_another_is_named(capsys):
    stop_at(15, clamp_gen.main, f"{CLAMP} --engine plain")
    stop_at(25, clamp_gen.main, CLAMP)
    assert read_runs()["engine"].item() == "plain" and "from step 1" in capsys.readouterr().out
    assert clamp_gen.main(f"{CLAMP} --engine fast".split()) == 0
    assert read_runs()["engine"].item() == "fast" and "starting again" in capsys.readouterr().out


def test_a_study_refuses_the_runs_of_other_code_but_reports_on_them(capsys):
    flags = f"{TINY} --steps 20 --predict_only".split()
    assert knee_find.main([*flags, "--dry_run"]) == 0
    edited = edited_main("clamp_gen.py", ("import sys", "import sys, os"))
    for line in capsys.readouterr().out.splitlines():
        assert edited(line.split()) == 0
    assert knee_find.main([*flags, "--dry_run"]) == 2
    assert re.search("code has changed.*another --log_dir", capsys.readouterr().err)
    assert knee_find.main([*flags, "--report_only"]) == 0
    assert knee_find.main([*flags, "--report_only", "--same_code"]) == 0
    assert (
        knee_find.main([*flags, "--dry_run"]) == 0 and "none" not in capsys.readouterr().out[-99:]
    )


def test_an_edited_model_is_the_one_that_trains_until_same_code():
    shutil.copytree(ROOT / "normlab", "normlab")
    shutil.copy(ROOT / "clamp_gen.py", ".")
    flags = [
        "--p",
        "13",
        "--d_hid",
        "16",
        "--d_emb",
        "8",
        "--clamp",
        "total",
        "--norm",
        "40",
        "--lr",
        "0.01",
        "--steps",
        "300",
    ]
    assert clamp_gen.main(flags) == 0
    edit("normlab/clamp/model.py", "F.relu", "F.relu6")
    script = f"""
import clamp_gen
from normlab.sweeps import worker
assert worker.main(["queue", "--status"]) == 2
for more in ("--seed 1", "--log_dir edited", "--seed 2 --same_code"):
    assert clamp_gen.main({flags} + more.split()) == 0
"""
    Path("queue").write_text(" ".join(flags))
    subprocess.run([sys.executable, "-c", script], check=True)
    ours, edited = read_runs(), read_runs("edited").iloc[0]
    assert ours["engine"].tolist() == ["fast", "plain", "fast"] and edited["engine"] == "plain"
    assert abs(edited["final_test_loss"] - ours["final_test_loss"][0]) > 3


def test_same_code_never_passes_an_edit_off_as_ours_by_the_way():
    edited = edited_main("clamp_gen.py", ("manual_seed(settings.seed)", "manual_seed(7)"))
    assert edited(CLAMP.split()) == edited(f"{CLAMP} --same_code".split()) == 0
    assert read_runs()["code"].item() != "unedited"
    assert edited(f"{CLAMP} --same_code --log_dir new".split()) == 0
    assert read_runs("new")["code"].item() == "unedited"


def test_code_that_is_unknown_does_not_vouch_for_an_edited_model(monkeypatch):
    shutil.copytree(ROOT / "tests/format_1/0.1/stopped", "logs")
    is_shipped = code.is_shipped
    monkeypatch.setattr(
        code, "is_shipped", lambda name, x: "model" not in name and is_shipped(name, x)
    )
    assert own_task.main(f"{TINY} --steps 1 --seed 5 --same_code".split()) == 0
    assert read_runs().query("seed == 5")["engine"].item() == "plain"


@pytest.mark.parametrize(("name", "value"), [("recipe", 0), ("experiment", "")])
def test_a_record_of_another_origin_is_refused_even_if_that_is_empty(name, value, capsys):
    edit_record(made_up_log(1000), **{name: value})
    assert_refused(clamp_gen.main, "", capsys, name)


def test_an_added_file_with_no_code_is_named_as_a_difference():
    before = code.Code("a.py", Path(), {"a.py": b"import tools.b", "tools/b.py": b"x = 1"}, {})
    after = code.Code("a.py", Path(), before.files | {"tools/__init__.py": b""}, {})
    versions.keep(Path("logs"), before)
    assert before.version != after.version
    assert list(edits.differences(Path("logs"), before.version, after)) == ["tools/__init__.py"]
