"""A fingerprint follows a value's content, and neither raises nor changes anything."""

import array
import copy
import fractions
import functools
import itertools
import os
import queue
import subprocess
import sys
import threading
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from normlab.runs.resume import clocks, contents, fingerprint
from normlab.runs.resume.objects import is_users_module
from normlab.runs.resume.saved import SavedObjects
from normlab.sweeps.job import job_environment


def of(value):
    taker = fingerprint.Fingerprinter(
        SavedObjects({}, {}, {}), clocks.Readings(), is_users_module, lambda _: {}
    )
    return taker.of(value)


def holding_itself(n):
    ring = [n]
    ring.append(ring)
    return ring


def queued(n):
    waiting = queue.Queue()
    waiting.put(n)
    return waiting


def with_gradient(n):
    tensor = torch.zeros((), requires_grad=True)
    (tensor * n).backward()
    return tensor


MAKERS = {
    "bfloat16": lambda n: torch.tensor([0, n], dtype=torch.bfloat16),
    "conjugate": lambda n: torch.tensor([n * 1j]).conj(),
    "sparse": lambda n: torch.tensor([[0.0, n]]).to_sparse(),
    "expanded": lambda n: torch.tensor([n]).expand(3, 4),
    "one strided number": lambda n: torch.full((1, 3), n)[:, 0],
    "no numbers": lambda n: torch.empty(0, n),
    "a shape with no memory": lambda n: torch.empty(n, device="meta"),
    "gradient": with_gradient,
    "columns": lambda n: np.asfortranarray([[0, 0], [0, n]]),
    "objects": lambda n: np.array({"n": n}),
    "dates": lambda n: np.array([n], "datetime64[D]"),
    "records": lambda n: np.array([(0, n)], "i4, f8"),
    "mask": lambda n: np.ma.masked_equal([1, 2], n),
    "NumPy's number": np.float32,
    "text in a frame": lambda n: pd.DataFrame({"a": [0, 0], "b": ["x", "x" * n]}),
    "categories": lambda n: pd.Series([0, n], dtype="category"),
    "index": lambda n: pd.Series([0], index=[n]),
    "SciPy's matrix": lambda n: scipy.sparse.csr_array([[0, n]]),
    "array": lambda n: array.array("i", [n]),
    "fraction": lambda n: fractions.Fraction(1, n),
    "range": range,
    "count": itertools.count,
    "partial": lambda n: functools.partial(max, n),
    "bound method": lambda n: [n].append,
    "queue": queued,
    "ring": holding_itself,
    "nesting": lambda n: [[1, 2][:n], [1, 2][n:]],
    "pairs": lambda n: [("a", 0), ("b", n)],
    "a large dict": lambda n: dict.fromkeys(range(2_000), 0) | {777: n},
    "scaler": lambda n: torch.amp.GradScaler("cpu", init_scale=n),
}


@pytest.mark.parametrize("name", MAKERS)
def test_equal_values_have_one_fingerprint_and_others_another(name):
    make = MAKERS[name]
    assert of(make(1)) == of(make(1)) != of(make(2))


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_every_number_of_a_value_in_chunks_counts(zeros, monkeypatch):
    monkeypatch.setattr(contents, "_CHUNK", 4)
    seen = set()
    for index in np.ndindex(3, 1, 11):
        value = zeros((3, 1, 22))[..., ::2]
        value[index] = 1
        seen.add(of(value))
    assert len(seen) == 33


def test_a_fingerprint_is_the_same_in_another_process():
    value = "[{'a', 'b', 'c', 'd', ('e', 1.5)}, {'key': object()}, len, 'x' * 9]"
    script = f"from test_fingerprint import of; print(of({value}).hex())"
    env = job_environment() | {"PYTHONHASHSEED": "1"}
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.path.append({os.path.dirname(__file__)!r}); {script}",
        ],
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == of(eval(value)).hex(), done.stderr


def test_no_value_makes_it_raise_or_hides_its_neighbour():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    chain = []
    for _ in range(5_000):
        chain = [chain]
    with open("closed", "w") as closed:
        pass
    dead = weakref.proxy(set())
    awkward = [Hostile(), chain, closed, dead, threading.Lock(), torch.nn.LazyLinear(1), 10**5000]
    assert of([*awkward, 1]) == of([*awkward, 1]) != of([*awkward, 2])


def test_it_changes_nothing():
    tensor, rng = torch.ones(2), np.random.default_rng(0)
    numbers, lazy = (n for n in range(3)), map(abs, [-5, -6])
    twin, global_state = copy.deepcopy(rng), torch.get_rng_state()
    of([tensor, rng, numbers, lazy, torch.utils.data.DataLoader(range(9), shuffle=True)])
    assert list(numbers) == [0, 1, 2] and list(lazy) == [5, 6] and rng.random() == twin.random()
    assert torch.get_rng_state().equal(global_state) and len(tensor.resize_(999)) == 999


def test_a_number_that_only_lies_near_a_clock_is_no_reading(monkeypatch):
    now = [3.0]
    monkeypatch.setattr("time.process_time", lambda: now[0])
    readings = clocks.Readings()
    now[0] = 5.0
    readings.begin_a_look()
    assert readings.is_reading("mark", 4.98765) and not readings.is_reading("scale", 4.0)
    readings.is_reading("best", 4.17234)
    now[0] = 15.0
    readings.begin_a_look()
    assert readings.is_reading("mark", 14.98765)
    assert not readings.is_reading("best", 3.91234) and not readings.is_reading("total", 9.12345)
