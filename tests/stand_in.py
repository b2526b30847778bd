"""Train, stop and resume on a device that computes on the CPU, under a GPU's rules.

It refuses mixed devices, `.numpy()` and float64, and has random numbers of its own. Registering it
cannot be undone, so this runs as a process of its own.
"""

import signal
from pathlib import Path

import pandas as pd
import torch
from conftest import TINY, TINY_NGPT, stop_at
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import clamp_gen
import ngpt_train
import normlab
from examples import own_loop

NAME = "standin"
GENERATOR = torch.Generator()
MAY_MIX = ("copy_", "_to_copy", "index", "index_put_", "_index_put_impl_")


class Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed + 1)

    def get_rng_state(self, device):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device):
        GENERATOR.set_state(state)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        assert inner.dtype != torch.float64, "this device has no float64"
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, inner.shape, **layout, dtype=inner.dtype, device=f"{NAME}:0"
        )
        self.inner = inner
        return self

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return on_the_cpu(operation, args, kwargs or {})


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return on_the_cpu(operation, args, kwargs or {})


def on_the_cpu(operation, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    ours = {id(one.inner): one for one in tensors if isinstance(one, OnDevice)}
    target = kwargs.get("device")
    ends_here = torch.device(target).type == NAME if target else bool(ours)
    if not ours and not ends_here:
        return operation(*args, **kwargs)
    name = operation.overloadpacket.__name__
    is_mixed = ours and any(one.ndim and not isinstance(one, OnDevice) for one in tensors)
    assert not is_mixed or name in MAY_MIX, f"{name} mixes devices"
    if name in ("copy_", "index") and not isinstance(args[0], OnDevice):
        assert name == "copy_", "a tensor on the CPU takes no indices from a device"
        ends_here = False
    args, kwargs = tree_map_only(OnDevice, lambda one: one.inner, (args, kwargs))
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    result = operation(*args, **kwargs | ({"device": "cpu"} if target else {}))
    GENERATOR.set_state(torch.get_rng_state())
    torch.set_rng_state(cpu_state)
    if not ends_here:
        return result
    return tree_map_only(
        torch.Tensor, lambda x: ours[id(x)] if id(x) in ours else OnDevice(x), result
    )


@normlab.command
def with_dropout(argv):
    """Its random numbers are the device's."""

    def model():
        return torch.nn.Sequential(normlab.MLP(settings), torch.nn.Dropout())

    settings = normlab.parse_flags(normlab.ClampSettings, argv)
    return clamp_gen.train(settings, model=model)


def main():
    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    runs = {
        "clamp": (clamp_gen.main, f"{TINY} --clamp total --norm 9 --steps 20"),
        "ngpt": (ngpt_train.main, f"{TINY_NGPT} --epochs 3 --steps_per_epoch 4"),
        "loop": (own_loop.main, "--steps 21"),
        "dropout": (with_dropout, f"{TINY} --steps 20"),
    }
    for name, (train, flags) in runs.items():
        assert train(f"{flags} --log_dir {name}/cpu".split()) == 0
        with Rules():
            flags += f" --device {NAME} --log_dir {name}"
            stop_at(11, train, f"{flags}/stopped", signal.SIGTERM)
            assert train(f"{flags}/stopped".split()) == train(f"{flags}/unbroken".split()) == 0
        logs = sorted(Path(name).glob("*/*.csv"))
        cpu, stopped, unbroken = (pd.read_csv(log, dtype=float) for log in logs)
        assert stopped.equals(unbroken), name
        if name == "dropout":
            assert not stopped.equals(cpu)
        else:
            pd.testing.assert_frame_equal(stopped, cpu, rtol=1e-3, atol=1e-6)
        (saved,) = Path(name).glob("stopped/*.ckpt")
        kinds = {type(one) for one in tree_leaves(torch.load(saved)) if torch.is_tensor(one)}
        assert kinds == {torch.Tensor}


if __name__ == "__main__":
    main()
