"""A physics-informed network in float64. Adam finds the basin, and L-BFGS the digits.

It solves u'' = -pi² sin(pi x), with u = 0 at both ends. Flax makes float32 weights even under x64, unless it is given
`param_dtype`.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn

import learners

jax.config.update("jax_enable_x64", True)
model = nn.Sequential([nn.Dense(16, param_dtype=jnp.float64), nn.tanh, nn.Dense(1, param_dtype=jnp.float64)])
points = jnp.linspace(0, 1, 32)
first = model.init(jax.random.key(0), points[:1])


def u(variables, x):
    return x * (1 - x) * model.apply(variables, x[None])[0]


def loss_fn(variables, points, key):
    curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(variables, points)
    return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * points)) ** 2)


def train(variables, options, steps):
    learner = learners.CompositeLearner({"rules": [{"learner": "all"}], "learners": {"all": options}})
    ts = learners.TrainState.create(apply_fn=model.apply, variables=variables, learner=learner)
    return jax.lax.fori_loop(0, steps, lambda _, ts: ts.train_step(loss_fn, points), ts).variables


rough = train(first, {"optimizer": {"name": "adam", "learning_rate": 0.01}}, 200)
fine = train(rough, {"optimizer": {"name": "lbfgs"}, "reuse_gradient": True}, 300)  # the points never change
assert abs(u(fine, points[10]) - jnp.sin(jnp.pi * points[10])) < 1e-4
