"""DPO: tunes a scanned model on preferences, beside a frozen copy of itself.

The copy goes in as `constants`, through the jitted function's arguments: by closure, its weights would become a part of
the program. Each update is made from four calls, which count by their tokens.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import learners


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(16, 8, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, tokens):
        scan = nnx.scan(lambda x, layer: x + nnx.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        logits = self.embed.attend(scan(self.embed(tokens[..., :-1]), self.layers))
        return jnp.take_along_axis(nnx.log_softmax(logits), tokens[..., 1:, None], -1)[..., 0]


def loss_fn(model, tokens, constants):
    """`tokens` is (pairs, chosen and rejected, length), and 0 is padding."""
    mask = tokens[..., 1:] > 0
    chosen, rejected = jnp.sum(mask * (model(tokens) - constants(tokens)), -1).T
    counts = mask.sum((1, 2))
    return learners.Loss(
        jnp.average(-nnx.log_sigmoid(0.1 * (chosen - rejected)), weights=counts),
        weight=counts.sum(),
        metrics={"accuracy": jnp.mean(chosen > rejected)},
        reduce={"accuracy": "row_mean"},
    )


adam = {"optimizer": {"name": "adam", "learning_rate": 0.01}}
config = {"stacks": [{"match": "layers"}], "rules": [{"learner": "all"}], "learners": {"all": adam}, "accumulate": 4}
model = Model(nnx.Rngs(0))
reference, optimizer = nnx.clone(model), learners.Optimizer(model, learners.CompositeLearner(config))


@nnx.jit
def step(model, optimizer, reference, tokens, is_last):
    return optimizer.train_step(model, loss_fn, tokens, constants=reference, flush=is_last)


batches = np.random.default_rng(0).integers(16, size=(10, 4, 2, 6))
for index, tokens in enumerate(batches):
    metrics = step(model, optimizer, reference, tokens, index == len(batches) - 1)
assert optimizer.state.applied == 3  # from 4, 4 and 2 calls
