"""What release 0.3 recorded of inputs, and of --same_code, keeps its meaning.

That release made the sample. Seed 0 read a rate of 2, and seed 1 one of 1.0, which --same_code then
joined with today's 1. Seed 3 also read 210 files, and seed 4 was stopped after it had written one.
"""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, forget_what_was_opened

from normlab import read_runs

CODE, WITH_OLD_RATE = "vbceec7d3dd", "vbceec7d3dd+6d7393"  # as that release's reports named them


@pytest.fixture(autouse=True)
def _sample(monkeypatch):
    shutil.copytree(ROOT / "tests/format_1/0.3/inputs", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))


def start(script, flags):
    forget_what_was_opened()
    try:
        return runpy.run_path(script)["main"](flags.split())
    finally:
        for name in ("tool", "tool.core"):
            sys.modules.pop(name, None)


def test_its_runs_keep_their_names_and_new_ones_join_them():
    assert start("fit.py", "--seed 5") == 0
    assert read_runs().sort_values("seed")["code"].tolist() == [WITH_OLD_RATE] + [CODE] * 5


def test_its_join_holds_and_its_other_edit_is_still_refused(capsys):
    assert start("fit.py", "--seed 1") == start("fit.py", "--seed 2") == 0
    assert capsys.readouterr().out.count("already finished") == 2
    assert start("fit.py", "--seed 0") == 2 and "see rate.json" in capsys.readouterr().err
    Path("rate.json").write_text("2\n")
    assert start("fit.py", "--seed 0") == 0 and start("fit.py", "--seed 1") == 2


def test_its_listing_stands_for_the_same_files():
    Path("many").mkdir()
    for number in range(210):
        Path(f"many/{number}.txt").write_text("0")
        os.utime(f"many/{number}.txt", (1_700_000_000, 1_700_000_000))
    assert start("fit.py", "--seed 3 --many") == 0
    Path("many/7.txt").write_text("11")
    assert start("fit.py", "--seed 3 --many") == 2


def test_what_its_stopped_run_wrote_is_no_input(capsys):
    assert start("fit.py", "--seed 4") == 0 and "going on from step 4" in capsys.readouterr().out
    assert list(json.loads(Path("logs/seed4_fit.json").read_text())["inputs"]) == ["rate.json"]
    assert read_runs().query("seed == 4")["final_loss"].item() == 8 * 1 + 4


def test_a_run_whose_code_included_a_target_library_is_still_todays(capsys):
    Path("libs/tool/core.py").write_text("value = 1")  # an upgrade
    Path("libs/tool/core.txt").write_text("upgraded")
    assert start("with_tool.py", "--log_dir tool_logs") == 0
    assert "already finished" in capsys.readouterr().out
    assert start("with_tool.py", "--log_dir tool_logs --seed 1") == 0
    assert read_runs("tool_logs")["code"].nunique() == 1
    Path("with_tool.py").write_text(Path("with_tool.py").read_text().replace("tool.value", "2"))
    assert start("with_tool.py", "--log_dir tool_logs") == 2
    assert "(see with_tool.py)" in capsys.readouterr().err
