"""The tutorial's scripts and commands run as written, and print what it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

from conftest import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
# Another processor gives other numbers, and so perhaps another verdict or a note.
VARYING = r"-?\d[\d.e-]*|lower|higher|no clear effect.*|lr at its .*"


def words(line):
    return " ".join(re.sub(VARYING, "", line).replace("-", " ").split())


def test_the_tutorial_can_be_followed():
    for name in ("width_worker.sh", "fig_sweep.py", "tune.py"):
        Path(name).symlink_to(ROOT / name)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script_names = iter(re.findall(r"as `(mine/\w+\.py)`", PAGE))

    printed = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            Path(next(script_names)).write_text(block)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", block], env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed = [words(line) for line in (done.stdout + done.stderr).splitlines()]
        else:
            for line in filter(None, map(words, block.splitlines())):
                assert line in printed

    assert len(list(Path("mine/tuned").glob("*.csv"))) == 100
    assert "SGD &" in Path("mine/tuned/reports/tune.tex").read_text()
