"""A task with the shapes of Llama 2, scanned and rematerialised, for `learners.fit`. It is compiled, never trained."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import learners
from scripts.workloads import llama

HEAD_SIZE, CONTEXT = 128, 2048


def normalized(x, norm):
    return (x * jax.lax.rsqrt(jnp.mean(jnp.float32(x) ** 2, -1, keepdims=True) + 1e-6)).astype(x.dtype) * norm["scale"]


def by_rows(x):
    return jax.lax.with_sharding_constraint(x, jax.P("fsdp"))


@jax.checkpoint
def block(x, layer):
    def dense(x, name):
        return by_rows(x @ layer[name]["kernel"])

    h = normalized(x, layer["attn_norm"])
    q, k, v = (dense(h, name).reshape(*x.shape[:2], -1, HEAD_SIZE) for name in ("query", "key", "value"))
    x += dense(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), "out")
    h = normalized(x, layer["mlp_norm"])
    return x + dense(jax.nn.silu(dense(h, "gate")) * dense(h, "up"), "down"), None


def loss(variables, tokens, key):
    params = variables["params"]
    x, _ = jax.lax.scan(block, by_rows(params["embedding"][tokens[:, :-1]]), params["blocks"])
    logits = by_rows(normalized(x, params["norm"]) @ params["head"]["kernel"])
    return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), tokens[:, 1:]).mean()


def task(size, batch_size):
    def init(key):
        params = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.bfloat16), llama(size))
        return {"params": params | {"blocks": jax.tree.map(lambda *x: jnp.stack(x), *params["blocks"].values())}}

    def batch(step, rows):
        return np.zeros((batch_size, CONTEXT + 1), np.int32)[rows]

    return learners.Task(init=init, loss=loss, batch_size=batch_size, batch=batch)
