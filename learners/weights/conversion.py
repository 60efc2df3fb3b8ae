"""Stored weights of any format, and what may be done to them on their way in or out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.checkpoint.manifest import Read, Record
from learners.checkpoint.storage import hosts
from learners.checkpoint.validation import regexes
from learners.config.selector import fullmatch
from learners.core.plan import LeafKey
from learners.errors import CheckpointError, ConfigError, listing

Transform = Callable[[str, np.ndarray], np.ndarray]
NO_COLLECTION = ""
"""For a format that names none."""
_SCALES = "{}_scale", "{}_scale_inv", "{}_scales", "scale_{}", "scale", "scales", "SCB"
"""What published files call the scales of a tensor beside them."""


class Source(NamedTuple):
    """Variables, each with a record."""

    records: list[Record]
    read: Read
    """It need not cast."""
    is_ours: bool = False
    batch_axes: Mapping[LeafKey, int] = {}
    """For the variables of a batched run, how many leading axes `vmap` or `pmap` has added."""


class Transpose(NamedTuple):
    """The command line's `transform`: regexes for the matrices to transpose."""

    regexes: Sequence[str]


def as_function(given: Transform | Transpose | None, paths: Collection[str]) -> Transform | None:
    """A regex that matches none of the paths is refused, since no shape would show that on a square matrix."""
    if not isinstance(given, Transpose):
        return given
    chosen: set[str] = set()
    for regex in regexes("--transpose", given.regexes):
        matched = {path for path in paths if fullmatch(regex, path)}
        if not matched:
            raise ConfigError(f"--transpose: '{regex}' matches none of the model's paths: {listing(sorted(paths))}.")
        chosen |= matched

    def transform(path: str, array: np.ndarray) -> np.ndarray:
        if path in chosen and array.ndim < 2:
            raise ConfigError(f"--transpose: {path} has the shape {list(array.shape)}. Match only matrices.")
        return array.mT if path in chosen else array

    return transform


def may_be_codes(record: Record) -> bool:
    return record.prng is None and record.type.itemsize == 1 and record.dtype != "bool"


def refuse_unscaled(codes: Sequence[Record], left_out: Iterable[Record], fix: str) -> None:
    """Quantized weights mean nothing without their scales."""
    others = {record.key[1] for record in left_out} if codes else ()
    for record in codes:
        module, slash, name = record.key[1].rpartition("/")
        for scale in (module + slash + form.format(name) for form in _SCALES):
            if scale in others:
                raise CheckpointError(
                    f"{record.key[1]} holds {record.dtype} codes, which are no weights without their scales in "
                    f"{scale}. {fix}, multiply by them in `transform`, or use a file that is not quantized."
                )


def cast(array: Any, dtype: np.dtype, path: str) -> Any:
    """On the host or on the devices, wherever the array lies."""
    if array.dtype == dtype:
        return array
    xp = array.__array_namespace__()
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        is_floating = jnp.issubdtype(dtype, jnp.inexact)
        lost = (xp.isfinite(array) & ~xp.isfinite(result)) if is_floating else result != array
    if lost.any():
        raise CheckpointError(f"{path} holds values beyond the range of {dtype}. Choose a wider type.")
    return result


def placed(array: np.ndarray, sharding: Sharding | None) -> Any:
    """Copies only this host's shards, so a file that is mapped into memory is read only there."""
    if sharding is None:
        return array
    with hosts.sharing_errors():
        return jax.make_array_from_callback(
            array.shape, sharding, lambda index: np.array(array[index])
        ).block_until_ready()
