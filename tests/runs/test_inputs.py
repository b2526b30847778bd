"""A change to any file that a run has read is an edit."""

import json
import os
import runpy
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from conftest import TINY, TINY_NGPT, stop_at

import clamp_gen
import ngpt_train
from normlab import read_runs
from normlab.runs.provenance import inputs
from normlab.support import sources

SCRIPT = """
import normlab
import importlib, importlib.util, json, os, runpy, sys, tomllib, numpy, torch
from pathlib import Path
{before}
def train(settings, run):
{inside}
    for step in run.steps():
{each_step}
        run.log(loss=value)

@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(normlab.RunSettings, argv), train)
"""
READ = "float(Path('more/number.py').read_text()[8:])"
READERS = {
    "at import": (f"value = {READ}", ""),
    "toml": ("", "value = tomllib.load(open('more/number.py', 'rb'))['value']"),
    "run_path": ("", "value = runpy.run_path('more/number.py')['value']"),
    "exec": ("exec(open('more/number.py').read())", ""),
    "spec": (
        "spec = importlib.util.spec_from_file_location('number', 'more/number.py')\n"
        "spec.loader.exec_module(module := importlib.util.module_from_spec(spec))",
        "value = module.value",
    ),
    "path": ("", "sys.path.insert(0, 'more')\nfrom number import value"),
    "computed": ("", "value = importlib.import_module('more.' + 'number').value"),
    "worker": (
        "",
        f"(value,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: {READ})",
    ),
}


@pytest.fixture
def script(monkeypatch):
    """Writes one, and returns a `main` that runs it as a new process would."""
    Path("more").mkdir()
    Path("more/number.py").write_text("value = 1")
    monkeypatch.syspath_prepend(Path.cwd())

    def main(argv=()):
        sources.reads.clear()
        before = list(sys.path)
        try:
            return runpy.run_path("mine.py")["main"](["--steps", "6", *argv])
        finally:
            sys.path[:] = before
            for name in ("number", "more", "more.number"):
                sys.modules.pop(name, None)

    def write(before="", inside="", each_step=""):
        inside, each_step = textwrap.indent(inside, " " * 4), textwrap.indent(each_step, " " * 8)
        Path("mine.py").write_text(SCRIPT.format(before=before, inside=inside, each_step=each_step))
        return main

    return write


def inputs_of(pattern="seed0*"):
    return json.loads(next(Path("logs").glob(f"{pattern}.json")).read_text())["inputs"]


@pytest.mark.parametrize("reader", READERS)
def test_an_edit_is_refused_and_kept_apart_however_the_file_is_read(reader, script, capsys):
    main = script(*READERS[reader])
    assert main() == main() == 0 and list(inputs_of()) == ["more/number.py"]
    Path("more/number.py").write_text("value = 100")
    assert main() == 2 and "more/number.py" in capsys.readouterr().err
    assert main(["--seed", 1]) == main(["--seed", 2]) == 0
    assert read_runs().groupby("code")["final_loss"].mean().sort_values().tolist() == [1, 100]


def test_same_code_joins_an_input_and_not_an_earlier_idea(script):
    Path("rate.json").write_text("1")
    assert script("value = 100")() == 0
    main = script("value = json.load(open('rate.json'))")
    assert main(["--seed", 1]) == 0
    Path("rate.json").write_text("1.0")
    assert main(["--seed", 1]) == 2
    for flags in ("--seed 2 --same_code", "--seed 3 --same_code", "--seed 1"):
        assert main(flags.split()) == 0
    assert read_runs().groupby("code")["final_loss"].mean().sort_values().tolist() == [1, 100]


def test_runs_that_read_different_files_are_one_study_and_an_absent_file_is_no_edit(script):
    main = script(inside="value = float(Path(f'{settings.seed}.txt').read_text())")
    for seed in "01":
        Path(f"{seed}.txt").write_text(seed)
        assert main(["--seed", seed]) == 0
    Path("0.txt").unlink()
    assert main() == 0 and read_runs()["code"].nunique() == 1


def test_what_a_run_writes_is_no_input_even_after_a_resume(script, capsys):
    each_step = """
if step == 0:
    Path('notes.txt').write_text('1')
    torch.save(torch.ones(9), 'best.pt')
if step == 5:
    Path('.cache/x').read_text(), open('/etc/passwd').read(), open(numpy.__file__).read()
    open('notes.txt').read(), torch.load('best.pt')
    torch.save(torch.zeros(9), 'best.pt')"""
    Path(".cache").mkdir()
    Path(".cache/x").touch()
    main = script("value = 1", each_step=each_step)
    stop_at(4, main, "")
    assert main() == 0 and "going on" in capsys.readouterr().out and inputs_of() == {}


def test_a_file_that_is_edited_just_after_it_was_read_is_not_taken_for_the_new_one(script):
    editing = "import time; time.sleep(0.05); os.system('echo value = 2 > more/number.py')"
    assert script(f"value = {READ}\n{editing}")() == 0
    assert inputs_of()["more/number.py"].startswith("edited")


def test_our_trainers_have_no_inputs_and_their_weights_are_those_of_another_run(script):
    assert ngpt_train.main(f"{TINY_NGPT} --epochs 1 --log_dir logs".split()) == 0
    assert clamp_gen.main(f"{TINY} --steps 1".split()) == 0
    assert inputs_of("ngpt*") == inputs_of("none*") == {}
    (weights,) = Path("logs").glob("none*.pt")
    time.sleep(0.02)  # files are stamped by a coarser clock
    main = script(inside=f"value = normlab.load_weights('{weights}')[0].out.bias.sum()")
    assert main() == main() == 0
    assert clamp_gen.main(f"{TINY} --steps 2".split()) == 0 and main() == 2


def test_past_the_limit_a_listing_stands_for_a_folder(script):
    Path("data/0/code").mkdir(parents=True)
    Path(".elsewhere").mkdir()
    Path("data/6").symlink_to("../.elsewhere")
    for number in range(inputs.MOST_INPUTS * 2):
        (path := Path(f"data/{number % 7}/{number}.txt")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")
    Path("apart.txt").write_text("1")
    found = "import glob; found = ['apart.txt', *glob.glob('data/*/*.txt')]"
    main = script(found, "value = sum(int(x.read_text()) for x in map(Path, found))")
    assert main() == main() == 0 and list(inputs_of()) == ["apart.txt", "data/**/*.txt"]
    Path("data/6/6.txt").write_text("22")
    assert main() == 2


def test_a_file_that_an_earlier_run_of_the_process_has_cached_counts(script):
    script(f"import functools; read = functools.cache(lambda: {READ})", "value = read()")
    main = runpy.run_path("mine.py")["main"]
    assert main([]) == main(["--seed", 1]) == 0 and list(inputs_of("seed1*")) == ["more/number.py"]


def test_a_file_far_from_the_script_counts(script, monkeypatch):
    Path("a/b/c").mkdir(parents=True)
    monkeypatch.chdir("a/b/c")
    assert script("value = len(open('../../../more/number.py').read())")() == 0
    assert list(inputs_of()) == ["../../../more/number.py"]


def test_a_folder_of_ones_own_packages_is_no_library(script):
    Path("more").rename("my-packages")
    assert script("exec(open('my-packages/number.py').read())")() == 0
    assert list(inputs_of()) == ["my-packages/number.py"]


def test_a_large_input_is_hashed_once(script, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(".cache"))
    monkeypatch.setattr(inputs, "_LARGE_BYTES", 99)
    torch.save(torch.ones(99), "data.pt")
    time.sleep(0.02)
    main = script("value = torch.load('data.pt').sum()")
    assert main() == 0 and list(inputs_of()) == ["data.pt"]
    monkeypatch.delattr("hashlib.file_digest")
    assert main() == main(["--seed", 1]) == 0 and inputs_of("seed1*") == inputs_of()
