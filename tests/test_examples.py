"""The examples that bring mathematics of their own, against cases worked by hand."""

import math
from pathlib import Path

import pytest
import torch
from conftest import TINY

import clamp_gen
import normlab
from examples import circuit, colours


def test_the_language_of_colours():
    train, held_out = colours.make_lines()
    pairs = [{frozenset(line) for line in one[:, [0, 2]].tolist()} for one in (train, held_out)]
    # In each channel, a level mixes to a level with three of the six.
    assert len(train) + len(held_out) == 216 * 27 and not pairs[0] & pairs[1]
    assert len(pairs[1]) == (216 * 28 // 2) // 5
    a, b, c = colours.RGB[torch.cat([train, held_out])[:, [0, 2, 4]]].unbind(1)
    assert c.equal((a + b + 1) // 2) and colours.RGB[colours.REDNESS.argmax()].tolist() == [
        15,
        0,
        0,
    ]


def test_the_pull_is_a_soft_minimum_over_the_prompts_of_labelled_lines():
    cosines, is_labelled = torch.zeros(2, 1, 64), torch.zeros(1, 11, dtype=torch.bool)
    assert colours.pull(cosines, is_labelled) == 0
    is_labelled[0, 1], cosines[:, 0, [0, 8, 10]] = True, 1  # only the 8 is in its prompt
    by_hand = -0.1 * math.log((1 + 3 * math.exp(-10)) / 4)
    assert colours.pull(cosines, is_labelled).item() == pytest.approx(by_hand)


def test_the_schedules_of_the_rate_the_pull_and_the_push():
    settings = colours.Settings(steps=100)
    by_hand = {0: (1e-4, 0, 0.25), 10: (0.01, 0.1, 0.22556), 100: (1e-4, 0.01, 0.003)}
    for step, expected in by_hand.items():
        assert colours.schedules(settings, step) == pytest.approx(expected, rel=1e-4)


def test_the_anchors_differ_only_in_their_losses():
    small = "--width 8 --depth 1 --batch_size 32 --steps 12"
    for flags in ("--anchor none", "--anchor both --weight 0", "--anchor pull", "--anchor both"):
        assert colours.main(f"{small} {flags}".split()) == 0
    drifts = normlab.read_runs().set_index(["anchor", "weight"])["final_drift"]
    assert drifts["none", 0.1] == drifts["both", 0] and drifts.nunique() == 3


def test_a_pure_wave_is_all_restricted_and_none_excluded():
    def waves(pairs):
        return 30 * torch.cos(2 * math.pi * 2 * (pairs.sum(1, keepdim=True) - torch.arange(7)) / 7)

    settings = normlab.ClampSettings(p=7)
    train, test, restricted, excluded = circuit.losses(waves, settings, torch.tensor([2])).values()
    assert restricted == pytest.approx(test, rel=1e-3) and max(train, test) < 1e-4
    assert excluded == pytest.approx(math.log(7), rel=1e-4)
    assert (
        circuit.losses(waves, settings, torch.tensor([1]))["excluded, on the training set"] < 1e-4
    )


def test_the_circuit_is_drawn_from_snapshots(capsys):
    assert clamp_gen.main(f"{TINY} --steps 20 --save_every 10".split()) == 0
    assert circuit.main([next(Path("logs").glob("*.csv"))]) == 0
    assert len(list(Path("logs/reports").glob("*.circuit.png"))) == 1
    assert "too many" in capsys.readouterr().out  # an untrained embedding has every frequency
    assert circuit.main(["absent.csv"]) == 2 and "is no log" in capsys.readouterr().err
