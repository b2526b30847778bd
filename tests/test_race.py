"""The race's methods and its rule for T, against cases worked by hand."""

import contextlib
import math

import pytest
import torch
from torch.nn import functional as F

import clamp_gen
import normlab
from examples import race


@pytest.fixture(autouse=True)
def _keep_denormals_for_other_tests():
    yield
    torch.set_flush_denormal(False)


def shape(**flags):
    return normlab.ClampSettings(model="transformer", **flags)


def test_the_clamp_scales_all_weights_by_one_factor():
    weights = [torch.tensor([3.0, 0.0]), torch.tensor([[4.0]])]
    race.clamp(weights, 10)
    assert [weight.tolist() for weight in weights] == [[6, 0], [[8]]]


def test_grokfast_adds_a_multiple_of_the_running_mean():
    mean, first, second = torch.zeros(1), torch.tensor([1.0]), torch.tensor([-4.0])
    race.amplify(first, mean, gain=2, is_first=True)
    race.amplify(second, mean, gain=2, is_first=False)
    # The mean is 1, and then 0.98 - 0.08.
    assert [first.item(), mean.item(), second.item()] == pytest.approx([3, 0.9, -2.2])


@pytest.mark.parametrize(
    ("gradient", "by_hand"), [([3.0, 4.0], [0, 5]), ([-3.0, -4.0], [0, -5]), ([0.0, 0.0], [0, 0])]
)
def test_an_orthogonal_gradient_keeps_its_length(gradient, by_hand):
    gradient = torch.tensor([gradient])
    race.orthogonalize(gradient, torch.tensor([[2.0, 0.0]]))
    assert gradient[0].tolist() == pytest.approx(by_hand)


def test_the_schedule_warms_up_and_then_halves_the_rate_by_its_decay():
    shares = [race.share_of_rate(step, decay=100) for step in (0, 100, 300)]
    assert shares == pytest.approx([0.1, 0.5, 0.1])
    assert race.share_of_rate(0, decay=None) == 1


needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch is older than it")


@needs_muon
def test_muons_quicker_products_give_torchs_own_step():
    gradient, steps = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)), []
    for mode in (contextlib.nullcontext(), race.SumsInFloat32()):
        weight = torch.zeros(16, 64)
        weight.grad = gradient
        with mode:
            torch.optim.Muon([weight], lr=1).step()
        steps.append(weight)
    assert (steps[0] - steps[1]).norm() < 0.02 * steps[0].norm()  # bfloat16 has 8 bits


@needs_muon
def test_muon_steps_the_inner_matrices_and_adamw_the_rest():
    model = normlab.Transformer(shape(p=3, d_emb=4, d_hid=4))
    for weight in model.parameters():
        weight.data.fill_(1)
        weight.grad = torch.eye(*weight.shape)
    settings = race.Settings(method="muon", lr=0.1, ratio=2, wd=0.5)
    for optimizer in race.make_optimizers(settings, model).values():
        optimizer.step()
    # The identity over its norm has singular values of 1/2, which the quintic maps five times.
    value = 0.5
    for _ in range(5):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    by_muon = [0.9 - 0.2 * 0.2 * math.sqrt(4) * value, 0.9]
    for name, weight in model.named_parameters():
        is_outer = name.split(".")[0] in ("emb", "positions", "out")
        by_hand = [0.95 - 0.1, 0.95] if is_outer else by_muon
        assert weight[0, :2].tolist() == pytest.approx(by_hand, abs=5e-3)  # Muon is in bfloat16


def test_the_sphere_by_hand():
    model, eye = race.Sphere(shape(p=2, d_emb=4, d_hid=4), scale=10), torch.eye(4)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.emb.weight.copy_(torch.tensor([2.0, 3, 5])[:, None] * eye[:3])
        model.v.weight.copy_(eye), model.o.weight.copy_(3 * eye), model.hidden.weight.copy_(eye)
        model.back.weight[3, 0] = math.sqrt(60)
        model.out.weight.copy_(7 * eye[2:])
    # Even attention leaves (1, 1, 2, 0) / √6, and the MLP makes it (1, 1, 2, √60) / √66.
    by_hand = [20 / math.sqrt(66), 10 * math.sqrt(60 / 66)]
    assert model(torch.tensor([[0, 1]]))[0].tolist() == pytest.approx(by_hand)


def test_the_spheres_tables_are_ordinary_attention():
    torch.manual_seed(0)
    model, pairs = race.Sphere(shape(p=5, d_emb=8, d_hid=6), scale=3), torch.randint(5, (9, 2))
    model.q.weight.data *= 20  # so that attention is far from even
    h = F.normalize(model.emb(F.pad(pairs, (0, 1), value=5)) + model.positions.weight, dim=-1)
    heads = [f(h).unflatten(-1, (4, 2)).transpose(1, 2) for f in (model.q, model.k, model.v)]
    h = F.normalize(h[:, -1] + model.o(F.scaled_dot_product_attention(*heads)[:, :, -1].flatten(1)))
    h = h + model.back(model.hidden(h).relu())
    torch.testing.assert_close(
        model(pairs), 3 * F.cosine_similarity(h[:, None], model.out.weight, 2)
    )


@pytest.mark.parametrize(
    ("accuracies", "first_touch", "T", "last_step"),
    [
        ([0.5, 0.99, *[0.91] * 19], 10, 10, 110),
        ([0.5, 1, 1, 0.9, 0.98, *[1] * 16], 10, 50, 150),
        ([*[0.5] * 10, *[1] * 11], 100, 100, 200),
        ([*[0.98] * 11, *[1] * 10], None, None, 100),
        ([*[0.5] * 5, *[1] * 10, 0.5, *[1] * 5], 50, None, 150),
    ],
)
def test_T_is_a_touch_that_holds_for_100_steps(accuracies, first_touch, T, last_step):
    outcome = dict(T=None, first_touch=None, held_since=None, seconds_to_T=None)
    for step, accuracy in zip(range(0, 201, 10), accuracies, strict=True):
        outcome["cpu_seconds"] = step
        if race.judge(outcome, step, accuracy, budget=200):
            break
    assert (outcome["first_touch"], outcome["T"], step) == (first_touch, T, last_step)
    assert outcome["seconds_to_T"] == T


def test_the_baselines_are_clamp_gens_and_every_method_changes_the_run(tmp_path):
    ours = ["adamw", "clamp --wd 0", "sphere", "grokfast", "ortho", "muon"]
    ours += ["adamw --decay 50", "muon --decay 50"]
    for method in ours:
        assert race.main(f"--p 7 --steps 110 --log_dir {tmp_path} --method {method}".split()) == 0
    runs = normlab.read_runs(tmp_path)
    assert runs["final_train_loss"].nunique() == len(ours)
    assert (runs["steps_to_touch"] == 110).all()
    losses = runs[runs["decay"].isna()].set_index("method")["final_train_loss"]

    canonical = "--model transformer --p 7 --train_frac 0.3 --d_emb 128 --d_hid 512 --init width"
    for method, flags in {"adamw": "", "clamp": "--clamp total --norm 38"}.items():
        flags += f" --exact_grad --steps 10 --engine plain --log_dir {tmp_path / method}"
        assert clamp_gen.main(f"{canonical} {flags}".split()) == 0
        theirs = normlab.read_runs(tmp_path / method)["final_train_loss"].item()
        assert losses[method] == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    "flags", ["--gain 3", "--method clamp", "--method adamw_constant --decay 9"]
)
def test_a_flag_that_the_method_would_ignore_is_refused(flags, tmp_path):
    assert race.main(f"{flags} --log_dir {tmp_path}".split()) == 2
