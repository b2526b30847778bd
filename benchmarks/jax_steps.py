"""For `steps.py`: both experiments' steps in JAX, each compiled whole, optimiser and all."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Weights = dict[str, Any]
_HEADS = 8
_HEAD_DIM = 8


def _training_step(
    weights: Weights, loss_of: Any, optimizer: Any, project: Any, *batch: Any
) -> Callable[[], Any]:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights: Weights, moments: Any, *batch: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
        changes, moments = optimizer.update(grads, moments, weights)
        return project(optax.apply_updates(weights, changes)), moments, loss

    weights, batch = jax.tree.map(jnp.array, (weights, batch))
    moments = optimizer.init(weights)

    def step() -> Any:
        nonlocal weights, moments
        weights, moments, loss = update(weights, moments, *batch)
        return loss

    return step


def clamp(_: str, start: dict[str, Any]) -> Callable[[], Any]:
    def loss_of(w: Weights, pairs: Any, labels: Any) -> Any:
        both = w["emb.weight"][pairs].reshape(len(pairs), -1)
        hidden = jax.nn.relu(both @ w["hidden.weight"].T + w["hidden.bias"])
        logits = hidden @ w["out.weight"].T + w["out.bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def project(w: Weights) -> Weights:
        factor = 100 / jnp.sqrt(sum(jnp.sum(x**2) for x in w.values()))
        return {name: x * factor for name, x in w.items()}

    optimizer = optax.adam(start["lr"], 0.9, 0.98)
    batch = start["pairs"], start["labels"]
    return _training_step(start["weights"], loss_of, optimizer, project, *batch)


def _norm(x: Any, axis: int = -1) -> Any:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=axis, keepdims=True), 1e-12)


def _rotate(x: Any) -> Any:
    """(batch, head, position, head_dim)"""
    angles = jnp.arange(x.shape[2])[:, None] * 10_000 ** -(jnp.arange(0, _HEAD_DIM, 2) / _HEAD_DIM)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    (a, b) = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def ngpt(_: str, start: dict[str, Any]) -> Callable[[], Any]:
    width, depth, *_shape = start["size"]

    def attention(w: Weights, name: str, h: Any) -> Any:
        qkv = (h @ w[f"{name}.read.weight"].T).reshape(*h.shape[:2], 3, _HEADS, _HEAD_DIM)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        s_qk = w[f"{name}.s_qk.stored"] * math.sqrt(_HEAD_DIM * width)
        q, k, v = (x.swapaxes(1, 2) for x in (_norm(_rotate(q)) * s_qk, _norm(_rotate(k)), v))
        mixed = jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True)
        return mixed.reshape(*h.shape[:2], -1) @ w[f"{name}.write.weight"].T

    def mlp(w: Weights, name: str, h: Any) -> Any:
        u = h @ w[f"{name}.read.weight"].T * (math.sqrt(width) * w[f"{name}.s_u.stored"])
        return jax.nn.gelu(u, approximate=False) @ w[f"{name}.write.weight"].T

    def loss_of(w: Weights, windows: Any) -> Any:
        h = _norm(w["embedding"][windows[:, :-1]])
        for layer in range(depth):
            for sub in (attention, mlp):
                h = _norm(h + (_norm(sub(w, f"layers.{layer}.{sub.__name__}", h)) - h) / depth)
        logits = h @ w["embedding"].T * (w["s_z.stored"] * math.sqrt(width))
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    def project(w: Weights) -> Weights:
        return {
            name: _norm(x, 0 if "write" in name else 1) if x.ndim else x for name, x in w.items()
        }

    optimizer = optax.adam(1e-3, 0.9, 0.95)
    return _training_step(start["weights"], loss_of, optimizer, project, start["windows"])
