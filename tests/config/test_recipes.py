import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from learners.config import files
from scripts.benchmarks import race
from tests.support.helpers import assert_close, random_like, random_tree, run, run_optax, sweep
from tests.support.recipe_models import model_for

every_recipe = sweep("name", sorted(path.stem for path in files.RECIPES.glob("*.yaml")))


@every_recipe
def test_every_recipe_lowers_for_a_tpu_and_a_gpu(name):
    learner, (variables, loss_fn) = learners.CompositeLearner(name), model_for(name)
    traced = jax.jit(learner.step, static_argnums=0).trace(
        loss_fn, variables, learner.init(variables), jnp.ones((8, 4))
    )
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.dot_general" in text
        assert not re.search("lapack|callback", text)


@every_recipe
@pytest.mark.device
def test_every_recipe_lowers_a_loss(name):
    learner, (variables, loss_fn), x = learners.CompositeLearner(name), model_for(name), random_tree(x=(8, 4))["x"]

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


@pytest.mark.slow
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


def by_hand(tx, tree, steps, after):
    state = None
    for step in range(steps):
        tree, state = run_optax(tx, tree, 1, state, step)
        tree = after(tree, step)
    return tree


def test_wgan_clips_the_critic_alone():
    tree = {"critic": random_tree(w=(9,)), "generator": random_tree(1, w=(9,))}
    clipped = by_hand(
        optax.rmsprop(5e-5), tree, 3, lambda x, _: x | {"critic": {"w": np.clip(x["critic"]["w"], -0.01, 0.01)}}
    )
    assert_close(run(learners.CompositeLearner("wgan"), {"params": tree}, 3)[0]["params"], clipped, 1e-6)


def test_edm2_normalises_each_output_channel():
    def normalised(kernel):
        return kernel / np.linalg.norm(np.reshape(kernel, (-1, kernel.shape[-1])), axis=0).reshape(1, -1)

    tree = {"conv": random_tree(kernel=(3, 3, 2, 4)), "dense": random_tree(kernel=(4, 2))}
    tx = optax.adam(lambda n: 0.1 * jnp.minimum(n, 1) / jnp.sqrt(1 + jnp.maximum(n - 1, 0) / 10), b2=0.99)
    expected = by_hand(tx, tree, 4, lambda x, _: jax.tree.map(lambda w: normalised(np.asarray(w)), x))
    learner = learners.CompositeLearner(learners.load_config("edm2", ["total_steps=100", "vars.lr=0.1"]))
    assert_close(run(learner, {"params": tree}, 4)[0]["params"], expected)


@pytest.mark.slow
def test_mup_divides_the_matrices_rates_by_the_width():
    tree = {"blocks": {"0": random_tree(kernel=(4, 8), bias=(8,))}, "embed": random_tree(embedding=(5, 4))}
    learner = learners.CompositeLearner(learners.load_config("mup", ["vars.width=1024", "total_steps=100"]))
    adam, expected = optax.chain(optax.clip_by_global_norm(1), optax.scale_by_adam(b2=0.95)), tree
    state = adam.init(tree)
    for step, warmup in enumerate([0, 0.5, 1, 1]):
        direction, state = adam.update(random_like(tree, step + 1), state)

        def moved(path, w, d, warmup=warmup):
            return w - warmup * (0.1 / 4 * d + 1e-4 * w if path[-1].key == "kernel" else 0.1 * d)

        expected = jax.tree.map_with_path(moved, expected, direction)
    assert_close(run(learner, {"params": tree}, 4, inputs={"lr": 0.1})[0]["params"], expected)


@pytest.mark.slow
def test_muon_with_the_manuals_qk_clip_caps_the_logits():
    scope, page = {"jnp": jnp}, (Path(__file__).parents[2] / "docs/steering.md").read_text()
    exec(re.search(r"def qk_clip.*?(?=```)", page, re.DOTALL)[0], scope)

    def largest(variables, x):
        q, k = (jnp.einsum("btf,fhd->bthd", x, variables["params"]["attention"][n]["kernel"]) for n in ("query", "key"))
        return jnp.einsum("bthd,bshd->hbts", q, k).max((1, 2, 3))

    def loss_fn(variables, x, key):
        logits = largest(variables, x)
        return learners.Loss(jnp.sum(jnp.sin(logits)), aux={"logits": logits}, reduce={"logits": "max"})

    kernel = random_tree(w=(4, 2, 3))["w"] * jnp.array([1.0, 9.0])[None, :, None]
    variables = {"params": {"attention": {name: {"kernel": kernel} for name in ("query", "key")}, "norm": jnp.ones(2)}}
    axes = "[{reduction_axis: 0, output_axis: [1, 2]}]"
    overrides = ["rules[0].match=attention/.*", f"learners.matrices.optimizer.muon_weight_dimension_numbers={axes}"]
    overrides += ["learners.rest.optimizer.mask=null", "microbatches=4", "inputs.qk_clip=100"]
    learner, x = (
        learners.CompositeLearner(learners.load_config("muon_clip", overrides)),
        random_tree(1, x=(4, 5, 4))["x"],
    )
    state = learner.init(variables)
    state = learner.update(variables, state, variables["params"])[1]  # past the rate of 0
    plain, clipped = (learner.step(loss_fn, variables, state, x, after_update=fn)[0] for fn in (None, scope["qk_clip"]))
    before = np.asarray(largest(variables, x))
    assert before[0] < 100 < before[1]
    factor = np.sqrt(np.minimum(1, 100 / before))[None, :, None]
    assert_close(clipped["params"]["attention"], jax.tree.map(lambda w: w * factor, plain["params"]["attention"]))
    assert largest(clipped, x)[1] == pytest.approx(100, rel=1e-3)


def test_fewer_steps_is_the_winner_of_the_race():
    winner = learners.load_config(race.config(race.TUNED["Muon"], 480))
    assert learners.load_config("fewer_steps").to_dict() == winner.to_dict() | {"vars": {"lr": 0.012, "muon_lr": 0.024}}


def test_lora_fits_qwix():
    """Tunix shows its optimizer only the adapters."""
    tx = learners.CompositeLearner(learners.load_config("lora", ["total_steps=10", "vars.lr=0.1"])).as_optax()
    adapters = {"attn": {"w_lora_a": jnp.zeros(2), "w_lora_b": jnp.zeros(2)}}
    grads = jax.tree.map(jnp.ones_like, adapters)
    updates, _ = tx.update(grads, tx.update(grads, tx.init(adapters), adapters)[1], adapters)
    assert_close(updates, {"attn": {"w_lora_a": jnp.full(2, -0.1), "w_lora_b": jnp.full(2, -0.4)}})


@sweep("name", ["pretrain", "maxtext_muon"])
def test_muon_gets_the_matrices_of_maxtext(name):
    """Its layers lie along axis 1."""
    axes = optax.contrib.MuonDimensionNumbers
    matrices = {
        "self_attention/query/kernel": ((8, 3, 2, 5), axes(0, (2, 3))),
        "self_attention/out/kernel": ((2, 3, 5, 8), axes((0, 2), 3)),
        "mlp/wo/kernel": ((6, 3, 8), axes(0, 2)),
        "moe_block/wi_0": ((4, 3, 8, 6), axes(2, 3)),
    }
    shapes = {f"decoder/layers/{path}": shape for path, (shape, _) in matrices.items()}
    others = {"decoder/layers/norm/scale": (8, 3), "decoder/logits_dense/kernel": (8, 9)}
    tree = random_tree(**shapes, **others)
    overrides = [
        f"learners.matrices.optimizer.{x}" for x in ("learning_rate=1", "weight_decay=0", "consistent_rms=0.2")
    ]
    learner = learners.CompositeLearner(learners.load_config(name, [*overrides, "clip_global_norm=null"]))
    ours = run(learner, {"params": tree}, 1)[0]["params"]
    numbers = dict(zip(shapes, (numbers for _, numbers in matrices.values()), strict=True)) | dict.fromkeys(others)
    theirs, _ = run_optax(optax.contrib.muon(1, consistent_rms=0.2, muon_weight_dimension_numbers=numbers), tree, 1)
    assert_close([ours[path] for path in shapes], [theirs[path] for path in shapes], 1e-4)
    assert_close([ours[path] for path in others], [tree[path] for path in others], 1e-3)
