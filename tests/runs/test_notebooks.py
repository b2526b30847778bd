"""In a real IPython, an edit to anything that `train` can reach is seen, and no other is."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

from normlab.sweeps.job import job_environment

pytestmark = pytest.mark.xdist_group("notebooks")

# Each has a cell, in which 111 becomes 222, and what `train` logs.
EDITS = {
    "backward": (
        "class F(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: x + 0)\n"
        "    @staticmethod\n    def backward(ctx, g): return 111 * g",
        "torch.autograd.grad(F.apply(x := torch.ones((), requires_grad=True)), x)[0]",
    ),
    "property": ("class A:\n    @property\n    def n(self): return 111", "A().n"),
    "cached": ("@functools.cache\ndef cached(): return 111", "cached()"),
    "attribute": ("@dataclass\nclass B:\n    n: int = 111", "B().n"),
    "dict": ("table = {'a': lambda: 111}", "table['a']()"),
    "entry": ("config = {}\nconfig['n'] = 111", "config['n']"),
    "rebound": ("size = 111\nsize = size * 1", "size"),
    "earlier value": ("noise = 111\nlevel = noise * 2\nnoise = 5", "level"),
    "in place": ("X = torch.ones(())\nX.mul_(111)", "X"),
    "in a loop": ("rates = {'a': 1}\nfor k in rates: rates[k] *= 111", "rates['a']"),
    "comprehension": ("scale = 111\nsquares = [scale * scale for scale in range(3)]", "scale"),
    "over itself": ("row = [111]\ngrid = [row for row in row]", "grid[0]"),
    "timed": ("%%time\ndef timed(): return 111", "timed()"),
    "settings": (
        "@dataclass(frozen=True, kw_only=True)\n"
        "class Settings(normlab.RunSettings):\n    def n(self): return 111",
        "settings.n()",
    ),
    "module": ("%%writefile helper.py\ndef n(): return 111 + 1 - 1", "helper.n()"),
    "config": ("open('n.json', 'w').write('111'); read = json.load(open('n.json'))", "read"),
}
DRIVER = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell, found = InteractiveShell.instance(), {}
for name, cell in json.load(sys.stdin):
    result = shell.run_cell(cell, store_history=True)
    found.setdefault(name, []).append(str(result.error_in_exec or result.result))
json.dump(found, open("found.json", "w"))
"""


def start(folder, seed=0):
    return f"normlab.execute(Settings(log_dir='{folder}', seed={seed}), train)"


def cells():
    yield "", "def early(): return 1\nopen('helper.py', 'w').close()"
    yield "", "import normlab, functools, json, time, torch\nfrom dataclasses import dataclass"
    yield "", "%load_ext autoreload\n%autoreload 2\nimport helper\nSettings = normlab.RunSettings"
    yield "", "def train(settings, run):\n    run.log(loss=early() + 1)"
    yield "release", start("released")
    yield "release", start("released").replace("seed=", "same_code=True, seed=")
    yield "", "def early(): return 2"
    yield "release", start("released")
    for name, (cell, value) in EDITS.items():
        yield "", f"def train(settings, run):\n    loss = {value}\n    run.log(loss=loss)"
        yield "", cell
        yield name, start(name)
        yield "", "loss = run = 5\ndef unused(): pass"
        yield "", cell if name == "module" else f"{cell}  # again"
        yield name, start(name)
        yield "", cell.replace("111", "2222")
        yield name, start(name)
    yield "", "def helps(): return 1\ndef train(settings, run): run.log(loss=helps())"
    yield "failed", start("failed")
    yield "", "1 / 0\ndef helps(): return 2"
    yield "failed", start("failed")
    yield "", "open('k.json', 'w').write('1')"
    yield "", "k = json.load(open('k.json'))\ndef train(settings, run): run.log(loss=k)"
    yield "", "open('other.csv', 'w').write('1'); open('other.csv').read()"
    yield "file", start("file")
    yield "", "open('other.csv', 'w').write('2')"
    yield "file", start("file")
    yield "", "open('k.json', 'w').write('2')"
    yield "file", start("file")
    yield "", "n = 3\nZ = torch.ones(n)\ndef train(settings, run): run.log(loss=Z.sum())"
    for cell in ("Z = Z / 255", "for n in (1, 2): pass", "Z = Z / 255"):
        yield "", cell
        yield "repeated", start("repeated")
    yield "", "import clamp_gen"
    for seed in range(2):
        yield "", f"tiny = normlab.ClampSettings(p=5, steps=1, engine='plain', seed={seed})"
        yield "", "clamp_gen.train(tiny, measure=lambda model: {'modulus': tiny.p})"
    yield "seeds", "normlab.read_runs()['code'].value_counts().tolist()"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    shutil.copytree(ROOT / "tests/format_1/0.2/notebook", folder / "released")
    env = job_environment() | {"IPYTHONDIR": str(folder / ".ipython")}
    given = json.dumps(list(cells())).encode()
    subprocess.run([sys.executable, "-c", DRIVER], input=given, cwd=folder, env=env, check=True)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", [*EDITS, "file", "repeated"])
def test_an_edit_is_refused_and_other_cells_are_none(name, found):
    first, again, edited = found[name]
    what = "an input" if name in ("config", "file") else "the code"
    assert first == again == "0" and f"{what} has changed" in edited


def test_a_statement_that_never_ran_is_no_edit(found):
    assert found["failed"] == ["0", "0"]


def test_settings_that_a_hook_names_are_no_part_of_the_code(found):
    assert found["seeds"] == ["[2]"]


def test_a_run_of_version_0_2_which_kept_no_values_is_skipped_after_same_code(found):
    unvouched, vouched, edited = found["release"]
    assert vouched == "0" and "code has changed" in unvouched and "code has changed" in edited
