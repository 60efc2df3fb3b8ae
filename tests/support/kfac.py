"""K-FAC in NumPy, and one step of ours to compare with it."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.helpers import (
    SGD,
    random_like,
    single,
)

PLAIN = {"damping": 0.1, "kl_clip": None, "inverse_period": 1}


def kfac(rate=1.0, config=None, **settings):
    return single(SGD | {"learning_rate": rate}, {"kfac": PLAIN | settings}, **(config or {}))


def natural(a, g, gradient, damping=0.1):
    """Solves with the explicit Kronecker product."""
    fisher = np.kron(a, g) + damping * np.eye(gradient.size)
    return np.linalg.solve(fisher, gradient.reshape(-1)).reshape(gradient.shape)


def joined(layer):
    kernel = np.float64(layer["kernel"]).reshape(-1, layer["kernel"].shape[-1])
    return np.vstack([kernel, layer["bias"]]) if "bias" in layer else kernel


def by_hand(rows, layer, examples):
    """A, G and the gradient, for a loss that is half the squared outputs, averaged over `examples`."""
    rows = np.hstack([rows, np.ones((len(rows), 1))]) if "bias" in layer else np.float64(rows)
    out = rows @ joined(layer)
    return rows.T @ rows / len(rows), out.T @ out / examples, rows.T @ out / examples


def one_step(learner, module, x, examples, apply=None):
    variables = random_like(module.init(jax.random.key(0), x), 0)

    def loss_fn(variables, batch, key):
        return jnp.sum(jnp.float32((apply or module.apply)(variables, batch)) ** 2) / (2 * examples)

    new, state, _ = learner.step(loss_fn, variables, learner.init(variables), x)
    return variables["params"], joined(variables["params"]) - joined(new["params"]), state
