"""For `steps.py`: the starting points, the floor, and the steps of PyTorch and the fast engines."""

import contextlib
import functools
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
from benchmarks.steps import BUILT_IN, COMPILED, FAST, PLAIN, TEXTBOOK, TWO_THREADS
from normlab.clamp import model as clamp_model
from normlab.clamp.diagnostics import measure
from normlab.clamp.model import clamp_norm, make_task, mean_loss
from normlab.clamp.settings import HEADS, ClampSettings
from normlab.clamp.transformer import build_model
from normlab.kernels import clamp as clamp_fast
from normlab.kernels import ngpt as ngpt_fast
from normlab.kernels.wrapper import fast
from normlab.ngpt.model import NGPT, PlainEngine, cross_entropy
from normlab.runs.files import run_file

Start = dict[str, Any]

_REF = ClampSettings(clamp="total", norm=100)
_VOCABULARY = 75
_THREADS = {FAST: 1, TWO_THREADS: 2, BUILT_IN: 1}  # of those that use the kernels


def best_flops_per_second(size: int = 1024, repeat: int = 4) -> float:
    """The best rate of a large float32 product, by PyTorch's BLAS, its oneDNN or NumPy's BLAS."""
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


def clamp_start(steps: int, flags: dict[str, Any], is_own_loop: bool = False) -> Start:
    """After this many steps of the ref run, with these flags changed."""
    settings = replace(_REF, **flags)
    with tempfile.TemporaryDirectory() as folder:
        run = replace(settings, steps=steps, log_dir=Path(folder))
        with contextlib.redirect_stdout(None):
            clamp_gen.train(run)
        saved = torch.load(run_file(run, ".ckpt"))
    products = settings.d_hid * settings.p  # of the output layer, for a pair
    if settings.model == "transformer":
        products += 2 * HEADS * (settings.d_hid + settings.p)  # and the sum of the tables' rows
    return {
        "flags": flags,
        "is_own_loop": is_own_loop,
        "weights": _arrays(saved["parts"]["model"]),
        **_arrays(make_task(settings, torch.add)[0]._asdict()),
        "lr": 1e-9 if steps else _REF.lr,  # a saturated run is to stay so
        "flops": 3 * 2 * settings.n_train * products,
    }


def _textbook_transformer(model: Any, pairs: Tensor) -> Tensor:
    """The logits as the literature computes them: at all three positions, reading the last."""
    h = model.emb(F.pad(pairs, (0, 1), value=model.p)) + model.positions.weight
    q, k, v = (
        part(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (model.q, model.k, model.v)
    )
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    h = h + model.o(mixed.transpose(1, 2).flatten(2))
    h = h + model.back(model.hidden(h).relu())
    return model.out(h)[:, -1]


def clamp(contender: str, start: Start) -> Callable[[], Any]:
    """Only the MLP's built-in step has to log."""
    settings = replace(_REF, **start["flags"])
    threads = _THREADS.get(contender)
    torch.set_num_threads(threads or 1)
    model = build_model(settings)
    (train, test) = make_task(settings, torch.add)
    _load(model, start)
    weights = list(model.parameters())
    count = itertools.count()
    optimizer = torch.optim.AdamW(
        weights, start["lr"], (0.9, 0.98), weight_decay=0, fused=contender != TEXTBOOK
    )
    engine = None
    logits_of: Callable[[Tensor], Tensor] = model
    if threads and (contender == BUILT_IN or not start["is_own_loop"]):
        engine = clamp_fast.FastEngine(clamp_model.PlainEngine(model, "ce", False), threads)
    elif threads:
        logits_of = fast(model)
    elif settings.model == "transformer" and contender != PLAIN:
        logits_of = functools.partial(_textbook_transformer, model)
    row: dict[str, Any] = {}

    def loss_of() -> Tensor:
        return mean_loss(logits_of(train.pairs), train.labels, settings.loss)

    forward = torch.compile(loss_of, fullgraph=True) if contender == COMPILED else loss_of

    def step() -> Any:
        optimizer.zero_grad()
        if engine:
            engine.backward(train)
            n = next(count)
            if n < 2 or (settings == _REF and n % _REF.log_every == 0):
                row.update(measure(engine, optimizer, train, test))
        else:
            (loss := forward()).backward()
            row["train_loss"] = loss.detach()
        optimizer.step()
        clamp_norm(weights, 100)
        return row["train_loss"]

    return step


def ngpt_start(
    width: int,
    depth: int,
    heads: int,
    head_dim: int,
    context: int,
    batch: int,
    on_states: bool = False,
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
        "on_states": on_states,
        "flops": (6 * nparam + attention) * batch * context,
    }


def _backward_with_states(model: NGPT, windows: Tensor) -> Tensor:
    """The extra loss is the mean squared cosine to the first axis, at every depth."""
    states: list[Tensor] = []
    loss = cross_entropy(model(windows[:, :-1], lambda _, h: states.append(h)), windows)
    loss = loss + sum(h[..., 0].square().mean() for h in states)
    loss.backward()
    return loss.detach()


def ngpt(contender: str, start: Start) -> Callable[[], Any]:
    """The plain model has PyTorch's fused attention."""
    threads = _THREADS.get(contender)
    model = NGPT(_VOCABULARY, *start["size"])
    _load(model, start)
    if contender == COMPILED:
        for layer in model.layers:  # as PyTorch advises for repeated blocks
            layer.compile(fullgraph=True)
    backward: Callable[[Tensor], Tensor]
    if start["on_states"] and contender != BUILT_IN:
        backward = functools.partial(_backward_with_states, fast(model) if threads else model)
    else:
        backward = (
            ngpt_fast.FastEngine(model, threads) if threads else PlainEngine(model)
        ).backward
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0, fused=contender != TEXTBOOK
    )

    def step() -> Tensor:
        torch.set_num_threads(threads or 1)  # in shapes.py, the contenders share a process
        optimizer.zero_grad()
        loss = backward(torch.from_numpy(start["windows"]))
        optimizer.step()
        model.normalize_weights()
        return loss

    return step
