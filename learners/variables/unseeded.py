"""Makes RNG state for an abstract model whose weights were loaded without any.

Such state passes through `jit`, so the model can be evaluated. Drawing a number from it raises an error that asks for a
seed.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.random import define_prng_impl

from learners.core.plan import PyTree
from learners.errors import ConfigError
from learners.variables.containers import Variables


def _refuse(*_: object) -> NoReturn:
    raise ConfigError(
        "This model was loaded into abstract variables, so its RNG state has no seed. Call `nnx.reseed` before you "
        "train it, with a seed for each stream of its `nnx.Rngs`, as in nnx.reseed(model, default=0, dropout=1). Or "
        "give `load_variables` real RNG state."
    )


_REFUSING_PRNG = define_prng_impl(key_shape=(2,), seed=_refuse, split=_refuse, random_bits=_refuse, fold_in=_refuse)
_NO_SEED = np.uint32(2**32 - 1)
"""The value of every word of a PRNG key that stands in for a missing one."""


def value(like: jax.ShapeDtypeStruct, box: object) -> jax.Array:
    """Returns a stand-in for a missing array of RNG state. `box` is the variable around the array, if it has one."""
    if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype)
    if not isinstance(box, nnx.RngKey):
        return _refusing_rng(like.shape)
    # An NNX variable holds an ordinary PRNG key, which can be saved. `mark` makes it hand out a refusing one.
    zero_rng = jnp.zeros(like.shape, like.dtype)
    words = jax.random.key_data(zero_rng) + _NO_SEED
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(zero_rng))


def mark(tree: PyTree) -> None:
    """Makes each `nnx.RngKey` that has no seed hand out a refusing PRNG key until it is set. Works in place.

    The others lose that mark, since a restore may have given them a seed.
    """
    for box in Variables(tree).boxes.values():
        if not isinstance(box, nnx.RngKey):
            continue
        _unmark(box)
        rng = box.get_value()
        if not isinstance(rng, jax.core.Tracer) and jnp.all(jax.random.key_data(rng) == _NO_SEED):
            box.set_metadata(on_get_value=_on_get, on_set_value=_on_set)


def _unmark(variable: nnx.Variable[Any]) -> None:
    if variable.get_metadata().get("on_get_value") is _on_get:
        variable.del_metadata("on_get_value")
        variable.del_metadata("on_set_value")


def _refusing_rng(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((*shape, 2), jnp.uint32), impl=_REFUSING_PRNG)


def _on_get(variable: nnx.Variable[Any], rng: Any) -> Any:
    return _refusing_rng(rng.shape) if isinstance(rng, jax.Array) else rng


def _on_set(variable: nnx.Variable[Any], rng: Any) -> Any:
    _unmark(variable)
    return rng
