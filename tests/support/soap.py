"""SOAP in NumPy, as its paper gives it."""

import jax
import numpy as np

from tests.support.helpers import (
    random_like,
)

SOAP = {"name": "soap", "learning_rate": 0.05, "precondition_period": 2}


def by_the_paper(weights, grads, period=2, largest=4096, b1=0.95, b2=0.95, factor_decay=0.95, weight_decay=0.0):
    """Algorithms 3 and 4 of Vyas et al. in float64, with the first step and the sorting of the authors' code."""
    w, sides = np.float64(weights), [side for side in (0, 1) if weights.shape[side] <= largest]
    m, v = np.zeros_like(w), np.zeros_like(w)
    factors, q = [0, 0], [np.eye(size) for size in w.shape]
    for t, g in enumerate(np.float64(grads)):
        change = 0
        if t:
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (q[0].T @ g @ q[1]) ** 2
            change = q[0] @ (q[0].T @ m @ q[1] / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)) @ q[1].T
        w = w - 0.05 * (change + weight_decay * w)
        for side in sides:
            factors[side] = factor_decay * factors[side] + (1 - factor_decay) * (g.T @ g if side else g @ g.T)
            if t == 0:
                q[side] = np.linalg.eigh(factors[side])[1][:, ::-1]
            elif t % period == 0:
                order = np.argsort(-np.diag(q[side].T @ factors[side] @ q[side]))
                q[side], v = np.linalg.qr(factors[side] @ q[side][:, order])[0], v.take(order, side)
    return w


def gradients(tree, steps):
    return jax.tree.map(lambda *each: np.stack(each), *(random_like(tree, step + 1) for step in range(steps)))
