import jax
import jax.numpy as jnp
import optax
import pytest

import learners
from learners.config import files
from tests.helpers import assert_close, random_like, random_tree, run

LAYERS = ["stem", "blocks/0", "blocks/1", "head", "actor/0", "critic/0", "generator/0", "discriminator/0"]
OWN = {"td3": LAYERS[4:6], "gan": LAYERS[6:]}


@pytest.mark.parametrize("name", sorted(path.stem for path in files.RECIPES.glob("*.yaml")))
def test_every_recipe_lowers_a_loss(name):
    layers = OWN.get(name, LAYERS[:4])
    shapes = {f"{layer}/{leaf}": shape for layer in layers for leaf, shape in (("kernel", (4, 4)), ("bias", (4,)))}
    variables = {
        "params": random_tree(**shapes, **{"norm_0/scale": (4,), "x/lora_b": (4,)} if name in ("kfac", "lora") else {})
    }
    if name == "kfac":
        del variables["params"]["x/lora_b"]

    def loss_fn(variables, x, key):
        p = variables["params"]
        outputs = [x @ p[f"{layer}/kernel"] + p[f"{layer}/bias"][None] for layer in layers]
        return sum(jnp.mean(out**2) for out in outputs) + jnp.sum(p.get("x/lora_b", 0.0) ** 2)

    learner, x = learners.CompositeLearner(name), random_tree(x=(8, 4))["x"]

    def body(carry, _):
        *carry, metrics = learner.step(loss_fn, *carry, x)
        return tuple(carry), metrics["loss"]

    (_, state), losses = jax.lax.scan(body, (variables, learner.init(variables)), length=50)
    assert state.applied == 50
    assert losses[-1] < losses[0]


BY_HAND = {
    "diffusion": optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.warmup_constant_schedule(0, 2e-4, 5000), weight_decay=0)
    ),
    "distillation": optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(5e-5, 0, 50_000), weight_decay=0)
    ),
    "consistency": optax.chain(optax.scale_by_radam(), optax.add_decayed_weights(0), optax.scale(-2e-4)),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_the_diffusion_recipes_equal_their_optax_chains(name):
    learner, tx, tree = learners.CompositeLearner(name), BY_HAND[name], {"w": jnp.zeros(16)}
    variables, state = run(learner, {"params": tree}, 50)
    decays = {"ema": 0.9999} | ({"target": 0.99} if name == "consistency" else {})
    copies, opt_state = dict.fromkeys(decays, tree), tx.init(tree)
    for step in range(50):
        updates, opt_state = tx.update(random_like(tree, step + 1), opt_state, tree)
        tree = optax.apply_updates(tree, updates)
        copies = {key: optax.incremental_update(tree, copy, 1 - decays[key]) for key, copy in copies.items()}
    ours = [variables, *(learner.eval_variables(variables, state, average=key) for key in decays)]
    for actual, expected in zip(ours, [tree, *copies.values()], strict=True):
        size = jnp.abs(expected["w"]).max()
        assert_close(actual["params"]["w"] / size, expected["w"] / size, 1e-4)
