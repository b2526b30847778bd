"""With minibatches, where does a small eps stop helping and start to hurt, and why?"""

import itertools

from normlab.knee.knee import BASELINE_EPS

_SET_UP = {"p": 31, "train_frac": 0.8, "lr": 0.003, "clamp": "total", "stop_after": 0}
_BATCHES, _NORMS, _SEEDS = (None, 384, 128, 32), (44, 56, 62), range(5)
_GENTLER = {"batch_size": 128, "norm": 56, "eps": BASELINE_EPS, "lr": 0.001}

# Fixed before the runs, but after three seeds at N = 56 with the full batch and with 128.
PREDICTIONS = [
    "At N = 44, under the knee, the ratio's interval holds 1 at every batch size.",
    "At N = 56 and 62, the ratio falls with each smaller batch.",
    "At N = 56 and 62, it is over 1 with batches of 384 or more, and under 1 with 128 or fewer.",
    "Where eps helps, it does so by shortening noisy steps. So at N = 56 with batches of 128, a "
    "third of the learning rate makes the baseline grok sooner, and not later.",
]
RUNS = [
    _SET_UP | {"batch_size": size, "norm": norm, "eps": eps, "seed": seed}
    for size, norm, eps, seed in itertools.product(_BATCHES, _NORMS, (1e-8, BASELINE_EPS), _SEEDS)
] + [_SET_UP | _GENTLER | {"seed": seed} for seed in _SEEDS]
