"""What loading and exporting share: the `Source` of stored weights, and helpers that convert a single array.

Every format is opened as a `Source`, which is a record for each stored variable and a function that reads arrays. The
records come from headers and manifests, so names and shapes can be checked before any array is read.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.checkpoint import validation
from learners.checkpoint.manifest import Read, Record
from learners.checkpoint.storage import hosts
from learners.config.selector import fullmatch
from learners.core.plan import LeafKey
from learners.errors import CheckpointError, ConfigError, listing

Transform = Callable[[str, np.ndarray], np.ndarray]
"""The user's `transform(path, array)`."""
NO_COLLECTION = ""
"""The collection in the keys of a format that names no collections."""
_SCALE_NAMES = ("{}_scale", "{}_scale_inv", "{}_scales", "scale_{}", "scale", "scales", "SCB")
"""What published files call the scales of a quantized tensor in the same module. `{}` is the tensor's name."""


class Source(NamedTuple):
    """Stored variables of any format."""

    records: list[Record]
    """One record for each variable."""
    read: Read
    """Reads the requested arrays. It need not cast them to the requested type."""
    is_ours: bool = False
    """Whether a Checkpointer wrote the variables."""
    batch_axes: Mapping[LeafKey, int] = {}
    """For the variables of a batched run, how many leading axes `vmap` or `pmap` has added."""


class Transpose(NamedTuple):
    """The command line's `transform`: regexes for the matrices to transpose."""

    regexes: Sequence[str]


def resolve_transform(transform: Transform | Transpose | None, paths: Collection[str]) -> Transform | None:
    """Turns a `Transpose` into a function for these paths. A function or None is returned as it is."""
    if not isinstance(transform, Transpose):
        return transform

    transposed_paths: set[str] = set()
    for regex in validation.regexes("--transpose", transform.regexes):
        matched_paths = {path for path in paths if fullmatch(regex, path)}
        # With square matrices, no wrong shape would reveal a mistyped regex.
        if not matched_paths:
            raise ConfigError(f"--transpose: '{regex}' matches none of the model's paths: {listing(sorted(paths))}.")
        transposed_paths |= matched_paths

    def transpose(path: str, array: np.ndarray) -> np.ndarray:
        if path not in transposed_paths:
            return array
        if array.ndim < 2:
            raise ConfigError(f"--transpose: {path} has the shape {list(array.shape)}. Match only matrices.")
        return array.mT

    return transpose


def may_be_quantized(record: Record) -> bool:
    """Returns whether the record has a type of one byte, as the codes of a quantized tensor do."""
    return record.prng is None and record.type.itemsize == 1 and record.dtype != "bool"


def refuse_unscaled(quantized: Sequence[Record], unapplied: Iterable[Record], fix: str) -> None:
    """Checks that no quantized tensor has its scales among the `unapplied` records. `fix` starts the error's advice."""
    if not quantized:
        return
    unapplied_paths = {record.key[1] for record in unapplied}
    for record in quantized:
        path = record.key[1]
        module, slash, name = path.rpartition("/")
        for scale_name in _SCALE_NAMES:
            scale_path = module + slash + scale_name.format(name)
            if scale_path in unapplied_paths:
                raise CheckpointError(
                    f"{path} holds {record.dtype} codes, which are no weights without their scales in "
                    f"{scale_path}. {fix}, multiply by them in `transform`, or use a file that is not quantized."
                )


def checked_cast(array: Any, dtype: np.dtype, path: str) -> Any:
    """Casts a NumPy or JAX array where it lies, and refuses values beyond the range of the new type."""
    if array.dtype == dtype:
        return array
    xp = array.__array_namespace__()
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            is_out_of_range = xp.isfinite(array) & ~xp.isfinite(result)
        else:
            is_out_of_range = result != array
    if is_out_of_range.any():
        raise CheckpointError(f"{path} holds values beyond the range of {dtype}. Choose a wider type.")
    return result


def put_in_shards(array: np.ndarray, sharding: Sharding | None) -> Any:
    """Puts a host array on the devices. Without a sharding, it stays on the host.

    Only this host's shards are copied, so of a file that is mapped into memory only those are read.
    """
    if sharding is None:
        return array
    with hosts.sharing_errors():
        sharded = jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))
        return sharded.block_until_ready()
