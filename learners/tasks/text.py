"""A small NNX transformer that learns to predict the next byte of a text."""

import dataclasses
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import learners

CONTEXT, HEAD_SIZE = 64, 32


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attn_norm, self.mlp_norm = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.query, self.key, self.value, self.out = (nnx.Linear(width, width, rngs=rngs) for _ in range(4))
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Also each head's largest attention logit. A compiler drops that work if nothing reads it."""
        h = self.attn_norm(x)
        q, k, v = (layer(h).reshape(*x.shape[:2], -1, HEAD_SIZE) for layer in (self.query, self.key, self.value))
        logits = jnp.tril(jnp.einsum("bqhd,bkhd->bhqk", *jax.lax.stop_gradient((q, k)))) / HEAD_SIZE**0.5
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x)))), logits.max((0, 2, 3))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 96, depth: int = 2, scanned: bool = False) -> None:
        self.embed, self.position = nnx.Embed(256, width, rngs=rngs), nnx.Embed(CONTEXT, width, rngs=rngs)
        blocks = [Block(width, rngs) for _ in range(depth)]
        # Stacked after they are made, so that both forms start from the same weights.
        self.blocks = jax.tree.map(lambda *layers: jnp.stack(layers), *blocks) if scanned else nnx.List(blocks)
        self.norm, self.head = nnx.RMSNorm(width, rngs=rngs), nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.with_attention(tokens)[0]

    def with_attention(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits of the next bytes, and the largest attention logits by (layer, head)."""
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1])[None])
        if isinstance(self.blocks, Block):
            x, largest = nnx.scan(lambda x, block: block(x))(x, self.blocks)
        else:
            largest = []
            for block in self.blocks:
                x, own = block(x)
                largest.append(own)
        return self.head(self.norm(x)), jnp.asarray(largest)


def loss(model: Transformer, windows: jax.Array) -> learners.Loss:
    return dataclasses.replace(loss_with_attention(model, windows), aux={}, reduce={})


def loss_with_attention(model: Transformer, windows: jax.Array) -> learners.Loss:
    (logits, largest), targets = model.with_attention(windows[:, :-1]), windows[:, 1:]
    value = jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, targets))
    metrics = {"accuracy": jnp.mean(logits.argmax(-1) == targets)}
    return learners.Loss(value, metrics=metrics, aux={"largest": largest}, reduce={"largest": "max"})


def qk_clip(variables: Any, aux: dict[str, jax.Array], *, inputs: dict[str, jax.Array]) -> None:
    """Scales down each head whose logits exceed the input `qk_clip`, if the config has one (Kimi Team 2025)."""
    if "qk_clip" not in inputs:
        return
    factors = jnp.sqrt(inputs["qk_clip"] / jnp.maximum(aux["largest"], inputs["qk_clip"])).repeat(HEAD_SIZE, -1)
    blocks = variables["blocks"]
    for block, factor in [(blocks, factors)] if "query" in blocks else zip(blocks.values(), factors, strict=True):
        for name in ("query", "key"):
            block[name]["kernel"][...] *= factor[..., None, :]
            block[name]["bias"][...] *= factor


def evaluate(model: Transformer, windows: jax.Array) -> dict[str, Any]:
    result = loss(model, windows)
    return {"loss": result.value, **result.metrics}


def python_manual() -> str:
    # Some of its topics repeat others, which would leak into the held-out part.
    return "\n\n".join(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))


def task(data: str | None = None, batch_size: int = 16) -> learners.Task:
    """Learns a file, or else the reference manual that Python ships. The last tenth is held out."""
    text = np.frombuffer(Path(data).read_bytes() if data else python_manual().encode(), np.uint8)
    least = 3 * (CONTEXT + 1)
    if len(text) < least:
        raise learners.ConfigError(f"{data} has {len(text)} bytes, and the text task needs at least {least}.")
    cut = len(text) - max(len(text) // 10, CONTEXT + 1)
    train, held_out = (np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1) for part in (text[:cut], text[cut:]))
    held_out = held_out[:: max(CONTEXT, len(held_out) // 256)][:256].astype(np.int32)

    def batch(step: int, rows: slice) -> np.ndarray:
        return train[np.random.default_rng(step).integers(len(train), size=batch_size)[rows]].astype(np.int32)

    return learners.Task(
        init=lambda key: Transformer(nnx.Rngs(key)),
        loss=loss_with_attention,
        after_update=qk_clip,
        batch_size=batch_size,
        batch=batch,
        evaluate=evaluate,
        held_out=[held_out],
    )


def scanned_task(data: str | None = None, batch_size: int = 16) -> learners.Task:
    """The same model, with its blocks stacked for `scan`."""
    return dataclasses.replace(task(data, batch_size), init=lambda key: Transformer(nnx.Rngs(key), scanned=True))
