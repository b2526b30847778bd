"""For `steps.py`: the starting points, the floor, and the steps of PyTorch and the fast engines."""

import itertools
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import clamp_gen
from benchmarks.steps import COMPILED, FAST, TEXTBOOK, TWO_THREADS
from normlab.clamp.diagnostics import measure
from normlab.clamp.model import MLP, clamp_norm, make_task
from normlab.clamp.settings import ClampSettings
from normlab.kernels import clamp as clamp_fast
from normlab.kernels import ngpt as ngpt_fast
from normlab.ngpt.model import NGPT, PlainEngine
from normlab.runs.files import run_file

Start = dict[str, Any]

_REF = ClampSettings(clamp="total", norm=100)
_VOCABULARY = 75


def best_flops_per_second(size: int = 1024, repeat: int = 4) -> float:
    """Of a large float32 product, by the best of PyTorch's BLAS, its oneDNN, and NumPy's BLAS."""
    x, y = torch.rand(2, size, size)
    products = [lambda: x @ y, lambda: x.numpy() @ y.numpy()]
    if torch.backends.mkldnn.is_available():
        packed = x.to_mkldnn(), y.to_mkldnn()
        products.append(lambda: F.linear(*packed))
    return 2 * size**3 / min(min(timeit.repeat(one, number=1, repeat=repeat)) for one in products)


def _arrays(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _load(model: torch.nn.Module, start: Start) -> None:
    model.load_state_dict({name: torch.tensor(w) for name, w in start["weights"].items()})


def clamp_start(steps: int) -> Start:
    with tempfile.TemporaryDirectory() as folder:
        clamp_gen.main(["--clamp=total", "--norm=100", f"--steps={steps}", f"--log_dir={folder}"])
        saved = torch.load(run_file(replace(_REF, log_dir=Path(folder)), ".ckpt"))
    return {
        "weights": _arrays(saved["parts"]["model"]),
        **_arrays(make_task(_REF, torch.add)[0]._asdict()),
        "lr": 1e-9 if steps else _REF.lr,  # a saturated run is to stay so
        "flops": 3 * 2 * _REF.n_train * _REF.d_hid * _REF.p,  # the output layer's three products
    }


def clamp(contender: str, start: Start) -> Callable[[], Any]:
    """Only the fast step has to log."""
    model, (train, test), count = MLP(_REF), make_task(_REF, torch.add), itertools.count()
    _load(model, start)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(
        weights, start["lr"], (0.9, 0.98), weight_decay=0, fused=contender != TEXTBOOK
    )
    engine = clamp_fast.FastEngine(model, exact_grad=False) if contender == FAST else None
    row: dict[str, Any] = {}

    def loss_of() -> Tensor:
        return F.cross_entropy(model(train.pairs), train.labels)

    forward = torch.compile(loss_of, fullgraph=True, disable=contender != COMPILED)

    def step() -> Any:
        optimizer.zero_grad()
        if engine:
            engine.backward(train)
            if (n := next(count)) % _REF.log_every == 0 or n == 1:
                row.update(measure(engine, optimizer, train, test))
        else:
            (loss := forward()).backward()
            row["train_loss"] = loss.detach()
        optimizer.step()
        clamp_norm(weights, 100)
        return row["train_loss"]

    return step


def ngpt_start(
    width: int, depth: int, heads: int, head_dim: int, context: int, batch: int
) -> Start:
    torch.manual_seed(0)
    size = (width, depth, heads, head_dim, context)
    model = NGPT(_VOCABULARY, *size)
    nparam = sum(weight.numel() for weight in model.parameters())
    attention = 7 * depth * context * heads * head_dim  # seven products, over half of the pairs
    return {
        "weights": _arrays(model.state_dict()),
        "windows": torch.randint(_VOCABULARY, (batch, context + 1)).numpy(),
        "size": size,
        "flops": (6 * nparam + attention) * batch * context,
    }


def ngpt(contender: str, start: Start) -> Callable[[], Any]:
    """The plain model has PyTorch's fused attention."""
    torch.set_num_threads(1)
    model = NGPT(_VOCABULARY, *start["size"])
    _load(model, start)
    if contender == COMPILED:
        for layer in model.layers:  # as PyTorch advises for repeated blocks
            layer.compile(fullgraph=True)
    threads = {FAST: 1, TWO_THREADS: 2}.get(contender)
    engine = ngpt_fast.FastEngine(model, threads) if threads else PlainEngine(model)
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0, fused=contender != TEXTBOOK
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = engine.backward(torch.from_numpy(start["windows"]))
        optimizer.step()
        model.normalize_weights()
        return loss

    return step
