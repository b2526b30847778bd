"""What a log says does not depend on how often its run logged."""

import numpy as np
import pandas as pd
import pytest

from normlab.ngpt import outcomes

STEPS = np.arange(1, 501)
SETTLING = 1.8 + 2 * np.exp(-STEPS / 80)


def log_of(val_loss, every, train_loss=None):
    steps = pd.DataFrame({"step": STEPS, "val_loss": val_loss})
    steps["train_loss"] = val_loss if train_loss is None else train_loss
    how = {name: (name, "last") for name in ("step", "val_loss")}
    how |= {"train_loss": ("train_loss", "mean"), "max_train_loss": ("train_loss", "max")}
    return steps.groupby((STEPS - 1) // every + 1).agg(**how).rename_axis("epoch").reset_index()


@pytest.mark.parametrize("every", [1, 5, 10, 100])
def test_converged_loss_is_of_the_last_tenth_of_the_steps(every):
    found = outcomes.measure(log_of(SETTLING, every))
    assert found["converged_loss"] == pytest.approx(SETTLING[450:].mean(), abs=0.002)
    assert found["could_miss_a_spike"] == (every == 100)


@pytest.mark.parametrize("every", [1, 2, 5])
def test_a_denser_log_has_the_same_spikes_and_overfitting(every):
    rng = np.random.default_rng(0)
    val_loss = SETTLING + 0.3 * np.clip((STEPS - 400) / 30, 0, 1) + rng.normal(0, 0.01, 500)
    train_loss = SETTLING - STEPS / 1000 + rng.normal(0, 0.2, 500)
    dense, usual = (log_of(val_loss, one, train_loss) for one in (every, 10))
    for name in ("val_rise", "train_jump", "least_val_loss"):
        assert outcomes.measure(dense)[name] == pytest.approx(outcomes.measure(usual)[name])
    assert outcomes.measure(dense)["val_rise"] > 0.25
    assert "overfitted" in outcomes.overfitting_note(dense)
