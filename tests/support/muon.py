"""Muon's config, its iteration in NumPy, and its compiled update."""

import jax

from tests.support.helpers import (
    put,
    random_like,
)

MUON = {"name": "muon", "learning_rate": 0.02}


def compile_on(mesh, spec, tree, learner):
    variables = put({"params": tree}, mesh, spec)
    args = variables, learner.init(variables), put(random_like(tree, 1), mesh, spec)
    return jax.jit(learner.update).lower(*args).compile(), args


def in_float64(x, table):
    for a, b, c in table:
        x = a * x + (b * x @ x.T + c * x @ x.T @ x @ x.T) @ x
    return x
