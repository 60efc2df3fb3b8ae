"""RNG state for an abstract model whose weights came without any. It passes through `jit`, but gives no numbers."""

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


_REFUSING = define_prng_impl(key_shape=(2,), seed=_refuse, split=_refuse, random_bits=_refuse, fold_in=_refuse)
_NO_SEED = np.uint32(2**32 - 1)
"""Every word of a key that stands in for a missing one."""


def value(like: jax.ShapeDtypeStruct, box: object) -> jax.Array:
    """An NNX variable holds an ordinary key, which can be saved. `mark` makes it hand out a refusing one."""
    if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype)
    if not isinstance(box, nnx.RngKey):
        return _refusing(like.shape)
    key = jnp.zeros(like.shape, like.dtype)
    return jax.random.wrap_key_data(jax.random.key_data(key) + _NO_SEED, impl=jax.random.key_impl(key))


def mark(tree: PyTree) -> None:
    """In place, for the keys that have no seed. Others lose the mark, since a restore may have given them one."""
    for box in Variables(tree).boxes.values():
        if isinstance(box, nnx.RngKey):
            _unmark(box)
            key = box.get_value()
            if not isinstance(key, jax.core.Tracer) and jnp.all(jax.random.key_data(key) == _NO_SEED):
                box.set_metadata(on_get_value=_on_get, on_set_value=_on_set)


def _unmark(variable: nnx.Variable[Any]) -> None:
    if variable.get_metadata().get("on_get_value") is _on_get:
        variable.del_metadata("on_get_value")
        variable.del_metadata("on_set_value")


def _refusing(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((*shape, 2), jnp.uint32), impl=_REFUSING)


def _on_get(variable: nnx.Variable[Any], key: Any) -> Any:
    return _refusing(key.shape) if isinstance(key, jax.Array) else key


def _on_set(variable: nnx.Variable[Any], key: Any) -> Any:
    _unmark(variable)
    return key
