"""A small model for each recipe."""

import jax.numpy as jnp

from tests.support.helpers import random_tree

LAYERS = ["stem", "blocks/0", "blocks/1", "head", "actor/0", "critic/0", "generator/0", "discriminator/0"]
OWN = {"td3": LAYERS[4:6], "gan": LAYERS[6:], "wgan": ["generator/0", "critic/0"]}
OWN["maxtext_muon"] = ["decoder/layers_0/mlp", "head"]


def model_for(name):
    """Variables that the recipe fits, and a loss."""
    layers = OWN.get(name, LAYERS[:4])
    shapes = {f"{layer}/{leaf}": shape for layer in layers for leaf, shape in (("kernel", (4, 4)), ("bias", (4,)))}
    variables = {
        "params": random_tree(
            **shapes, **{"norm_0/scale": (4,), "x/lora_b": (4,)} if name in ("kfac", "lora", "tunix_lora") else {}
        )
    }
    if name == "kfac":
        del variables["params"]["x/lora_b"]

    def loss_fn(variables, x, key):
        p = variables["params"]
        outputs = [x @ p[f"{layer}/kernel"] + p[f"{layer}/bias"][None] for layer in layers]
        return sum(jnp.mean(out**2) for out in outputs) + jnp.sum(p.get("x/lora_b", 0.0) ** 2)

    return variables, loss_fn
