"""The types that `state_dtype` may name, and what each does to the arrays of each role."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.optimizers.traits import Role


class Code(NamedTuple):
    """Stores a matrix as small codes, with a float32 scale for each row: the largest size in that row.

    The scale is never 0, an unsigned code gets no negative value, and the codec casts the result. A code for second
    moments must not round a positive value to 0.
    """

    dtype: np.dtype
    """A checkpoint records only this. So no two codes have the same, and a released code never changes."""
    encode: Callable[[jax.Array, jax.Array, jax.Array | float], jax.Array]
    """`encode(values, scale, chance)`. To round stochastically, go up if the fraction exceeds `chance`, in (0, 1)."""
    decode: Callable[[jax.Array], jax.Array]
    """From the codes, as float32, to the values' shares of their scale."""


# A signed moment is `scale * (code / 127)**4` with the code's sign, and a second moment `scale * (code / 255)**8`. So
# neighbouring codes are 3% apart at the top, and still tell apart gradients a million times below their row's largest.


def _signed_share(codes: jax.Array) -> jax.Array:
    root = codes * np.float32(1 / 127)
    return root * root * root * jnp.abs(root)


def _squared_share(codes: jax.Array) -> jax.Array:
    root = codes * np.float32(1 / 255)
    return jnp.square(jnp.square(root * root))


def _rounded(
    shares: jax.Array, codes: jax.Array, top: int, share_of: Callable[[jax.Array], jax.Array], chance: jax.Array | float
) -> jax.Array:
    """The chance is compared with the values and not with their roots, which would be biased."""
    below = jnp.minimum(jnp.floor(codes), top - 1)
    low, high = share_of(below), share_of(below + 1)
    return below + (shares - low > (high - low) * chance)


def _signed_codes(values: jax.Array, scale: jax.Array, chance: jax.Array | float) -> jax.Array:
    shares = jnp.abs(values) / scale
    codes = _rounded(shares, jnp.sqrt(jnp.sqrt(shares)) * 127, 127, _signed_share, chance)
    return jnp.where(values < 0, -codes, codes)


def _squared_codes(values: jax.Array, scale: jax.Array, chance: jax.Array | float) -> jax.Array:
    shares = values / scale
    codes = _rounded(shares, jnp.sqrt(jnp.sqrt(jnp.sqrt(shares))) * 255, 255, _squared_share, chance)
    # Below code 8, the roots of neighbouring second moments would be more than 1.6 times apart, and rounding down would
    # make an update that much larger. Smaller ones, under 1e-12 of their row's largest, are raised to it.
    return jnp.where(values > 0, jnp.maximum(codes, 8), 0)


STORAGE: dict[str, Mapping[Role | None, np.dtype | Code]] = {
    "float64": dict.fromkeys(("moment", "second_moment", None), np.dtype("float64")),
    "float32": dict.fromkeys(("moment", "second_moment", None), np.dtype("float32")),
    "bfloat16": dict.fromkeys(("moment", "second_moment", None), jnp.dtype("bfloat16")),
    # In float16 the square of 1e-4 is 0, and Adam would divide by that. State of unknown role may hold squares too.
    "float16": {"moment": np.dtype("float16")},
    "int8": {
        "moment": Code(np.dtype("int8"), _signed_codes, _signed_share),
        "second_moment": Code(np.dtype("uint8"), _squared_codes, _squared_share),
    },
}
"""By role. An array of any other role stays as it is, and so does a vector that a code is meant for."""

CODES = {code.dtype: code for by_role in STORAGE.values() for code in by_role.values() if isinstance(code, Code)}


def has_codes(state_dtype: str | None) -> bool:
    return state_dtype is not None and any(isinstance(form, Code) for form in STORAGE[state_dtype].values())


def is_coarse(state_dtype: str | None) -> bool:
    """Whether a moment that is small enough keeps none of its digits."""
    return state_dtype == "float16" or has_codes(state_dtype)
