"""Random histories of a study, against a plain model of the rule for files.

The model counts the user's edits to each file. A run is old once a file that it read has had
another. What runs write, a touch, a stop and a move of the project count for nothing.
"""

import json
import os
import random
import runpy
from collections import Counter
from pathlib import Path

import pytest
from conftest import forget_what_was_opened, stop_at

from normlab import read_runs
from normlab.runs.provenance.ledger import Entry
from normlab.runs.provenance.observing.sights import Sight

SCRIPT = """
import normlab
import json, os
from pathlib import Path

plan = json.loads(os.environ["PLAN"])

def act(moment):
    for action, name in plan.get(moment, []):
        text = f"{plan['word']}{moment}"
        if action == "read":
            Path(name).read_text()
        elif action == "open to update":
            open(name, "r+").close()
        elif action == "update":
            Path(name).write_text(Path(name).read_text()[-5:] + text)
        elif action == "append":
            with open(name, "a") as file:
                file.write(text)
        elif action == "overwrite":
            Path(name).write_text(text)
        elif action == "rename":
            Path(f"{name}.new").write_text(text)
            os.replace(f"{name}.new", name)
        elif action == "program":
            os.system(f"echo {text} >> {name}")

def train(settings, run):
    act("early")
    for step in run.steps():
        if step == 1:
            act("late")
        run.log(loss=step)

@normlab.command
def main(argv=None):
    act("before")
    status = normlab.execute(normlab.parse_flags(normlab.RunSettings, argv), train)
    act("after")
    return status
"""
READS = ("read", "open to update", "update")
WRITES = ("append", "overwrite", "rename", "program")


def main(argv):
    forget_what_was_opened()
    return runpy.run_path("mine.py")["main"](argv)


def draw_plan(rng, names):
    """What one run does at each moment. It reads its files before it writes over any."""
    before = [(rng.choice(READS), name) for name in rng.sample(names, rng.randint(0, 1))]
    return {
        "before": before,
        "early": [(rng.choice(READS), name) for name in rng.sample(names, rng.randint(0, 2))],
        "late": [(rng.choice(WRITES), name) for name in rng.sample(names, rng.randint(0, 2))],
        "after": [("update", name) for _, name in before if rng.random() < 0.5],
    }


@pytest.mark.parametrize("seed", range(4))
def test_a_run_is_old_just_when_the_user_has_edited_a_file_that_it_read(
    seed, tmp_path, monkeypatch
):
    rng, project = random.Random(seed), tmp_path / "project"
    project.mkdir()
    os.chdir(project)
    Path("mine.py").write_text(SCRIPT)
    names = ["a.txt", "b.txt", str(tmp_path / "far.txt")]
    for name in names:
        Path(name).write_text("first")

    edits, plans, seen, ended, statuses = Counter(), {}, {}, set(), set()
    for turn in range(40):
        event = rng.choices(["start", "edit", "touch", "move"], [14, 2, 1, 1])[0]
        name = rng.choice(names)
        if event == "edit":
            Path(name).write_text(f"edit {turn}")
            edits[name] += 1
        elif event == "touch":
            Path(name).write_bytes(Path(name).read_bytes())
        elif event == "move":
            place = tmp_path.joinpath(*[f"moved{turn}"] * rng.randint(1, 3))
            place.parent.mkdir(parents=True, exist_ok=True)
            project = project.rename(place)
        else:
            run = rng.randint(0, len(plans))
            plan = plans.setdefault(run, draw_plan(rng, names))
            monkeypatch.setenv("PLAN", json.dumps(plan | {"word": turn}))
            read = {name: edits[name] for _, name in plan["before"] + plan["early"]}
            is_old = seen.setdefault(run, read) != read
            flags = f"--steps 4 --seed {run}"
            if not is_old and run not in ended and rng.random() < 0.3:
                stop_at(3, main, flags)
            else:
                statuses.add(status := main(flags.split()))
                assert status == (2 if is_old else 0), (turn, plan)
                ended.add(run)

    # Reports mark a run if the latest one to read some file of its found that file edited.
    latest = {name: count for run in sorted(seen) for name, count in seen[run].items()}
    marked = {run for run, read in seen.items() if not read.items() <= latest.items()}
    runs = read_runs()
    assert set(runs["seed"][runs["code"].str.contains("+", regex=False)]) == marked
    assert statuses == {0, 2} and len(runs) == len(seen)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("b A b A b A", "0 1 1 2 2 3"),  # each reset is an edit, though the runs refill it alike
        ("b C A", "0 1 2"),
        ("b C B", "0 1 0"),  # an edit is undone
        ("b A b C A", "0 1 1 2 3"),
        ("C A b A b A", "1 0 0 2 2 3"),
    ],
)
def test_an_undone_edit_brings_a_version_back_and_a_reset_cache_does_not(history, expected):
    """A file begins as A. A small letter is a run's write, and a capital is the user's."""
    entry = Entry("A", since=0, latest=Sight(0, "A"))
    numbers, found = {"A": 0}, []
    for at, letter in enumerate(history.split(), 1):
        sight = Sight(at, letter.upper())
        entry = entry.after(sight, entry.version_of(sight, is_claimed=letter.islower()))
        found.append(str(numbers.setdefault(entry.version, len(numbers))))
    assert found == expected.split()
