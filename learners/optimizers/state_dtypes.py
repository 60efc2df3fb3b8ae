"""The types that `state_dtype` may name, and what each does to the arrays of each role."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.optimizers.traits import Role


class Code(NamedTuple):
    """A way to store a matrix as small codes, with a float32 scale for each row: the largest magnitude in that row.

    A code can rely on three things: its scale is never 0, it gets no negative value if it is unsigned, and the codec
    casts its result to `dtype`. A code for second moments must not round a positive value to 0.
    """

    dtype: np.dtype
    """The type of the codes. A checkpoint records only this, so it is unique, and a released code never changes."""
    encode: Callable[[jax.Array, jax.Array, jax.Array | float], jax.Array]
    """`encode(values, scale, chance)` returns the codes.

    A value between two codes goes up if its fraction of the way exceeds `chance`. That is 0.5 for rounding to the
    nearest, and uniform in (0, 1) for stochastic rounding.
    """
    decode: Callable[[jax.Array], jax.Array]
    """`decode(codes)` takes the codes as float32, and returns each value's share of its scale: `value / scale`."""


# A signed moment is `scale * (code / 127)**4` with the code's sign, and a second moment `scale * (code / 255)**8`. So
# neighbouring codes are 3% apart at the top, and still tell apart gradients a million times below their row's largest.
_TOP_SIGNED_CODE = 127
_TOP_UNSIGNED_CODE = 255


def _decode_moment(codes: jax.Array) -> jax.Array:
    root = codes * np.float32(1 / _TOP_SIGNED_CODE)
    return root * root * root * jnp.abs(root)


def _decode_second_moment(codes: jax.Array) -> jax.Array:
    root = codes * np.float32(1 / _TOP_UNSIGNED_CODE)
    return jnp.square(jnp.square(root * root))


def _encode_moment(values: jax.Array, scale: jax.Array, chance: jax.Array | float) -> jax.Array:
    shares = jnp.abs(values) / scale
    exact_codes = jnp.sqrt(jnp.sqrt(shares)) * _TOP_SIGNED_CODE
    codes = _round_codes(shares, exact_codes, _TOP_SIGNED_CODE, _decode_moment, chance)
    return jnp.where(values < 0, -codes, codes)


def _encode_second_moment(values: jax.Array, scale: jax.Array, chance: jax.Array | float) -> jax.Array:
    shares = values / scale
    exact_codes = jnp.sqrt(jnp.sqrt(jnp.sqrt(shares))) * _TOP_UNSIGNED_CODE
    codes = _round_codes(shares, exact_codes, _TOP_UNSIGNED_CODE, _decode_second_moment, chance)
    # Below code 8, the roots of neighbouring second moments would be more than 1.6 times apart, and rounding down would
    # make an update that much larger. Smaller ones, under 1e-12 of their row's largest, are raised to it.
    return jnp.where(values > 0, jnp.maximum(codes, 8), 0)


def _round_codes(
    shares: jax.Array,
    exact_codes: jax.Array,
    top_code: int,
    decode: Callable[[jax.Array], jax.Array],
    chance: jax.Array | float,
) -> jax.Array:
    """Rounds fractional codes up or down to whole ones."""
    code_below = jnp.minimum(jnp.floor(exact_codes), top_code - 1)
    # The fraction is measured between the decoded values. Between the codes, which are their roots, it would be biased.
    share_below = decode(code_below)
    share_above = decode(code_below + 1)
    rounds_up = shares - share_below > (share_above - share_below) * chance
    return code_below + rounds_up


STORAGE: dict[str, Mapping[Role | None, np.dtype | Code]] = {
    "float64": dict.fromkeys(("moment", "second_moment", None), np.dtype("float64")),
    "float32": dict.fromkeys(("moment", "second_moment", None), np.dtype("float32")),
    "bfloat16": dict.fromkeys(("moment", "second_moment", None), jnp.dtype("bfloat16")),
    # In float16 the square of 1e-4 is 0, and Adam would divide by that. State of unknown role may hold squares too.
    "float16": {"moment": np.dtype("float16")},
    "int8": {
        "moment": Code(np.dtype("int8"), _encode_moment, _decode_moment),
        "second_moment": Code(np.dtype("uint8"), _encode_second_moment, _decode_second_moment),
    },
}
"""For each `state_dtype`, the type or the code for each role. The role None stands for state whose role is unknown.

An array of a role that is not listed stays as it is. So does a vector whose role has a code.
"""

CODES = {code.dtype: code for by_role in STORAGE.values() for code in by_role.values() if isinstance(code, Code)}
"""Every code, by the type in which it is stored."""


def has_codes(state_dtype: str | None) -> bool:
    """Returns whether this `state_dtype` stores any role as codes with scales."""
    return state_dtype is not None and any(isinstance(form, Code) for form in STORAGE[state_dtype].values())


def is_coarse(state_dtype: str | None) -> bool:
    """Returns whether, under this `state_dtype`, a moment that is small enough keeps none of its digits."""
    return state_dtype == "float16" or has_codes(state_dtype)
