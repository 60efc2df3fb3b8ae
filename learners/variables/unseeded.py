"""RNG state for an abstract model whose weights came without any. It passes through `jit`, but gives no numbers."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.random import define_prng_impl

from learners.errors import ConfigError


def _refuse(*_: object) -> NoReturn:
    raise ConfigError(
        "This model was loaded into abstract variables, so its RNG state has no seed. Call `nnx.reseed` before you "
        "train it, as in nnx.reseed(model, dropout=0); or give `load_variables` real RNG state."
    )


_REFUSING = define_prng_impl(key_shape=(2,), seed=_refuse, split=_refuse, random_bits=_refuse, fold_in=_refuse)


def value(like: jax.ShapeDtypeStruct, box: object) -> jax.Array:
    """An NNX variable holds an ordinary key, which can be saved, and `mark` makes it hand out a refusing one."""
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    return _refusing(like.shape) if is_key and not isinstance(box, nnx.RngKey) else jnp.zeros(like.shape, like.dtype)


def mark(variable: nnx.Variable[Any]) -> None:
    variable.set_metadata(on_get_value=_on_get, on_set_value=_on_set)


def unmark(variable: nnx.Variable[Any]) -> None:
    if variable.get_metadata().get("on_get_value") is _on_get:
        variable.del_metadata("on_get_value")
        variable.del_metadata("on_set_value")


def _refusing(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((*shape, 2), jnp.uint32), impl=_REFUSING)


def _on_get(variable: nnx.Variable[Any], key: Any) -> Any:
    return _refusing(key.shape) if isinstance(key, jax.Array) else key


def _on_set(variable: nnx.Variable[Any], key: Any) -> Any:
    unmark(variable)
    return key
