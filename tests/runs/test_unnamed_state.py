"""State that is not a part: a resume loses none in silence, and a sound loop gets no note."""

import random
import runpy
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import TINY, stop_at

import clamp_gen
import normlab
from examples import race
from normlab.runs import files

SCRIPT = """
import collections, dataclasses, datetime, functools, itertools, logging, random, time, types
import numpy as np, pandas as pd, torch, normlab
from tqdm import tqdm
{top}

def score(step):  # the best is that of step 4
    return 0.9 - abs(step - 4) / 64

def train(settings, run):
    parts = {{}}
{setup}
    for {head}:
{body}
        run.log(loss=1)
{end}

@normlab.command
def main(argv):
    return normlab.execute(normlab.parse_flags(normlab.RunSettings, argv), train)
"""
STEPS = 14


class Loop(NamedTuple):
    setup: str = ""
    body: str = ""
    end: str = ""
    top: str = ""
    head: str = "step in run.steps(**parts)"

    def write(self):
        setup, end = (textwrap.indent(text, " " * 4) for text in (self.setup, self.end))
        body = textwrap.indent(self.body, " " * 8)
        pieces = self._asdict() | {"setup": setup, "body": body, "end": end}
        Path("loop.py").write_text(SCRIPT.format(**pieces))


def main(argv):
    """With new globals and classes, as in a new process."""
    return runpy.run_path("loop.py")["main"](argv)


def log_in(folder):
    return next(Path(folder).glob("*.csv")).read_text()


def stop_and_resume(loop, step, capsys):
    """What was said before the stop and after it. The log must end as an unbroken run's."""
    loop.write()
    assert main(f"--steps {STEPS} --log_dir unbroken".split()) == 0
    capsys.readouterr()
    flags = f"--steps {STEPS} --log_dir stopped"
    stop_at(step, main, flags)
    before = capsys.readouterr().out
    status = main(flags.split())
    if status == files.TRY_AGAIN:
        status = main(flags.split())
    assert status == 0 and log_in("stopped") == log_in("unbroken")
    return before, capsys.readouterr().out


# Each kind of state has its first value, a statement that changes X, and a number that shows it.
KINDS = {
    "float": ("0.0", "X = max(X, score(step))", "X"),
    "int": ("0", "X += 1", "X"),
    "flag": ("False", "X = True", "int(X)"),
    "text": ("''", "X += 'a'", "len(X)"),
    "list": ("[]", "X.append(score(step))", "len(X)"),
    "nested list": ("[[0.0]] + [[1.0]] * 99", "X[0][0] += 1", "X[0][0]"),
    "set": ("set()", "X.add(str(step))", "len(X)"),
    "dict": ("{'_n': 0}", "X['_n'] += 1", "X['_n']"),
    "counter": ("collections.Counter()", "X[step % 2] += 1", "X.total()"),
    "deque": ("collections.deque(maxlen=9)", "X.append(step)", "sum(X)"),
    "bytes": ("bytearray(99)", "X[50] += 1", "sum(X)"),
    "tensor": ("torch.zeros(300, 300)", "X[170, 201 + step] += 1", "X.sum()"),
    "array": ("np.zeros(200_000)", "X[120_001 + step] += 1", "X.sum()"),
    "frame": ("pd.DataFrame({'a': [0.0]})", "X.loc[step + 1] = 1.0", "X['a'].sum()"),
    "generator": ("(n * n for n in range(99))", "next(X)", "next(X)"),
    "iterator": ("iter(range(99))", "next(X)", "next(X)"),
    "NumPy's generator": ("np.random.default_rng(0)", "X.random()", "X.random()"),
    "torch's generator": ("torch.Generator()", "torch.rand(1, generator=X)", "X.get_state().sum()"),
    "Python's generator": ("random.Random(0)", "X.random()", "X.random()"),
    "layer": ("torch.nn.Dropout(0.0)", "X.p += 0.01", "X.p"),
}
# Each home has the name that a note must give, and a loop whose X stands for the state.
RARELY = "if RARE:\n    CHANGE"
HOMES = {
    "local": ("kept", "kept", Loop("kept = FIRST", RARELY)),
    "local with a clock's name": ("trigger_times", "trigger_times", Loop("X = FIRST", RARELY)),
    "global": (
        "kept",
        "kept",
        Loop(body="if RARE: update(step)", top="X = FIRST\ndef update(step):\n global X\n CHANGE"),
    ),
    "closure": (
        "update",
        "kept",
        Loop(
            "update, read = make()",
            "if RARE: update(step)",
            "run.log(result=read())",
            "def make():\n X = FIRST\n def update(step):\n  nonlocal X\n  CHANGE\n"
            " return update, lambda: SHOW",
        ),
    ),
    "attribute": (
        "box._kept",
        "box._kept",
        Loop("box = Box(); X = FIRST", RARELY, top="class Box: ..."),
    ),
    "slot": (
        "box.kept",
        "box.kept",
        Loop("box = Box(); X = FIRST", RARELY, top="class Box: __slots__ = ['kept']"),
    ),
    "class": ("Box.kept", "Box.kept", Loop(body=RARELY, top="class Box: kept = FIRST")),
    "function": ("score", "score.kept", Loop("X = FIRST", RARELY)),
    "container": (
        "deep",
        "deep['a'][0].kept",
        Loop("deep = {'a': [types.SimpleNamespace(kept=FIRST)]}", RARELY),
    ),
    "model": (
        "net.kept",
        "net.kept[0]",
        Loop("parts['net'] = net = torch.nn.Identity(); net.kept = [FIRST]", RARELY),
    ),
}


def mixed(home, kind, rare):
    """A loop that keeps this kind of state in this home, and changes it when `rare` holds."""
    _, path, loop = HOMES[home]
    first, change, show = KINDS[kind]
    loop = loop._replace(end=loop.end or "run.log(result=SHOW)")
    for word, text in (("FIRST", first), ("CHANGE", change), ("SHOW", show), ("RARE", rare)):
        loop = Loop(*(piece.replace(word, text) for piece in loop))
    return Loop(*(piece.replace("X", path) for piece in loop))


@pytest.mark.parametrize("seed", range(60))
def test_no_mix_of_home_kind_and_rarity_gives_another_log(seed, capsys):
    rng = random.Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    homes = [home for home in HOMES if "clock" not in home or kind in ("int", "tensor", "set")]
    home, period = rng.choice(homes), rng.choice([1, 3, 5, 99])
    loop = mixed(home, kind, f"step % {period} == {min(period - 1, 4)}")
    _, after = stop_and_resume(loop, rng.randrange(2, STEPS), capsys)
    assert "starting again" not in after or f"`{HOMES[home][0]}`" in after


@pytest.mark.parametrize("home", HOMES)
def test_a_rare_change_is_named_once_before_any_stop_and_again_at_the_resume(home, capsys):
    before, after = stop_and_resume(mixed(home, "int", "step == 4"), 10, capsys)
    name = f"`{HOMES[home][0]}`"
    assert "starting again" in after and name in after
    if home != "model":  # whose `state_dict` might hold it
        assert before.count(name) == 1 and "run.steps" in before


STOPPER = """
class Stopper:
    def __init__(self):
        self.best, self.waited, self.say = None, 0, print
    def __call__(self, value):
        if self.best is None or value > self.best:
            self.best, self.waited = value, 0
        else:
            self.waited += 1
"""
SOUND = {
    "temporaries": Loop("x = y = None", "x = step\nif step % 2: y = 1\nelse: y = 2\nabs(x + y)"),
    "a temporary that is read after the loop": Loop(
        "last = None", "for micro in range(2): last = step + micro", "run.log(last=last)"
    ),
    "temporaries of a rare evaluation": Loop(
        "value = 0.0", "if step % 6 == 0:\n    value = score(step)\n    run.log(value=value)"
    ),
    "a temporary of an evaluation in eval mode": Loop(
        "parts['net'] = net = torch.nn.Identity()",
        "if step % 6 == 0:\n    net.eval()\n    value = net(step)\n    net.train()",
    ),
    "a temporary under the same test twice": Loop(
        body="if step % 6 == 0: value = score(step)\nif step % 6 == 0: run.log(value=value)"
    ),
    "temporaries of other statements": Loop(
        "ws = [1, 2]",
        "if step < 0: continue\nwith torch.no_grad() as mode: seen = mode\n"
        "[w for w in ws]\nfor w in ws: abs(w)\nmatch step:\n    case n: abs(n)",
    ),
    "a value that is set on leaving": Loop(
        "found = None", "str(found)\nif step == 12: found = step; break", "run.log(found=found)"
    ),
    "a rate on a plateau": Loop("lr = 1.0", "lr = 0.1 if step < 3 else 0.01\nrun.log(lr=lr)"),
    "entries and buffers that each step fills": Loop(
        "latest, buffer = {'n': 0}, torch.zeros(3)", "latest['n'] = step\nbuffer.normal_()"
    ),
    "timers": Loop(
        "a, b, c = time.time(), time.perf_counter(), time.process_time()\n"
        "d, e = datetime.datetime.now(), time.time_ns()\nspent, step_times = 0.0, []",
        "took = time.perf_counter() - b\nspent += took\nstep_times.append(took)\n"
        "rate = 1 / took\nline = f'{rate} {a} {c} {d} {e}'\nmicro = int(took * 1e6)\n"
        "a, b, c = time.time(), time.perf_counter(), time.process_time()\n"
        "d, e = datetime.datetime.now(), time.time_ns()",
    ),
    "a timer object": Loop(
        "watch = Stopwatch()",
        "watch.total += time.perf_counter()",
        top="class Stopwatch:\n    total = 0.0",
    ),
    "a timing of a rare evaluation": Loop(
        "own = types.SimpleNamespace(eval_time=None)",
        "if step == 3: own.eval_time = time.perf_counter()",
    ),
    "a bar, a logger and a file": Loop(
        "out = open('out.txt', 'a')\nbar = tqdm(file=out)\nlogger = logging.Logger('loop')\n"
        "logger.addHandler(logging.StreamHandler(out))",
        "bar.update()\nbar.set_postfix(at=time.time())\nlogger.info('%d', step)",
        head="step in tqdm(run.steps(), file=out)",
    ),
    "other names for what the parts hold": Loop(
        "parts['net'] = net = torch.nn.Linear(1, 1)\n"
        "views, outcome = net.state_dict(), run.outcome",
        "if step == 2: views['bias'].add_(1); outcome['n'] = 1; net.eval()",
        "run.log(bias=net.bias, n=outcome['n'])",
    ),
    "an object as a part": Loop(
        "parts['stopper'] = stopper = Stopper()",
        "if step % 2 == 0: stopper(score(step))",
        "run.log(best=stopper.best, waited=stopper.waited)",
        STOPPER,
    ),
    "a frozen dataclass with slots as a part": Loop(
        "parts['book'] = book = Book([])\nscores = book.scores",
        "if step % 4 == 0: scores.append(score(step))",
        "run.log(total=sum(book.scores))",
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass Book:\n    scores: list",
    ),
    "an object that holds a model, a generator and an object": Loop(
        "net = torch.nn.Linear(1, 1)\nrng = np.random.default_rng(0)\n"
        "parts['all'] = own = types.SimpleNamespace(net=net, rng=rng, stopper=Stopper(), run=run)",
        "own.t0 = time.perf_counter()\n"
        "if step % 4 == 0: net.bias.data += rng.random(); own.stopper(score(step))",
        "run.log(bias=net.bias, waited=own.stopper.waited)",
        STOPPER,
    ),
    "what a part's own state_dict saves": Loop(
        "net = torch.nn.Linear(1, 1)\nparts['own'] = Holder(net)",
        "if step == 3: net.bias.data += 1",
        "run.log(bias=net.bias)",
        "class Holder:\n    def __init__(self, net): self.net = net\n"
        "    def state_dict(self): return self.net.state_dict()\n"
        "    def load_state_dict(self, state): self.net.load_state_dict(state)",
    ),
    "a temporary that is set inside a with": Loop(
        "value = 0.0",
        "if step % 6 == 0:\n    with torch.no_grad(): value = score(step)\n    run.log(v=value)",
    ),
    "a meter of timings": Loop(
        "batch_time = types.SimpleNamespace(total=0, count=0)",
        "batch_time.total += time.perf_counter()\nbatch_time.count += 1",
    ),
    "a time of day in a part": Loop("parts['own'] = own = {}", "own['last'] = time.time()"),
    "an outcome that is replaced": Loop(
        body="if step == 3: run.outcome = {'at': step}", end="run.log(at=run.outcome['at'])"
    ),
    "a defaultdict that is replaced": Loop(
        "parts['own'] = own = {'sums': collections.defaultdict(int)}",
        "if step == 3: own['sums'] = collections.defaultdict(int)\nown['sums'][step] += 1",
    ),
    "a part that holds a config": Loop(
        "parts['own'] = types.SimpleNamespace(config=Config())",
        top="class Config:\n    def __getattr__(self, name): return {}[name]",
    ),
    "arrays in a part": Loop(
        "parts['own'] = own = {'kept': np.zeros((2, 3), np.float32).T, 'new': np.array(0)}",
        "own['kept'][step % 3] += step\nown['new'] = np.array(own['new'] + 1)",
        "run.log(first=own['kept'][0, 1], new=int(own['new']))",
    ),
    "an idle array of objects": Loop("about = np.array({'n': 3})", "run.log(n=about.item()['n'])"),
    "a part with gaps between its numbers": Loop("parts['column'] = torch.ones(1, 3)[:, 0]"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_resumes_with_no_note(name, capsys):
    before, after = stop_and_resume(SOUND[name], 10, capsys)
    assert "going on from step 9" in after and "note" not in before + after


# Each has the variable that a resume loses, and whether a note must name it before any stop.
UNSOUND = {
    "a least": ("x", True, Loop("x = 9", "x = min(x, step)")),
    "a patience": ("x", True, Loop("x = 0", "if step < 3: x = 0\nelse: x += 1")),
    "a filter's state": ("x", True, Loop("x = None", "x = dict(before=x)")),
    "a batch fetched ahead": ("x", True, Loop("x = 0", "abs(x)\nx = x * 2 + step")),
    "an order drawn now and then": (
        "x",
        True,
        Loop("x = ()", "if step % 6 == 0: x = [step]\nlen(x)"),
    ),
    "scores with an s": (
        "val_f1s",
        True,
        Loop("val_f1s = []", "if step == 3: val_f1s.append(0.5)"),
    ),
    "a score with ms in it": ("ms_ssim", True, Loop("ms_ssim = 0.0", "ms_ssim += 0.3")),
    "a history": ("acc_over_time", True, Loop("acc_over_time = []", "acc_over_time.append(0.5)")),
    "a value kept over a suppressed error": (
        "x",
        True,
        Loop(
            "from contextlib import suppress\nx = 0",
            "with suppress(IndexError): x = [5][step]\nabs(x)",
        ),
    ),
    "a model that a part comes to hold": (
        "own.best",
        True,
        Loop(
            "parts['own'] = own = types.SimpleNamespace(best=None)",
            "if step == 3: own.best = torch.nn.Linear(1, 1)",
        ),
    ),
    "a walrus": ("x", True, Loop("x = 0", "if (x := x + 1): pass")),
    "a value that a lambda reads": ("x", True, Loop("x = 0", "(lambda: x)()\nif step == 3: x = 1")),
    "a value kept over an error": (
        "x",
        True,
        Loop("x = 0", "try: x = [5][step]\nexcept IndexError: pass\nabs(x)"),
    ),
    "a count in an inner loop": (
        "x",
        True,
        Loop("x = 0", "for n in (0, 1):\n    if n: x += 1; break"),
    ),
    "a value of one case": ("x", True, Loop("x = 0", "match step:\n    case 1: x = 1\nabs(x)")),
    "a value read after the loop": (
        "x",
        True,
        Loop("x = None", "if step < 3: x = step", "run.log(x=x)"),
    ),
    "an iterator made again": (
        "x",
        True,
        Loop("x = iter(())", "if next(x, None) is None: x = iter(range(6))"),
    ),
    "a list that grows": ("x", True, Loop("x = []", "x.append(step)")),
    "an average of the weights": (
        "x",
        True,
        Loop("x = torch.nn.Linear(1, 1)", "x.bias.data.lerp_(torch.ones(1), 0.1)"),
    ),
    "a second moment": ("second_moment", True, Loop("second_moment = 0.0", "second_moment += 0.3")),
    "a best beside a timing": (
        "x",
        True,
        Loop(
            "x = {'time': 0.0, 'best': 0.0}",
            "x.update(time=time.time(), best=max(x['best'], score(step)))",
        ),
    ),
    "an attribute that is deleted": (
        "own.x",
        True,
        Loop("own = types.SimpleNamespace(x=1)", "if step == 3: del own.x"),
    ),
    "the place in a file": (
        "x",
        True,
        Loop("x = open('loop.py')", "if step == 3: x.readline()", "run.log(at=x.tell())"),
    ),
    "what an object as a part cannot save": (
        "own.rule",
        True,
        Loop(
            "parts['own'] = own = types.SimpleNamespace(rule=min)", "if step == 3: own.rule = max"
        ),
    ),
    "a value first set in the loop": (
        "x",
        False,
        Loop("is_first = True", "if is_first: x, is_first = 0.0, False\nx = max(x, score(step))"),
    ),
    "a value that the loop can do without": (
        "x",
        False,
        Loop(body="if step == 3: x = 1", end="run.log(x=locals().get('x', 0))"),
    ),
    "a schedule beside the steps": (
        "zip(...)",
        False,
        Loop(body="run.log(lr=lr)", head="step, lr in zip(run.steps(), [1] * 12 + [2] * 2)"),
    ),
    "a count beside the steps": (
        "enumerate(...)",
        False,
        Loop(head="n, step in enumerate(run.steps())"),
    ),
    "a first phase of so many steps": (
        "islice(...)",
        False,
        Loop(
            "steps = run.steps()",
            end="for _ in steps: run.log(loss=2)",
            head="_ in itertools.islice(steps, 12)",
        ),
    ),
    "a plain loader": (
        "zip(...)",
        True,
        Loop(
            "loader = torch.utils.data.DataLoader(range(99))", head="_ in zip(run.steps(), loader)"
        ),
    ),
    "an outer loop that has begun": (
        "_",
        True,
        Loop("steps = run.steps()", "next(steps, None)", head="_ in range(13)"),
    ),
    "what only a library's object holds": (
        "x",
        True,
        Loop(
            "x = []\nparts['sgd'] = sgd = torch.optim.SGD([torch.ones(1)])\n"
            "sgd.register_step_pre_hook(functools.partial(lambda to, *_: to.append(1), x))",
            "if step == 3: sgd.step()",
        ),
    ),
    "an outer loop over epochs": (
        "epoch",
        False,
        Loop("steps = run.steps()\nnext(steps)", "next(steps, None)", head="epoch in range(13)"),
    ),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_what_a_resume_loses_is_named(name, capsys):
    variable, is_told_early, loop = UNSOUND[name]
    before, after = stop_and_resume(loop, 10, capsys)
    assert "starting again" in after and f"`{variable}`" in after
    assert not is_told_early or before.count(f"`{variable}`") == 1


def test_a_note_also_names_what_only_a_resume_could_judge(capsys):
    Loop("seen, mean = 0, torch.zeros(())", "seen += 1\nmean.lerp_(torch.ones(()), 0.1)").write()
    stop_at(9, main, "")
    (note,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note")]
    assert note.index("changed `seen`") < note.index("`mean`, which may or may not")


def test_an_outer_loop_that_starts_from_a_part_resumes(capsys):
    setup = "place = {'epoch': 0}\nsteps = run.steps(place=place)\nnext(steps)"
    body = "run.log(epoch=epoch)\nplace['epoch'] = epoch + 1\nnext(steps)\ncontinue"
    Loop(setup, body, head="epoch in range(place['epoch'], 9)").write()
    stop_at(5, main, "")
    assert main([]) == 0 and "note" not in capsys.readouterr().out
    assert normlab.read_logs()["epoch"].dropna().tolist() == list(range(9))


def test_the_locals_of_a_later_phase_in_another_function_are_watched(capsys):
    top = """
def second_phase(run, steps):
    best = 0.0
    for step in steps:
        best = max(best, score(step))
        run.log(loss=2)
    run.log(best=best)
"""
    phases = Loop("steps = run.steps()", "if step >= 1: break", "second_phase(run, steps)", top)
    before, after = stop_and_resume(phases._replace(head="step in steps"), 10, capsys)
    assert "`best`" in before and "`best`" in after


def test_the_race_resumes_with_no_note(capsys):
    flags = "--p 7 --steps 140 --method sphere"
    stop_at(25, race.main, flags)
    assert race.main(flags.split()) == 0
    said = capsys.readouterr().out
    assert "going on from step 11" in said and "note" not in said


def test_a_global_of_a_module_that_a_function_imports_is_watched(capsys, monkeypatch):
    Path("tally_module.py").write_text("calls = []")
    monkeypatch.syspath_prepend(".")
    top = "def count():\n    import tally_module\n    return tally_module.calls"
    loop = Loop("count().clear()", "if step == 3: count().append(1)", top=top)
    before, after = stop_and_resume(loop, 10, capsys)
    assert "`calls`" in before and "starting again" in after


def test_what_a_function_given_to_our_trainer_keeps_is_watched(capsys):
    @normlab.command
    def variation(argv):
        seen = []

        def extra_loss(model, pairs, labels, logits, step):
            if step == 3:
                seen.append(step)
            return logits.square().mean() * len(seen) * (step > 50)

        return clamp_gen.train(
            normlab.parse_flags(normlab.ClampSettings, argv), extra_loss=extra_loss
        )

    flags = f"{TINY} --steps 60 --engine plain"
    stop_at(35, variation, flags)
    assert "`own.extra_loss`" in capsys.readouterr().out
    assert variation(flags.split()) == files.TRY_AGAIN
