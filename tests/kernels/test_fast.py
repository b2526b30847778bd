"""`fast(model)` against the model itself."""

import copy
import io
import random

import pytest
import torch
from small_models import ARCHS, CLAMP_MODELS, clamp_model, model_with_odd_gains
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import normlab
from normlab.clamp.model import PlainEngine, Split
from normlab.kernels import clamp, ngpt, threads
from normlab.kernels.wrapper import fast
from normlab.ngpt import model as ngpt_model
from normlab.runs.provenance.observing import sources

KINDS = [*CLAMP_MODELS, "simple"]


@pytest.fixture
def use_threads(monkeypatch):
    """In the kernels alone, since torch's own operations crawl when the cores are busy."""
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def example(kind, seed=0):
    """A model of a random shape, and a function that draws a batch for it."""
    rng = random.Random(seed)
    if kind in CLAMP_MODELS:
        model = clamp_model(kind, seed)
        count = rng.choice([150, 257, 800])
        return model, lambda: torch.randint(model.out.out_features, (count, 2))
    shape = {"width": [5, 10, 32], "depth": [1, 3], "heads": [1, 3], "head_dim": [2, 8, 20]}
    model = model_with_odd_gains(kind, seed, **{name: rng.choice(n) for name, n in shape.items()})
    size = rng.choice([(1, 2), (3, 7), (5, 70), (40, 33)])
    return model, lambda: torch.randint(5, size)


def uses_kernels(tensor):
    nodes, seen = [tensor.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
    return any("Kernels" in node.name() for node in seen)


def assert_near(got, want, name=""):
    assert (got is None) == (want is None), name
    if want is not None:
        assert (got - want).norm() <= 1e-3 * want.norm() + 1e-5, name


def assert_agrees(model, loss_of):
    """The loss and its gradients are those of the plain model in float64."""
    exact = copy.deepcopy(model).double()
    loss = loss_of(fast(model))
    assert uses_kernels(loss)
    loss.backward()
    with sdpa_kernel(SDPBackend.MATH):  # which has a second derivative
        (exact_loss := loss_of(exact)).backward()
    assert_near(loss, exact_loss)
    for (name, weight), other in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert_near(weight.grad, other.grad, name)


LOSSES = [
    lambda logits: -logits.log_softmax(-1)[..., 0].mean(),
    lambda logits: (logits - 1).square().mean(),
    lambda logits: logits[-1].mul_(0.5).sin().sum(),
    lambda logits: logits.mean(),  # whose gradient is one number, expanded
]


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", [*CLAMP_MODELS, *ARCHS])
def test_any_loss_matches_autograd(kind, seed, use_threads):
    model, draw = example(kind, seed + 10 * len(kind))
    use_threads(1 + seed % 3)
    if seed >= 4:
        for weight in random.Random(seed).sample(list(model.parameters()), 3):
            weight.requires_grad_(False)
    batch = draw()
    assert_agrees(model, lambda model: LOSSES[seed % 4](model(batch)))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near(fast(model)(batch), model(batch))


def zero_an_axis(model, depth, h):
    h[..., 0] = 0


EDITS = [
    lambda model, depth, h: None,
    zero_an_axis,
    lambda model, depth, h: h + 0.3 * model.embedding[depth],
    lambda model, depth, h: h.detach() if depth == 1 else None,
    lambda model, depth, h: h.flip(0).mT.contiguous().mT,
    lambda model, depth, h: torch.cat([h, h[:, :1]], dim=1),
]


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(len(EDITS)))
@pytest.mark.parametrize("arch", ARCHS)
def test_any_edit_and_loss_on_hidden_states_matches_autograd(arch, seed, use_threads):
    model, draw = example(arch, seed + 10 * len(arch))
    tokens = draw()
    use_threads(1 + seed % 2)

    def loss_of(model):
        states = []

        def edit(depth, h):
            states.append(h)
            return EDITS[seed](model, depth, h)

        loss = LOSSES[0](model(tokens, edit=edit))
        return loss + sum((h[..., 1] - 1).square().mean() for h in states)

    assert_agrees(model, loss_of)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_calls_and_backward_passes_can_come_in_any_order(kind, seed):
    model, draw = example(kind, seed)
    first, second, third = draw(), draw(), draw()

    def loss_of(model):
        LOSSES[0](checkpoint(model, third, use_reentrant=False)).backward()
        early = LOSSES[0](model(first))
        early.backward(retain_graph=True)
        early.backward(retain_graph=True)
        late = LOSSES[1](model(second)) + LOSSES[1](
            model(second[:-1] if len(second) > 1 else first)
        )
        model.temp = 0.7  # which the clamp's earlier calls must not see
        with torch.no_grad():
            model(third)
        return early + late

    assert_agrees(model, loss_of)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", [*CLAMP_MODELS, *ARCHS])
def test_a_gradient_penalty_matches_autograd(kind):
    model, draw = example(kind, 1)
    batch = draw()

    def loss_of(model):
        states = []
        logits = (
            model(batch) if kind in CLAMP_MODELS else model(batch, lambda _, h: states.append(h))
        )
        loss = LOSSES[0](logits)
        grads = torch.autograd.grad(loss, [*model.parameters(), *states], create_graph=True)
        return loss + sum(grad.square().sum() for grad in grads)

    assert_agrees(model, loss_of)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_model_in_all_else(kind):
    model, draw = example(kind)
    state = torch.get_rng_state()
    quick = fast(model)
    assert torch.equal(state, torch.get_rng_state())
    assert isinstance(quick, type(model)) and fast(quick) is quick
    assert list(map(id, quick.parameters())) == list(map(id, model.parameters()))
    assert quick.eval() is quick and not model.training and model.train() and quick.training
    quick.note = "mine"
    assert model.note == "mine"

    batch = draw()
    before = quick(batch)
    torch.save(quick, saved := io.BytesIO())
    copies = [copy.deepcopy(quick), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    quick.load_state_dict({name: w + 0.1 for name, w in model.state_dict().items()}, assign=True)
    if kind in CLAMP_MODELS:
        quick.temp, quick.activation = 2, "relu"
    else:
        quick.normalize_weights()
        quick.layers[0].alpha = 0.7
    assert uses_kernels(quick(batch))
    assert_near(quick(batch), model(batch))
    for one in copies:
        assert uses_kernels(one(batch)) and torch.equal(one(batch), before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_diverged_call_leaves_nothing_behind(kind):
    model, draw = example(kind, 1)
    quick, batch, weights = fast(model), draw(), copy.deepcopy(model.state_dict())
    quick.load_state_dict({name: w * torch.inf for name, w in weights.items()})
    LOSSES[0](quick(batch)).backward()
    quick.load_state_dict(weights)
    got, want = (
        torch.autograd.grad(LOSSES[0](m(batch)), [*model.parameters()]) for m in (quick, model)
    )
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


def last_linear(model):
    return [part for part in model.modules() if isinstance(part, nn.Linear)][-1]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def patch_class(model, patch):
    forward = type(model).forward
    patch.setattr(type(model), "forward", lambda *args: 2 * forward(*args))


def add_bias_or_remove_it(model, _):
    layer = last_linear(model)
    layer.bias = nn.Parameter(torch.ones(layer.out_features)) if layer.bias is None else None


CHANGES = {
    "dtype": lambda model, _: model.double(),
    "subclass": lambda model, _: setattr(last_linear(model), "__class__", Doubled),
    "bias": add_bias_or_remove_it,
    "method": lambda model, _: setattr(
        part := last_linear(model), "forward", lambda x: x @ part.weight.T * 2
    ),
    "class": patch_class,
    "hook": lambda model, _: model.register_forward_hook(lambda _, __, out: 2 * out),
    "pre_hook": lambda model, _: last_linear(model).register_forward_pre_hook(
        lambda _, x: 2 * x[0]
    ),
    "backward_hook": lambda model, _: last_linear(model).register_full_backward_hook(print),
    "parametrized": lambda model, _: nn.utils.parametrizations.weight_norm(last_linear(model)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_model_runs_plain(kind, change, monkeypatch):
    model, draw = example(kind)
    batch, wrapped_before = draw(), fast(model)
    if kind in CLAMP_MODELS:
        plain = PlainEngine(model, "ce", False)
        engine, data = clamp.FastEngine(plain, 1), Split(batch, batch[:, 0])
    else:
        plain, engine, data = ngpt_model.PlainEngine(model), ngpt.FastEngine(model, 1), batch
    assert uses_kernels(wrapped_before(batch))
    CHANGES[change](model, monkeypatch)
    for quick in (wrapped_before, fast(model)):
        assert not uses_kernels(quick(batch)) and torch.equal(quick(batch), model(batch))
    grads = []
    for one in (engine, plain):
        model.zero_grad()
        one.backward(data)
        grads.append([w.grad for w in model.parameters() if w.grad is not None])
    assert all(map(torch.equal, *grads))


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_torch_works_on_it(kind):
    model, draw = example(kind)
    batch, quick = draw(), fast(model)
    with torch.autocast("cpu"):
        assert torch.equal(quick(batch), model(batch))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not uses_kernels(quick(batch))

    def jacobians(model):
        name, weight = next(model.named_parameters())

        def few_logits(weight):
            return torch.func.functional_call(model, {name: weight}, batch).flatten()[:2]

        by_autograd = torch.autograd.functional.jacobian(few_logits, weight, vectorize=True)
        return torch.stack([by_autograd, torch.func.jacrev(few_logits)(weight)])

    with sdpa_kernel(SDPBackend.MATH):
        assert_near(jacobians(quick), jacobians(model))
    if kind == "mlp":  # the others take no empty batch themselves
        assert quick(batch[:0]).shape == model(batch[:0]).shape
    for outside in (batch + 1000, batch - 1000):
        with pytest.raises(IndexError):
            quick(outside)
    assert quick.to("meta")(batch.to("meta")).is_meta


def test_another_layer_a_subclass_or_an_edited_definition_runs_plain(monkeypatch):
    model, draw = example("simple")
    batch, quick = draw(), fast(model)
    model.layers.append(
        model_with_odd_gains("raw_residual", width=len(model.embedding.T)).layers[0]
    )
    assert torch.equal(quick(batch), model(batch)) and torch.equal(fast(model)(batch), model(batch))
    model, _ = example("simple")
    model.__class__ = type("Mine", (type(model),), {})
    assert fast(model) is model
    monkeypatch.setattr(sources, "as_loaded", lambda path: path.read_bytes() + b"edited = True\n")
    for kind in KINDS:
        assert fast(model := example(kind)[0]) is model


@pytest.mark.kernels
@pytest.mark.parametrize("has_openmp", [True, False])
def test_threads_give_results_in_order_and_pass_errors_on(has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(threads, "_in_parallel", None)
    assert threads.share_out(lambda n: n * n, 5, 2) == [0, 1, 4, 9, 16]
    with pytest.raises(ZeroDivisionError):
        threads.share_out(lambda n: 1 / (n - 1), 3, 2)


@pytest.mark.parametrize("was_flushing", [True, False])
def test_jobs_flush_subnormal_floats_and_leave_the_callers_switch_alone(was_flushing):
    least = torch.finfo(torch.float32).smallest_normal

    def is_flushing(_=None):
        return bool(torch.tensor(least) / 2 == 0)

    if not torch.set_flush_denormal(was_flushing):
        pytest.skip("this processor has no such switch")
    try:
        assert all(threads.share_out(is_flushing, 50, 2))
        assert is_flushing() == was_flushing
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("kind", KINDS)
def test_it_warns_exactly_when_the_plain_model_runs(kind, recwarn):
    model, draw = example(kind)
    fast(model)(draw())
    assert not [one for one in recwarn if "normlab.fast" in str(one.message)]
    model.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="plain PyTorch, since it has a hook"):
        fast(model)(draw())
    with pytest.warns(UserWarning, match="not one of normlab's own"):
        fast(nn.Linear(1, 1))


def test_a_replica_and_a_gradient_of_zero_work_as_on_the_plain_model():
    model = normlab.MLP(normlab.ClampSettings(p=7, d_hid=16, d_emb=4))
    wrapped, pairs = normlab.fast(model), torch.arange(6).view(3, 2)
    torch.testing.assert_close(wrapped._replicate_for_data_parallel()(pairs), model(pairs))
    wrapped(pairs).sgn().sum().backward()
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_parametrization_that_is_registered_later_is_used():
    plain, tokens = normlab.NGPT(9, 8, 1, 2, 4, 16), torch.arange(8)[None]
    wrapped = normlab.fast(copy.deepcopy(plain))
    for model in (plain, wrapped):
        torch.nn.utils.parametrize.register_parametrization(model, "embedding", torch.nn.ReLU())
    torch.testing.assert_close(wrapped(tokens), plain(tokens))
