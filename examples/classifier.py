"""A Linen classifier in the style of Flax's ImageNet example: BatchNorm, `pmap`, an EMA, and a run that resumes.

It writes `checkpoints/` and `ema.safetensors` into the working directory. The images are random, and their label is
their brightest channel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import jax_utils
from flax import linen as nn
from flax.training import common_utils

import learners

rate = {"name": "warmup_cosine_decay_schedule", "init_value": 0, "peak_value": 0.1}
rate |= {"warmup_steps": "1 epoch", "decay_steps": "100%"}
config = {
    "steps_per_epoch": 10,
    "total_steps": "4 epochs",
    "rules": [{"learner": "all"}],
    "learners": {"all": {"optimizer": {"name": "sgd", "learning_rate": rate, "momentum": 0.9, "nesterov": True}}},
    "averages": {"ema": {"decay": 0.9}},
}


class Net(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(8, (3, 3), use_bias=False)(images)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9, axis_name="batch")(x)
        return nn.Dense(3)(nn.relu(x).mean((1, 2)))


class TrainState(learners.TrainState):
    batch_stats: Any  # optional; it is kept equal to `variables["batch_stats"]`


def batch_at(step):
    images = np.random.default_rng(step).standard_normal((64, 4, 4, 3), np.float32)
    return common_utils.shard({"image": images, "label": images.sum((1, 2)).argmax(-1)})


def loss_fn(variables, batch, key):
    logits, mutated = model.apply(variables, batch["image"], train=True, mutable=["batch_stats"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    accuracy = jnp.mean(logits.argmax(-1) == batch["label"])  # the learner averages it over the replicas
    return learners.Loss(loss, state_updates=mutated, metrics={"accuracy": accuracy})


@functools.partial(jax.pmap, axis_name="batch", donate_argnums=0)
def train_step(state, batch):
    return state.train_step(loss_fn, batch, axis_name="batch")


model, learner = Net(), learners.CompositeLearner(config)
variables = model.init(jax.random.key(0), jnp.ones((1, 4, 4, 3)), train=False)
state = TrainState.create(apply_fn=model.apply, variables=variables, learner=learner)

with learners.Checkpointer("checkpoints", learner, keep=3) as checkpointer:
    if checkpointer.latest_step is not None:
        state = checkpointer.restore(state).train_state
    replicated = jax_utils.replicate(state)
    for step in range(int(state.step) + 1, learner.config.total_steps + 1):
        replicated = train_step(replicated, batch_at(step))
        if step % learner.config.steps_per_epoch == 0:
            state = jax_utils.unreplicate(replicated)
            checkpointer.save(state)
            print(f"step {step}: loss {state.metrics['loss']:.3f}, accuracy {state.metrics['accuracy']:.2f}")

learners.export_variables("ema.safetensors", state.eval_variables(average="ema"))
