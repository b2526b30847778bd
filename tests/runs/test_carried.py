"""Which locals a loop carries from one step to the next."""

import ast
import textwrap

import pytest

from normlab.runs.resume.carried import carried_in

CASES = [
    ("best = min(best, f())", "best"),
    ("if f(): waited = 0\nelse: waited += 1", "waited"),
    ("grads = filtered(model, grads=grads)", "grads"),
    ("g(x, y)\nx, y = batch()", "x y"),
    ("if step % 9 == 0: order = f()\ng(order[step])", "order"),
    ("if (last := f(last)): pass", "last"),
    ("g(lambda: old)\nold = f()", "old"),
    ("try: x = f()\nexcept E: pass\ng(x)", "x"),
    ("part = 0.9 * part + f()", "part"),
    ("try: x = next(it)\nexcept E: it = iter(other); x = next(it)", "it"),
    ("row = dict(at=time.time())\nbest = max(best, row['acc'])", "best"),
    ("for x in f():\n    if x: n += 1; break", "n"),
    ("match f():\n    case 1: a = 1\n    case _: pass\ng(a)", "a"),
    ("x = f()\ng(x)", ""),
    ("if f(): x = 1\nelse: x = 2\ng(x)", ""),
    ("if f(): x = 1\nelse: continue\ng(x)", ""),
    ("if step % 9 == 0: x = f()\nh()\nif step % 9 == 0: g(x)", ""),
    ("for micro in range(4): loss = f()\ng(loss)", ""),
    ("with f() as x: y = x\ng(x, y)", ""),
    ("g([w for w in ws], lambda w: w)\nfor w in ws: h(w)", ""),
    ("part += f()", ""),
    ("try: x = next(it)\nexcept E: it = iter(part); x = next(it)\ng(x)", ""),
    ("t1 = time.perf_counter()\ndt = t1 - t0\nt0 = t1\nspent += dt", ""),
    ("g(found)\nif f(): found = step; break", ""),
]


def carried(body, afterwards="pass", existing=()):
    source = f"def train():\n for step in steps:\n{textwrap.indent(body, '  ')}\n {afterwards}"
    return carried_in(ast.parse(source), 2, {"part"}, set(existing))


@pytest.mark.parametrize(("body", "names"), CASES)
def test_a_local_is_carried_if_it_may_be_read_before_it_is_bound(body, names):
    assert carried(body) == set(names.split())


@pytest.mark.parametrize(
    ("source", "line", "names"),
    [
        ("for epoch in range(5):\n  for x in part:\n    next(steps)", 3, {"epoch"}),
        ("next(steps)\nfor lr, n in phases:\n  f(lr, n)", 1, {"lr", "n"}),
        ("next(steps)\nfor epoch in range(part['epoch'], 5):\n  f(epoch)", 1, set()),
        ("while True:\n  next(steps)", 2, set()),
    ],
)
def test_the_place_in_an_outer_loop_is_carried(source, line, names):
    assert carried_in(ast.parse(source), line, {"part"}, set(), may_follow=True) == names


def test_one_that_is_read_after_the_loop_is_carried_if_it_could_keep_its_first_value():
    body = "loss = f()\nif loss < 1: when = step"
    assert carried(body, "g(loss, when)", existing=["loss", "when"]) == {"when"}
    assert carried(body, "g(loss, when)") == set()  # which a resume would meet as an error
