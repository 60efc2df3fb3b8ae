"""A transformer of 1.2B float32 parameters, which computes in bfloat16 and scans its layers. It is only compiled.

Its functions need a current mesh with the axis `data`, which splits the batch.
"""

import math

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from scripts.benchmarks.workloads import shapes

LAYERS = 16
WIDTH = 2048
HEAD_WIDTH = 128
HIDDEN = 8192
VOCABULARY = 32000
LENGTH = 1024
PADDING = 0

PARAMS = shapes(
    {
        "embed": (VOCABULARY, WIDTH),
        "head": (WIDTH, VOCABULARY),
        "layers": {
            "n1": (LAYERS, WIDTH),
            "qkv": (LAYERS, WIDTH, 3 * WIDTH),
            "out": (LAYERS, WIDTH, WIDTH),
            "n2": (LAYERS, WIDTH),
            "up": (LAYERS, WIDTH, 2 * HIDDEN),
            "down": (LAYERS, HIDDEN, WIDTH),
        },
    }
)
PARAMETER_COUNT = sum(math.prod(param.shape) for param in jax.tree.leaves(PARAMS))


def fsdp_spec(shape):
    """Splits the rows of each matrix. The norms' scales, with a row for each layer, stay whole."""
    if len(shape) == 3:
        return P(None, "data")
    if len(shape) == 2 and shape[0] != LAYERS:
        return P("data")
    return P()


def split_by_batch(x):
    """Without it, the compiler may answer split weights by splitting activations along their features."""
    return jax.lax.with_sharding_constraint(x, P("data"))


def dense(x, kernel):
    return x @ kernel.astype(jnp.bfloat16)


def rms_norm(x, scale):
    x = x.astype(jnp.float32)
    mean_square = jnp.mean(x**2, axis=-1, keepdims=True)
    normalized = x * jax.lax.rsqrt(mean_square + 1e-6)
    return (normalized * scale[None, None]).astype(jnp.bfloat16)


def attention(x, layer):
    qkv = split_by_batch(dense(rms_norm(x, layer["n1"]), layer["qkv"]))
    qkv = qkv.reshape(len(x), LENGTH, 3, -1, HEAD_WIDTH)
    query, key, value = jnp.moveaxis(qkv, 2, 0)
    scores = jnp.einsum("bthd,bshd->bhts", query, key).astype(jnp.float32)
    probabilities = jax.nn.softmax(scores / math.isqrt(HEAD_WIDTH))
    heads = jnp.einsum("bhts,bshd->bthd", probabilities.astype(jnp.bfloat16), value)
    return split_by_batch(dense(heads.reshape(x.shape), layer["out"]))


def mlp(x, layer):
    hidden = split_by_batch(dense(rms_norm(x, layer["n2"]), layer["up"]))
    gate, up = jnp.split(hidden, 2, axis=-1)
    return dense(jax.nn.silu(gate) * up, layer["down"])


def block(x, layer):
    x = x + attention(x, layer)
    x = x + mlp(x, layer)
    return split_by_batch(x), None


def token_losses(params, tokens):
    x = split_by_batch(params["embed"].astype(jnp.bfloat16)[tokens])
    x, _ = jax.lax.scan(jax.checkpoint(block, prevent_cse=False), x, params["layers"])
    logits = split_by_batch(dense(x, params["head"])).astype(jnp.float32)
    labels = jnp.roll(tokens, -1, axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def mean_loss(params, tokens):
    return token_losses(params, tokens).mean()


def masked_loss(params, tokens):
    """The mean over the tokens that are not padding, and their number."""
    mask = (tokens != PADDING).astype(jnp.float32)
    weight = mask.sum()
    total = jnp.sum(mask * token_losses(params, tokens))
    return total / jnp.maximum(weight, 1), weight
