"""Some of a model's first values, without building the others."""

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
    """They are made in their shards, and the compiler leaves the rest of `build` out."""
    if not keys:
        return {}

    def make() -> Flat:
        leaves = Variables(build()).leaves
        return {key: leaves[key] for key in keys}

    # Weights that `build` has loaded or closed over are passed in. As constants, the compiler would copy them.
    make_from, constants, shapes = analysis.hoist_constants(make)
    places = [shardings.get(key) for key in sorted(shapes)]
    run = jax.jit(make_from, out_shardings=places)
    made: Flat = jax.tree.unflatten(jax.tree.structure(shapes), run(list(map(_movable, constants))))
    return made


def _movable(constant: Any) -> Any:
    """An array that is tied to one device could not enter a program for the whole mesh."""
    is_tied = isinstance(constant, jax.Array) and constant.committed and constant.sharding.num_devices == 1
    return np.asarray(constant) if is_tied and not jnp.issubdtype(constant.dtype, jax.dtypes.prng_key) else constant
