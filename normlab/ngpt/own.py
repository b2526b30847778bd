"""Checks on the parts that a user's script brings to nGPT's trainer."""

from torch.optim import Optimizer

from normlab.ngpt.model import NGPT
from normlab.ngpt.settings import NGPTSettings
from normlab.runs.own import adam_eps
from normlab.support.cli import UserError, require


def _check_model(settings: NGPTSettings, model: object) -> None:
    if not isinstance(model, NGPT):
        raise UserError("`model` must return a normlab.NGPT, or one of a subclass")
    # `load_weights` notes on a model which characters it was trained on.
    characters = getattr(model, "characters", settings.characters)
    require(
        len(model.embedding) == len(settings.characters) and characters == settings.characters,
        f"the vocabulary of your `model` is not that of {settings.text_name}, so its tokens would "
        "stand for other characters; build it for settings.characters",
    )


def _check_optimizer(settings: NGPTSettings, optimizer: Optimizer) -> None:
    all_eps = adam_eps(optimizer)
    rates = {float(group["lr"]) for group in optimizer.param_groups}
    require(len(rates) == 1, "the schedule gives all of the optimiser's groups one learning rate")
    if settings.eps != NGPTSettings.eps:
        require(all_eps == {settings.eps}, "your optimiser ignores --eps; give it settings.eps")
    if settings.wd is not None:
        decays = {group.get("weight_decay") for group in optimizer.param_groups}
        require(settings.wd in decays, "your optimiser ignores --wd; give it settings.wd")
    for group in optimizer.param_groups:
        group["lr"] = settings.lr  # the schedule's peak, for the record


CHECKS = {"model": _check_model, "optimizer": _check_optimizer}
