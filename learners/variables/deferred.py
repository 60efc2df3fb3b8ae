"""Computes the initial values of some of a model's variables, without building the others."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.core.jaxprs import analysis
from learners.core.plan import Flat, LeafKey, PyTree
from learners.variables.containers import Variables


def values(build: Callable[[], PyTree], keys: Collection[LeafKey], shardings: Mapping[LeafKey, Sharding]) -> Flat:
    """Returns the leaves of `build()` with these keys, each made directly in its shards.

    `build` runs under `jit`, so the compiler leaves out the work for all other leaves.
    """
    if not keys:
        return {}

    def build_selected() -> Flat:
        leaves = Variables(build()).leaves
        return {key: leaves[key] for key in keys}

    # Weights that `build` has loaded or closed over are passed in. As constants, the compiler would copy them.
    build_from_constants, constants, shapes = analysis.hoist_constants(build_selected)
    out_shardings = [shardings.get(key) for key in sorted(shapes)]  # JAX flattens a dict in the order of its keys
    arguments = [_uncommit(constant) for constant in constants]
    arrays = jax.jit(build_from_constants, out_shardings=out_shardings)(arguments)
    selected: Flat = jax.tree.unflatten(jax.tree.structure(shapes), arrays)
    return selected


def _uncommit(constant: Any) -> Any:
    """Moves an array that is committed to one device to the host, from where it can enter a program for a mesh."""
    is_on_one_device = isinstance(constant, jax.Array) and constant.committed and constant.sharding.num_devices == 1
    if is_on_one_device and not jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return np.asarray(constant)
    return constant
