"""The model shapes and the peer optimizers that the benchmarks and their guard tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import learners

# A large eps keeps rounding noise out of the check that both sides agree.
CHECKED = {
    "lamb": ({"learning_rate": 1e-3}, optax.lamb),
    "adabelief": ({"learning_rate": 1e-3, "eps": 1e-4}, optax.adabelief),
    "ademamix": ({"learning_rate": 1e-3, "eps": 1e-4}, optax.contrib.ademamix),
    "schedule_free_adamw": ({"learning_rate": 1e-3, "eps": 1e-4}, optax.contrib.schedule_free_adamw),
    "adagrad": ({"learning_rate": 1e-3}, optax.adagrad),
    "adafactor": ({"learning_rate": 1e-3}, optax.adafactor),
    "lars": ({"learning_rate": 1e-3}, optax.lars),
    "fromage": ({"learning_rate": 1e-3}, optax.fromage),
    "sm3": ({"learning_rate": 1e-3}, optax.sm3),
}


def transformer(layers, width):
    """16 leaves for each layer, and an embedding."""

    def dense(rows, columns):
        return {"kernel": (rows, columns), "bias": (columns,)}

    norm = {"scale": (width,), "bias": (width,)}
    block = {name: dense(width, width) for name in ("query", "key", "value", "out")}
    block |= {"up": dense(width, 4 * width), "down": dense(4 * width, width), "norm1": norm, "norm2": norm}
    return shapes({"embedding": (8 * width, width), "blocks": {str(index): block for index in range(layers)}})


def kernels(layers, width):
    blocks = transformer(layers, width)["blocks"].items()
    return {f"{index}_{name}": x["kernel"] for index, block in blocks for name, x in block.items() if "kernel" in x}


def llama(size):
    """The shapes of Llama 2 (Touvron et al. 2023)."""
    layers, width, hidden, keys = {"7B": (32, 4096, 11008, 4096), "70B": (80, 8192, 28672, 1024)}[size]
    kernels = {"query": (width, width), "key": (width, keys), "value": (width, keys), "out": (width, width)}
    kernels |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    block = {name: {"kernel": shape} for name, shape in kernels.items()}
    block |= {name: {"scale": (width,)} for name in ("attn_norm", "mlp_norm")}
    ends = {"embedding": (32000, width), "norm": {"scale": (width,)}, "head": {"kernel": (width, 32000)}}
    return shapes({**ends, "blocks": {str(index): block for index in range(layers)}})


def scanned_llama(size, mesh, axis=0, split=1):
    """Its blocks, stacked along `axis`, with the axis `split` of each stack split over the mesh."""
    blocks = llama(size)["blocks"]

    def stacked(x):
        shape = (*x.shape[:axis], len(blocks), *x.shape[axis:])
        spec = jax.P(*[None] * split, mesh.axis_names)
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    return {"blocks": jax.tree.map(stacked, blocks["0"])}


def upper_quarter(axis):
    """AdamW on the last 8 of 32 stacked layers."""
    rules = [{"match": r"blocks/(2[4-9]|3[01])/.*", "learner": "all"}, {"update": "none"}]
    stacks = [{"match": "blocks", "axis": axis}]
    return ours(single({"name": "adamw", "learning_rate": 1e-3}, stacks=stacks, rules=rules, clip_global_norm=1))


def shapes(tree):
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, jnp.float32), tree, is_leaf=lambda x: isinstance(x, tuple))


def filled(tree, seed=0, sharding=None):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jax.device_put(_noise(rng.integers(2**31), x.shape), sharding), tree)


@functools.partial(jax.jit, static_argnums=1)
def _noise(seed, shape):
    return 0.02 * jax.random.normal(jax.random.key(seed), shape)


def adam_groups(guarded):
    """Three Adam groups; if `guarded`, with a clip, a skip and an EMA."""
    config = {
        "rules": [
            {"match": "embedding", "learner": "embedding"},
            {"ndim": 2, "learner": "kernels"},
            {"learner": "rest"},
        ],
        "learners": {
            "embedding": {"optimizer": {"name": "adam", "learning_rate": 3e-3}},
            "kernels": {"optimizer": {"name": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1}},
            "rest": {"optimizer": {"name": "adam", "learning_rate": 1e-3}},
        },
    }
    guards = {"clip_global_norm": 1, "averages": {"ema": {"decay": 0.999}}}
    return learners.CompositeLearner(config | (guards if guarded else {"skip": {"nonfinite": False}}))


def optax_adam_groups(guarded):
    def label(path, leaf):
        return "embedding" if path[0].key == "embedding" else "kernels" if leaf.ndim == 2 else "rest"

    groups = {"embedding": optax.adam(3e-3), "kernels": optax.adamw(1e-3, weight_decay=0.1), "rest": optax.adam(1e-3)}
    tx = optax.partition(groups, lambda params: jax.tree.map_with_path(label, params))
    return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), tx), 10**9) if guarded else tx


def ours(learner, metrics=True):
    """`init(params)` and `step(carry, grads)`. A carry starts with the params, and a step's result with the carry."""

    def init(params):
        return params, learner.init({"params": params})

    def step(carry, grads):
        variables, state, report = learner.update({"params": carry[0]}, carry[1], grads)
        return (variables["params"], state), report if metrics else None

    return init, step


def peer(tx, ema=False):
    def init(params):
        return params, tx.init(params), jax.tree.map(jnp.copy, params) if ema else None

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state, optax.incremental_update(params, carry[2], 1 - 0.999) if ema else None), None

    return init, step


def single(optimizer, options=None, **config):
    learner = {"optimizer": optimizer, **(options or {})}
    return learners.CompositeLearner({"rules": [{"learner": "all"}], "learners": {"all": learner}} | config)
