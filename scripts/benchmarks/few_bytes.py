"""The benchmark's rows that train a whole model, in bfloat16: by default, with master weights, and so on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import learners
from learners.tasks import text

MASTER = {"master_weights": True, "state_dtype": "float32"}
FEW = {"master_weights": False, "state_dtype": "int8"}
DEFAULTS = {"state_dtype": "float32"}
STORAGE = {
    "float32": (jnp.float32, DEFAULTS),
    "bfloat16": (jnp.bfloat16, DEFAULTS),
    "nearest": (jnp.bfloat16, DEFAULTS | {"rounding": "nearest"}),
    "master weights": (jnp.bfloat16, MASTER),
    "few bytes": (jnp.bfloat16, FEW),
}


def configured(recipe, options, overrides=()):
    (name,) = learners.load_config(recipe).learners
    own = [f"learners.{name}.{key}={value}" for key, value in options.items()]
    return learners.CompositeLearner(learners.load_config(recipe, [*overrides, *own]))


def compare_losses(title, recipe, overrides, make_model, loss, make_batches, held_out):
    """Every side computes in float32, so that only what is stored differs."""
    print(f"\n{title}: held-out loss for 3 seeds")
    graphdef, reference = nnx.graphdef(make_model(0)), None

    def loss_fn(variables, batch, key=None):
        return loss(nnx.merge(graphdef, optax.tree.cast(variables, jnp.float32)), batch)

    score = jax.jit(loss_fn)
    for name, (dtype, options) in STORAGE.items():
        learner, losses = configured(recipe, options, overrides), []
        step = jax.jit(lambda run, batch, learner=learner: learner.step(loss_fn, *run, batch)[:2], donate_argnums=0)
        for seed in range(3):
            variables = optax.tree.cast(nnx.state(make_model(seed)), dtype)
            run = variables, learner.init(variables)
            for batch in make_batches(seed):
                run = step(run, batch)
            losses.append(np.mean([score(run[0], batch) for batch in held_out]))
        reference = reference or np.mean(losses)
        each = ", ".join(f"{value:.4f}" for value in losses)
        print(f"  {name:<16}{np.mean(losses):.4f} ({np.mean(losses) / reference - 1:+.2%}): {each}", flush=True)


def few_bytes_text():
    task = text.task()
    compare_losses(
        "The text task, 400 steps",
        "few_bytes",
        [],
        lambda seed: task.init(jax.random.key(seed)),
        lambda model, batch: task.loss(model, batch).value,
        lambda seed: (task.batch(400 * seed + step, slice(None)) for step in range(400)),
        task.held_out,
    )


def few_bytes_gpt2():
    from examples import gpt2  # it needs the `finetune` extra

    train, held_out = gpt2.read_windows()
    compare_losses(
        "The distilgpt2 fine-tune",
        "finetune",
        gpt2.UPPER_HALF,
        lambda seed: gpt2.pretrained(),
        gpt2.loss_fn,
        lambda seed: train[np.random.default_rng(seed).integers(len(train), size=(gpt2.STEPS, gpt2.BATCH))],
        held_out.reshape(-1, gpt2.BATCH, gpt2.CONTEXT + 1),
    )
