"""A change to a file that a run read is an edit, unless a run of its study made the change."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import textwrap
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, TINY_NGPT, forget_what_was_opened, stop_at

import clamp_gen
import ngpt_train
from normlab import read_runs
from normlab.runs import standing
from normlab.runs.provenance import code
from normlab.runs.provenance.observing import activity, sights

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
    settings = normlab.parse_flags(normlab.RunSettings, argv)
    status = normlab.execute(settings, train)
{after}
    return status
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
        # Only a fork can be given a lambda. test_loaders.py has the other ways to start a worker.
        "(value,) = torch.utils.data.DataLoader(\n"
        f"    [0], num_workers=1, collate_fn=lambda _: {READ}, multiprocessing_context='fork'\n)",
    ),
}


@pytest.fixture
def script(monkeypatch):
    """Writes one, and returns a `main` that runs it as a new process would."""
    Path("more").mkdir()
    Path("more/number.py").write_text("value = 1")
    monkeypatch.syspath_prepend(Path.cwd())

    def main(argv=()):
        forget_what_was_opened()
        before = list(sys.path)
        try:
            return runpy.run_path("mine.py")["main"](["--steps", "6", *argv])
        finally:
            sys.path[:] = before
            for name in ("number", "more", "more.number", "tool", "tool.core"):
                sys.modules.pop(name, None)

    def write(before="", inside="", each_step="", after=""):
        source = SCRIPT.format(
            before=before,
            inside=textwrap.indent(inside, " " * 4),
            each_step=textwrap.indent(each_step, " " * 8),
            after=textwrap.indent(after, " " * 4),
        )
        Path("mine.py").write_text(source)
        return main

    return write


@pytest.fixture
def editor(monkeypatch):
    """Gives a script `sys.edit(path, text)`, which stands for the user's editor in mid-run."""
    source = "import sys\nfor line in sys.stdin:\n"
    source += "    path, text = eval(line)\n    print(open(path, 'w').write(text), flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as process:

        def edit(path, text):
            time.sleep(0.02)  # files are stamped by a coarser clock
            print(repr((path, text)), file=process.stdin, flush=True)
            process.stdout.readline()

        monkeypatch.setattr(sys, "edit", edit, raising=False)
        yield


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


@pytest.mark.parametrize("name", ["more/number.py", "number.txt"])
@pytest.mark.parametrize("when", ["before", "inside", "each_step"])
def test_a_file_that_is_edited_just_after_it_was_read_is_not_taken_for_the_new_one(
    name, when, script, editor, capsys
):
    Path(name).write_text("value = 1")
    reading = f"os.system('true')\nvalue = len(open('{name}').read())"
    main = script(**{when: f"{reading}\nsys.edit('{name}', 'value = 22')"})
    assert main() == 0 and list(inputs_of()) == [name]
    assert main() == 2 and f"see {name}" in capsys.readouterr().err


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
    for number in range(activity.MOST_FILES * 2):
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
    monkeypatch.setattr(sights, "LARGE_BYTES", 99)
    torch.save(torch.ones(99), "data.pt")
    time.sleep(0.02)
    main = script("value = torch.load('data.pt').sum()")
    assert main() == 0 and list(inputs_of()) == ["data.pt"]
    monkeypatch.delattr("hashlib.file_digest")
    assert main() == main(["--seed", 1]) == 0 and inputs_of("seed1*") == inputs_of()


def assert_is_an_edit(main, name, text, capsys):
    """Run 0 has read this file. It is then refused, and kept apart from a later run."""
    Path(name).write_text(text)
    capsys.readouterr()
    assert main() == 2 and name in capsys.readouterr().err
    assert main(["--seed", 9]) == 0 and main() == 2
    codes = read_runs().set_index("seed")["code"]
    assert codes[0] != codes[9]


def assert_is_one_study(main, seeds):
    assert [main(["--seed", seed]) for seed in seeds] == [0] * len(seeds)
    assert read_runs()["code"].nunique() == 1


@pytest.mark.parametrize("where", ["before", "inside"])
def test_tokens_that_are_mapped_for_reading_and_writing_are_an_input(where, script, capsys):
    Path("tokens.bin").write_text("abc")
    main = script(**{where: "value = numpy.memmap('tokens.bin').sum()"})
    assert_is_one_study(main, [0, 1, 0])
    assert_is_an_edit(main, "tokens.bin", "abd", capsys)


def test_an_input_that_is_touched_while_its_run_is_stopped_stays_an_input(script, capsys):
    np.arange(3).tofile("data.bin")
    main = script(inside="value = len(open('data.bin', 'rb').read())")
    stop_at(4, main, "")
    time.sleep(0.02)
    Path("data.bin").write_bytes(Path("data.bin").read_bytes())
    assert main() == 0 and "going on" in capsys.readouterr().out
    assert_is_an_edit(main, "data.bin", "other", capsys)


def test_a_folder_whose_name_looks_like_a_packages_holds_inputs(script, capsys):
    Path("class-info").mkdir()
    Path("class-info/a.bin").write_text("1")
    main = script(inside="value = len(open('class-info/a.bin').read())")
    assert main() == 0
    assert_is_an_edit(main, "class-info/a.bin", "22", capsys)


@pytest.mark.parametrize("data_moves_too", [False, True])
def test_an_absolute_path_is_followed_after_the_project_has_moved(
    data_moves_too, script, tmp_path, capsys
):
    Path("top/project").mkdir(parents=True)
    Path("deeper").mkdir()
    data = tmp_path / ("top/data.txt" if data_moves_too else "data.txt")
    data.write_text("1")
    os.chdir("top/project")
    path = "Path.cwd().parent / 'data.txt'" if data_moves_too else repr(str(data))
    main = script(inside=f"value = len(open({path}).read())")
    assert main() == 0
    (tmp_path / "top").rename(tmp_path / "deeper/top")
    assert_is_one_study(main, [0, 1])
    (Path("../data.txt") if data_moves_too else data).write_text("22")
    assert main() == main(["--seed", 1]) == 2 and "data.txt" in capsys.readouterr().err
    assert main(["--seed", 2]) == 0
    first, second, third = read_runs()["code"]
    assert first == second != third


LOAD = "shared = json.load(open('shared.json')); value = 1"
SAVE = "Path('shared.json').write_text(json.dumps([*shared, settings.seed]))"
# Ways in which runs change a file that they also read.
SHARING = {
    "the best so far": {"inside": f"{LOAD}\nif settings.seed % 2: {SAVE}"},
    "results around execute": {"before": LOAD, "after": SAVE},
    "results held open": {
        "before": "file = open('shared.json', 'r+'); shared = json.load(file); value = 1",
        "after": "file.seek(0); json.dump([*shared, settings.seed], file); file.close()",
    },
    "a cache": {"each_step": f"{LOAD}\nif step == 3 and settings.seed not in shared: {SAVE}"},
    "a cache at the top": {"before": f"{LOAD}\n{SAVE.replace('settings.seed', '0')}"},
    "under a lock": {
        "inside": f"{LOAD}\nwith open('shared.lock', 'a+') as lock: lock.truncate(0); {SAVE}"
    },
    "a rename": {
        "inside": f"{LOAD}\n{SAVE.replace('shared.json', 'new')}\nos.replace('new', 'shared.json')"
    },
    "a program, first": {"inside": f"os.system(f'echo [{{settings.seed}}] > shared.json')\n{LOAD}"},
    "a program, later": {"inside": f"{LOAD}\nos.system(f'echo [{{settings.seed}}] > shared.json')"},
    "subprocess": {
        "inside": f"{LOAD}\nimport subprocess\n"
        "subprocess.check_output(f'sleep 0.03; echo [{settings.seed}] > shared.json', shell=True)"
    },
}


@pytest.mark.parametrize("way", SHARING)
def test_a_change_by_a_run_is_no_edit_and_one_between_two_runs_is(way, script, capsys):
    Path("shared.json").write_text("[]")
    main = script(**SHARING[way])
    assert_is_one_study(main, [0, 1, 2, 0, 1])
    assert json.loads(Path("shared.json").read_text()) and not list(Path("logs/code").glob("*.tmp"))
    assert_is_an_edit(main, "shared.json", "[77]", capsys)


def test_weights_that_each_run_loads_and_saves_are_shared_too(script):
    torch.save(torch.zeros(()), "best.pt")
    main = script(inside="value = torch.load('best.pt')\ntorch.save(value + 1, 'best.pt')")
    assert_is_one_study(main, [0, 1, 0])
    torch.save(torch.zeros(()) + 7, "best.pt")
    assert main() == 2


def test_an_edit_to_a_shared_file_can_be_undone_or_vouched_for(script):
    Path("shared.json").write_text("[]")
    main = script(**SHARING["the best so far"])
    assert_is_one_study(main, [0, 1])
    Path("shared.json").write_text("[]")  # as it was before the runs
    assert main() == 2 and main(["--seed", 2]) == 0
    Path("shared.json").write_text("[1]")
    assert main() == 0 and main(["--seed", 2]) == 2
    assert main(["--seed", 3, "--same_code"]) == 0
    assert_is_one_study(main, [0, 1, 2, 3])


def test_a_change_by_the_runs_of_another_folder_is_an_edit(script):
    Path("shared.json").write_text("[]")
    main = script(**SHARING["the best so far"])
    assert main() == main(["--seed", 1, "--log_dir", "other"]) == 0 and main() == 2


def test_an_output_that_is_read_back_is_no_input_in_any_folder(script):
    main = script(inside="torch.save(settings.seed, 'best.pt')\nvalue = torch.load('best.pt')")
    assert main() == main(["--seed", 1, "--log_dir", "other"]) == 0
    assert_is_one_study(main, [0, 2, 0])
    assert read_runs("logs", "other")["code"].nunique() == 1


def test_an_output_becomes_an_input_once_a_run_takes_it_as_a_cache(script):
    filling = "if not os.path.exists('cache'): Path('cache').write_text('1')"
    main = script(inside=f"{filling}\nvalue = int(Path('cache').read_text())")
    assert main() == 0
    Path("cache").write_text("2")
    assert main(["--seed", 1]) == 0 and main() == 2
    assert read_runs()["code"].nunique() == 2


@pytest.mark.parametrize("where", ["before", "inside"])
def test_runs_fill_a_cache_of_many_files_without_hiding_an_edit(where, script, monkeypatch):
    monkeypatch.setattr(activity, "MOST_FILES", 5)
    Path("cache").mkdir()
    filling = """
for number in range(len(os.listdir("cache")) + 7):
    if not (path := Path(f"cache/{number}.txt")).exists():
        path.write_text("1")
    value = int(path.read_text())"""
    main = script(**{where: filling})
    assert_is_one_study(main, [0, 1, 2, 0])
    assert list(inputs_of()) == ["cache/**/*.txt"]
    time.sleep(0.02)  # files are stamped by a coarser clock
    Path("cache/3.txt").write_text("22")
    time.sleep(0.05)
    assert main() == 2


def test_the_logs_and_records_of_other_runs_change_without_an_edit(script, capsys):
    main = script(inside="value = 1; [x.read_bytes() for x in Path('logs').glob('*.[cj]s*')]")
    stop_at(4, main, "--seed 1")
    stop_at(15, clamp_gen.main, f"{TINY} --steps 30")
    assert main() == 0 and len(inputs_of()) == 4
    assert main(["--seed", 1]) == clamp_gen.main(f"{TINY} --steps 30".split()) == 0
    assert main() == main(["--seed", 1, "--force"]) == main() == 0
    assert read_runs().query("script == 'mine.py'")["code"].nunique() == 1
    log = Path("logs/seed1_steps6_mine.csv")
    log.write_text(log.read_text().replace("\n1,", "\n1,9"))
    assert main() == 2 and log.name in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_what_a_killed_run_wrote_is_no_edit_and_a_later_change_is(script, monkeypatch):
    Path("shared.json").write_text("[]")
    killing = f"if step == 2 and settings.seed == 1: {SAVE}; os.kill(os.getpid(), 9)"
    main = script(inside=LOAD, each_step=killing)
    assert main() == 0
    if (child := os.fork()) == 0:
        try:
            main(["--seed", 1])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
    assert Path("shared.json").read_text() == "[1]" and main() == 0
    time.sleep(0.1)
    monkeypatch.setattr("normlab.runs.provenance.claims._LAST_WRITE_SECONDS", 0.05)
    assert main(["--seed", 2]) == main() == 0 and not list(Path("logs/code").glob("*.tmp"))
    Path("shared.json").write_text("[77]")
    assert main() == 2


def test_an_edit_in_mid_run_is_seen_though_the_run_then_writes_to_the_file(script, editor):
    Path("shared.json").write_text("[]")
    main = script(
        inside=LOAD, each_step=f"if step == 2: sys.edit('shared.json', '[77]'); {LOAD}; {SAVE}"
    )
    assert main() == 0 and main() == 2


def test_a_damaged_ledger_is_named(script, capsys):
    main = script(f"value = {READ}")
    assert main() == 0
    Path("logs/code/inputs.json").write_text('{"mine.py": {"folder": "..", "files": {"a": 1}}}')
    assert main() == 2 and "inputs.json is damaged" in capsys.readouterr().err
    Path("logs/code/inputs.json").unlink()
    assert main() == 0


def install_tool(release):
    """Lay out `libs` as `pip install --target libs tool` does."""
    shutil.rmtree("libs", ignore_errors=True)
    files = {
        "tool/__init__.py": "from tool.core import value",
        "tool/core.py": f"value = len(open(__file__[:-2] + 'txt').read()) + {release}",
        "tool/core.txt": str(release),
        f"tool-{release}.dist-info/METADATA": f"Name: tool\nVersion: {release}",
    }
    record = f"tool-{release}.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    for name, text in files.items():
        Path("libs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("libs", name).write_text(text)


def test_an_upgrade_of_a_library_in_a_target_folder_is_no_edit(script, capsys):
    install_tool(1)
    Path("libs/number.py").write_text("more = 1")  # the user's own, beside it
    main = script("sys.path.insert(0, 'libs')\nfrom tool import value\nimport number")
    assert main() == 0 and inputs_of() == {}
    assert {path.name for path in Path("logs/code").rglob("*.py")} == {"mine.py", "number.py"}
    install_tool(2)
    Path("libs/number.py").write_text("more = 1")
    assert_is_one_study(main, [0, 1])
    Path("libs/number.py").write_text("more = 22")
    assert main() == 2 and "see number.py" in capsys.readouterr().err


def test_reads_outside_a_run_take_a_bounded_space_and_still_count(script):
    Path("data").mkdir()
    for number in range(2_000):
        Path(f"data/{number}.txt").write_text("1")
    forget_what_was_opened()
    tracemalloc.start()
    for number in range(2_000):
        with open(f"data/{number}.txt") as file:
            file.read()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2_000 * 20

    main = script("value = sum(int(open(f'data/{n}.txt').read()) for n in range(2_000))")
    assert main() == 0 and list(inputs_of()) == ["data/**/*.txt"]
    Path("data/1999.txt").write_text("22")
    assert main() == 2


def test_a_file_that_a_thread_pool_reads_at_import_is_an_input(script):
    Path("rate.txt").write_text("1")
    pool = "from concurrent.futures import ThreadPoolExecutor\n"
    main = script(
        pool + "(value,) = map(float, ThreadPoolExecutor().map(numpy.loadtxt, ['rate.txt']))"
    )
    assert main() == 0 and list(inputs_of()) == ["rate.txt"]


LEFT_OPEN = """
import normlab, atexit, os, sys
earlier = open("results.txt").read()
results = open("results.txt", "a")
atexit.register(lambda: results.write("at exit\\n"))

def train(settings, run):
    results.write("in the run\\n")

@normlab.command
def main(argv=None):
    settings = normlab.parse_flags(normlab.RunSettings)
    if settings.seed == 1:  # it changes a shared file, and is killed before it trains
        print("in the set-up", file=open("results.txt", "a"), flush=True)
        os._exit(9)
    return normlab.execute(settings, train)

sys.exit(main())
"""


def test_what_a_script_writes_long_before_its_run_or_as_it_exits_is_no_edit():
    Path("mine.py").write_text(LEFT_OPEN)
    Path("results.txt").write_text("first\n")
    for seed, status in ((0, 0), (1, 9)):
        assert subprocess.run([sys.executable, "mine.py", f"--seed={seed}"]).returncode == status
        (log,) = Path("logs").glob("*.csv")
        today = code.on_disk(Path("mine.py").resolve(), "own")
        assert standing.inspect(log, today)[0] == "finished"
    assert Path("results.txt").read_text() == "first\nin the run\nat exit\nin the set-up\n"
    assert not list(Path("logs/code").glob("claims*"))[1:]  # only the killed process leaves any
