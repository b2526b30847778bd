"""What really sets the knee? Change one thing at a time, and find the knee and W_c again.

    python knee_controls.py --studies eps temp

Trains what the studies still need, in rounds, since each norm to try depends on the last. Each
study writes its logs to logs/knee_controls/STUDY, and its table and figure to the like in results.
"""

import normlab.startup

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normlab import study, tables
from normlab.clamp.analysis import claims_page, law_study
from normlab.clamp.analysis.conditions import Condition, sweep_of
from normlab.clamp.analysis.reports import Arm, knees, times
from normlab.clamp.analysis.variants import NAMED_VARIANTS
from normlab.clamp.settings import ClampSettings
from normlab.cli import Argv, command, parse_flags

_FOLDER = "knee_controls"
_STALLED = {"clamp": "total", "norm": 100}
_PROTOCOL = {
    **dict(d_emb=128, train_frac=0.4, activation="gelu", init="fan_in", beta2=0.999, wd=1),
    **dict(no_decay_biases=True, log_every=25, stop_acc=0.9, steps=16_000),
    **dict(clamp="matrices", clamp_from=500),
}
# From the 16 seeds at p = 97 that the paper's authors released (ClevixLab/grokking-logit-scale).
_PUBLISHED = {
    55.60: (975, 850, 1_125),
    65.41: (1_700, 1_525, 1_900),
    75.22: (5_838, 5_250, 6_175),
    81.77: (11_250, 10_425, 11_625),
}


def _switch(eps: float, step: int, eps_after: float) -> Arm:
    changes = {"eps": eps, "eps_switch_step": step, "eps_after": eps_after, "steps": 9000}
    return Arm(f"{eps:g}, then {eps_after:g} from step {step}", _STALLED | changes)


# Above 120 even the baseline soon fails to grok.
_EPS = [Condition(f"eps {e:g}", eps=e, highest=120) for e in (1e-6, 1e-7, 1e-8, 1e-9, 1e-10)]
_WD = [Condition(f"wd {wd:g}", free_wd=wd) for wd in (0.3, 1, 3)]
_EXACT_GRAD = [
    Condition("ref"),
    Condition("exact_grad", {"exact_grad": True}),
    # Rounding keeps the gradient above this eps, which may be why it has no knee.
    Condition("exact_grad, eps 1e-10", {"exact_grad": True}, eps=1e-10, highest=120),
]
_TEMP = [Condition(f"temp {temp:g}", {"temp": temp}) for temp in (0.5, 1, 2)]
_MODULUS = [Condition(f"p {p}", {"p": p}) for p in (59, 97, 113)]

# None of these had been searched when the law was fitted.
_UNSEEN: dict[str, dict[str, Any]] = {
    "p 41": dict(p=41, train_frac=0.7),
    "p 47, mul": dict(p=47, train_frac=0.7, op="mul"),
    "p 53, sub": dict(p=53, train_frac=0.75, op="sub"),
    "p 59, narrow": dict(p=59, train_frac=0.8, d_hid=128, d_emb=32),
    "p 43, lr 0.003": dict(p=43, train_frac=0.7, lr=0.003),
    "p 47, gelu": dict(p=47, train_frac=0.7, activation="gelu"),
    "p 53, eps 1e-6": dict(p=53, train_frac=0.65, eps=1e-6),
    "p 37, wide, eps 1e-7": dict(p=37, train_frac=0.8, d_hid=512, lr=0.002, eps=1e-7),
    "p 31, narrow, lr 0.005": dict(p=31, train_frac=0.75, d_hid=128, d_emb=32, lr=0.005),
    "p 67, mul, gelu": dict(p=67, train_frac=0.6, op="mul", activation="gelu", lr=0.002),
}

_STUDIES = {
    "eps": knees("Does the knee move with eps, while W_c stays?", _EPS),
    "wd": knees("Does W_c move with the free run's weight decay, while the knee cannot?", _WD),
    "exact_grad": knees("Is the knee float32's doing, or eps's?", _EXACT_GRAD),
    "temp": knees("Does the knee follow the logit scale at a fixed architecture?", _TEMP),
    "modulus": knees("Does the knee follow W_c at other moduli?", _MODULUS),
    "switch": times(
        "At N = 100, does lowering eps rescue a stalled run, and raising it stall a healthy one?",
        [
            Arm("1e-08 throughout", _STALLED | {"steps": 16_000}),
            *(_switch(1e-8, step, 1e-16) for step in (3000, 6000)),
            Arm("1e-16 throughout", _STALLED | {"eps": 1e-16}),
            *(_switch(1e-16, step, 1e-8) for step in (1500, 2500)),
        ],
    ),
    "protocol": times(
        "Do we get the grokking times of arXiv 2606.18465, under its protocol?",
        [Arm(f"N = {n:.2f}", _PROTOCOL | {"norm": n}, known) for n, known in _PUBLISHED.items()],
    ),
    "law": law_study.study(
        "Do two short runs predict the knee of a set-up that we have not seen?",
        _UNSEEN,
        also=[_STALLED | {"steps": 16_000}, _STALLED | {"eps": 1e-16}],  # with their step share
    ),
}


@dataclass(frozen=True)
class Flags(study.Flags):
    """Run the control studies on the knee, and report on them."""

    studies: tuple[str, ...] = tuple(_STUDIES)
    """Which ones."""
    log_dir: Path = Path("logs")
    """The width sweep's logs, which the studies reuse. Their own go in folders under it."""


def _score_claims(so_far: study.Runs, path: Path) -> None:
    def without_ref(conditions: list[Condition]) -> list[Condition]:
        return [condition for condition in conditions if not condition.is_ref]

    groups = {
        "five architectures": [
            Condition(name, {"d_hid": d_hid, "d_emb": d_emb}, seeds=5)
            for (d_hid, d_emb), name in NAMED_VARIANTS.items()
        ],
        "temperatures and moduli": without_ref(_TEMP + _MODULUS),
        "other eps": without_ref(_EPS),
        "exact_grad": without_ref(_EXACT_GRAD),
        "other wd": without_ref(_WD),
    }
    tables.write_page(path, [claims_page.markdown(sweep_of(so_far), groups)])
    print(f"wrote {path}", file=sys.stderr)


@command
def main(argv: Argv = None) -> int:
    flags = parse_flags(Flags, argv)
    out_dir = flags.out_dir / _FOLDER
    runner = study.Runner(
        script="knee_controls.py",
        studies=_STUDIES,
        flags=flags,
        kind=ClampSettings,
        log_dir=flags.log_dir / _FOLDER,
        out_dir=out_dir,
        reused=[flags.log_dir],
    )
    return runner.run(flags.studies, then=lambda runs: _score_claims(runs, out_dir / "claims.md"))


if __name__ == "__main__":
    sys.exit(main())
