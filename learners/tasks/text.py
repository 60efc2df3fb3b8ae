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
from numpy.lib.stride_tricks import sliding_window_view

import learners

CONTEXT = 64
HEAD_SIZE = 32
_WINDOW = CONTEXT + 1  # the inputs, and one more byte as the last target
_MAX_HELD_OUT_WINDOWS = 256


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attn_norm = nnx.RMSNorm(width, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.query = nnx.Linear(width, width, rngs=rngs)
        self.key = nnx.Linear(width, width, rngs=rngs)
        self.value = nnx.Linear(width, width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the block's output, and each head's largest attention logit."""
        normed = self.attn_norm(x)
        shape_with_heads = (*x.shape[:2], -1, HEAD_SIZE)
        query = self.query(normed).reshape(shape_with_heads)
        key = self.key(normed).reshape(shape_with_heads)
        value = self.value(normed).reshape(shape_with_heads)

        # Only `qk_clip` needs these logits. The compiler drops the work if nothing reads them.
        products = jnp.einsum("bqhd,bkhd->bhqk", jax.lax.stop_gradient(query), jax.lax.stop_gradient(key))
        attention_logits = jnp.tril(products) / HEAD_SIZE**0.5

        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += self.out(attended.reshape(x.shape))
        hidden = nnx.relu(self.up(self.mlp_norm(x)))
        x += self.down(hidden)
        return x, attention_logits.max(axis=(0, 2, 3))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 96, depth: int = 2, scanned: bool = False) -> None:
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.position = nnx.Embed(CONTEXT, width, rngs=rngs)
        blocks = [Block(width, rngs) for _ in range(depth)]
        # The blocks are stacked after they are made, so that both forms start from the same weights.
        self.blocks = jax.tree.map(lambda *layers: jnp.stack(layers), *blocks) if scanned else nnx.List(blocks)
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        logits, _ = self.with_attention(tokens)
        return logits

    def with_attention(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the logits of the next bytes, and the largest attention logits by (layer, head)."""
        x = self.embed(tokens)
        positions = jnp.arange(tokens.shape[1])[None]
        x += self.position(positions)
        if isinstance(self.blocks, Block):  # stacked
            x, largest = nnx.scan(lambda x, block: block(x))(x, self.blocks)
        else:
            largest = []
            for block in self.blocks:
                x, largest_in_block = block(x)
                largest.append(largest_in_block)
        logits = self.head(self.norm(x))
        return logits, jnp.asarray(largest)


def loss(model: Transformer, windows: jax.Array) -> learners.Loss:
    """Returns the loss of predicting each next byte, without the attention logits."""
    return dataclasses.replace(loss_with_attention(model, windows), aux={}, reduce={})


def loss_with_attention(model: Transformer, windows: jax.Array) -> learners.Loss:
    """Returns the loss of predicting each next byte, with the largest attention logits as its `aux` for `qk_clip`."""
    logits, largest = model.with_attention(windows[:, :-1])
    targets = windows[:, 1:]
    value = jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, targets))
    metrics = {"accuracy": jnp.mean(logits.argmax(-1) == targets)}
    return learners.Loss(value, metrics=metrics, aux={"largest": largest}, reduce={"largest": "max"})


def qk_clip(variables: Any, aux: dict[str, jax.Array], *, inputs: dict[str, jax.Array]) -> None:
    """Scales down each head whose logits exceed the input `qk_clip`, if the config has one (Kimi Team 2025)."""
    if "qk_clip" not in inputs:
        return
    limit = inputs["qk_clip"]
    # A logit is the product of a query and a key, so each of the two gets the square root of the factor.
    head_factors = jnp.sqrt(limit / jnp.maximum(aux["largest"], limit))
    feature_factors = head_factors.repeat(HEAD_SIZE, axis=-1)
    blocks = variables["blocks"]
    if "query" in blocks:  # stacked
        _scale_queries_and_keys(blocks, feature_factors)
    else:
        for block, factors in zip(blocks.values(), feature_factors, strict=True):
            _scale_queries_and_keys(block, factors)


def _scale_queries_and_keys(block: Any, factors: jax.Array) -> None:
    for name in ("query", "key"):
        block[name]["kernel"][...] *= factors[..., None, :]
        block[name]["bias"][...] *= factors


def evaluate(model: Transformer, windows: jax.Array) -> dict[str, Any]:
    result = loss(model, windows)
    return {"loss": result.value, **result.metrics}


def python_manual() -> str:
    """Returns the text of the reference manual that Python ships."""
    paragraphs = []
    for topic in topics.values():
        paragraphs += topic.split("\n\n")
    # Some topics repeat others, which would leak into the held-out part.
    unique_paragraphs = dict.fromkeys(paragraphs)
    return "\n\n".join(unique_paragraphs)


def task(data: str | None = None, batch_size: int = 16) -> learners.Task:
    """Returns the task of learning the file `data`, or else Python's manual. The last tenth is held out."""
    content = Path(data).read_bytes() if data else python_manual().encode()
    text = np.frombuffer(content, np.uint8)
    min_length = 3 * _WINDOW
    if len(text) < min_length:
        raise learners.ConfigError(f"{data} has {len(text)} bytes, and the text task needs at least {min_length}.")

    held_out_length = max(len(text) // 10, _WINDOW)
    train_windows = sliding_window_view(text[:-held_out_length], _WINDOW)
    held_out_windows = sliding_window_view(text[-held_out_length:], _WINDOW)
    stride = max(CONTEXT, len(held_out_windows) // _MAX_HELD_OUT_WINDOWS)
    held_out = held_out_windows[::stride][:_MAX_HELD_OUT_WINDOWS].astype(np.int32)

    def batch(step: int, rows: slice) -> np.ndarray:
        rng = np.random.default_rng(step)
        starts = rng.integers(len(train_windows), size=batch_size)
        return train_windows[starts[rows]].astype(np.int32)

    return learners.Task(
        init=lambda rng: Transformer(nnx.Rngs(rng)),
        loss=loss_with_attention,
        after_update=qk_clip,
        batch_size=batch_size,
        batch=batch,
        evaluate=evaluate,
        held_out=[held_out],
    )


def scanned_task(data: str | None = None, batch_size: int = 16) -> learners.Task:
    """Returns the same task as `task`, with the model's blocks stacked for `scan`."""
    return dataclasses.replace(task(data, batch_size), init=lambda rng: Transformer(nnx.Rngs(rng), scanned=True))
