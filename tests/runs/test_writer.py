"""A log is written by name, and taken up again where a checkpoint left it."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError


@pytest.mark.parametrize("row", [{"a": "text"}, {"a": np.ones(2)}, {"a,b": 1}, {"a": 1, "A": 2}])
def test_what_a_log_cannot_hold_is_refused(row):
    with pytest.raises(UserError, match="`[aA]"):
        LogWriter(Path("log.csv")).append({"step": 0} | row)


@pytest.mark.parametrize("seed", range(10))
def test_rows_are_written_by_name(seed):
    rng, writer = random.Random(seed), LogWriter(Path("log.csv"))
    rows = [
        {"step": step} | {name: rng.randrange(99) for name in rng.sample("abcdef", k=3)}
        for step in range(8)
    ]
    writer.sync()
    for row in rows[:4]:
        writer.append(row)
    mark, lines = writer.mark(), list(writer.lines)
    for row in rows[4:]:
        writer.append(row)
    pd.testing.assert_frame_equal(pd.read_csv("log.csv"), pd.DataFrame(rows))
    assert writer.marked_lines(mark) == lines
