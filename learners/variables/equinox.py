"""Recognises Equinox models, which hold functions and settings among their leaves. Equinox is not imported."""

import jax

from learners.core.paths import names
from learners.core.plan import PyTree

FIX = (
    "For an Equinox model, take `params, static = eqx.partition(model, eqx.is_array)`, pass {'params': params}, "
    "and call `eqx.combine(variables['params'], static)` in the loss."
)


def is_module(node: object) -> bool:
    return any(base.__module__.startswith("equinox.") for base in type(node).__mro__)


def settings(tree: PyTree) -> list[str]:
    """The paths of Python floats in Equinox modules, such as a dropout rate. They would pass for weights."""
    found = []
    for path, module in jax.tree.leaves_with_path(tree, is_leaf=is_module):
        leaves = jax.tree.leaves_with_path(module) if is_module(module) else []
        found += ["/".join(names((*path, *inner))[1:]) for inner, value in leaves if type(value) is float]
    return found
