"""Recognises Equinox models, which hold functions and settings among their leaves. Equinox is not imported."""

from typing import Any

import jax

from learners.arrays.trees import names
from learners.plan import PyTree

FIX = (
    "For an Equinox model, take `params, static = eqx.partition(model, eqx.is_array)`, pass {'params': params}, "
    "and call `eqx.combine(variables['params'], static)` in the loss."
)


def is_module(node: object) -> bool:
    return any(base.__module__.startswith("equinox.") for base in type(node).__mro__)


def matrices(module: Any) -> dict[str, int]:
    """The fields of one of Equinox's own layers that hold (outputs, inputs, ...), each with its number of axes."""
    kinds = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("equinox.")}
    if kinds & {"Conv", "ConvTranspose"}:
        return {"weight": module.num_spatial_dims + 2}
    if kinds & {"GRUCell", "LSTMCell"}:
        return {"weight_ih": 2, "weight_hh": 2}
    return {"weight": 2} if "Linear" in kinds else {}


def settings(tree: PyTree) -> list[str]:
    """The paths of Python floats in Equinox modules, such as a dropout rate. They would pass for weights."""
    found = []
    for path, module in jax.tree.leaves_with_path(tree, is_leaf=is_module):
        leaves = jax.tree.leaves_with_path(module) if is_module(module) else []
        found += ["/".join(names((*path, *inner))[1:]) for inner, value in leaves if type(value) is float]
    return found
