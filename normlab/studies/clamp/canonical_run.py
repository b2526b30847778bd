"""Does eps shape the field's best-known grokking run, that of Nanda et al. (arXiv 2301.05217)?"""

import itertools

from normlab.knee.knee import BASELINE_EPS

# As TransformerLens's grokking demo has it. `exact_grad` stands for its float64 loss.
_SET_UP = dict(model="transformer", p=113, train_frac=0.3, d_emb=128, d_hid=512, init="width")
_SET_UP |= dict(wd=1, exact_grad=True, log_every=100, stop_after=0, steps=25_000)
_EPS, _SEEDS = (1e-6, 1e-8, BASELINE_EPS), range(5)

# Fixed before the runs, but after one run at each of eps 1e-8 and 1e-16. If the step that eps
# leaves just balances the weight decay, all three hold. A run's plateau is its median over the
# rows from a half to three quarters of T.
PREDICTIONS = [
    "At each eps, the plateau's step share is within a factor of 2 of wd times the weights' "
    "root mean square.",
    "The plateau's loss is in proportion to eps: its power of eps is from 0.9 to 1.1.",
    "T hardly moves: at each eps, the ratio to the baseline is from 0.8 to 1.25.",
]
RUNS = [_SET_UP | {"eps": eps, "seed": seed} for seed, eps in itertools.product(_SEEDS, _EPS)]
