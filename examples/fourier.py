"""A Fourier layer, with a complex factor for each of its lowest modes, learns to shift a signal.

With plain optax you would conjugate the gradients first. Here the learner does.
"""

import jax
import jax.numpy as jnp
from flax import nnx

import learners


class Fourier(nnx.Module):
    def __init__(self, modes):
        self.factors = nnx.Param(jnp.ones(modes, jnp.complex64))
        self.bias = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        modes = jnp.fft.rfft(x)[:, : len(self.factors)] * self.factors[None]
        return jnp.fft.irfft(modes, x.shape[1]) + self.bias[...]


def loss_fn(model, x):
    return jnp.mean((model(x) - jnp.roll(x, 1, axis=1)) ** 2)


adam = {"optimizer": {"name": "adam", "learning_rate": 0.05}}
learner = learners.CompositeLearner({"rules": [{"learner": "all"}], "learners": {"all": adam}, "clip_global_norm": 1})
model, x = Fourier(modes=5), jax.random.normal(jax.random.key(0), (64, 8))
optimizer = learners.Optimizer(model, learner)
step = nnx.jit(lambda model, optimizer, x: optimizer.train_step(model, loss_fn, x))
for _ in range(200):
    metrics = step(model, optimizer, x)
assert metrics["loss"] < 1e-4
