"""Tells the formats apart."""

import re
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from learners.checkpoint.manifest import FIELDS, Record
from learners.checkpoint.storage.files import Directory, open_directory, resolve
from learners.checkpoint.storage.store import Store
from learners.errors import CheckpointError
from learners.plan import PARAMS, RNGS, by_collection
from learners.weights import orbax, ours, safetensors
from learners.weights.conversion import Source
from learners.weights.ours import Choice

T = TypeVar("T")
_STATISTICS = re.compile(r"(.*/)?((running_|moving_)?(mean|var|variance)|num_batches_tracked)")


def checkpoint_directory(directory: Directory) -> str:
    """A workdir stands for the checkpoints in it."""
    files = open_directory(directory)
    return files.path("checkpoints") if files.entries("checkpoints") else files.root


def using(source: Directory, step: int | None, choice: Choice, use: Callable[[Source], T]) -> T:
    """`use` of the stored weights. If a Checkpointer's newest step proves damaged, it starts again on an older."""
    if choice.average is not None and choice.slow:
        raise CheckpointError("Ask for either an average or the slow weights.")
    path, store = resolve(source), checkpoints_in(source)
    if store:
        return store.read_only(step, lambda step: use(ours.source(store, step, choice)))
    found = safetensors.find(path)
    if found is not None and step is not None:
        raise CheckpointError(f"{path} holds safetensors, which have no steps. Leave the step out.")
    found = found or orbax.find(checkpoint_directory(path), step)
    if found is None:
        raise CheckpointError(f"There is no checkpoint in {path}, and no safetensors file.")
    if choice != Choice():
        raise CheckpointError(f"{path} was not written by a Checkpointer, so it has no averages and no slow weights.")
    return use(found)


def checkpoints_in(source: Directory) -> Store | None:
    store = None if safetensors.is_file(resolve(source)) else Store(checkpoint_directory(source))
    return store if store and store.steps() else None


def shapes(source: Directory) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """Abstract variables, for `explain` and `fit`. Of a batched run, one member's."""
    store = checkpoints_in(source)
    records = (
        store.read_only(None, store.manifest).records if store else using(source, None, Choice(), lambda x: x.records)
    )
    variables = {(x.key[0] or _likely_collection(x), x.key[1]): x for x in records if x.slot.is_variable}
    leaves = {
        key: jax.ShapeDtypeStruct(x.shape, x.type) for key, x in variables.items() if key[0] not in (RNGS, FIELDS)
    }
    return by_collection(leaves)


def _likely_collection(record: Record) -> str:
    if _STATISTICS.fullmatch(record.key[1]):
        return "batch_stats"
    return "buffers" if jnp.issubdtype(record.type, jnp.complexfloating) else PARAMS
