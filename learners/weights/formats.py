"""Tells the formats apart."""

import functools
import re
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from learners.checkpoint.foreign import orbax_step
from learners.checkpoint.manifest import FIELDS, SHARED_FOLDER, Record
from learners.checkpoint.storage.filesystems import Directory, resolve
from learners.checkpoint.storage.store import Folder, Store, checkpoint_directory, step_at, twice
from learners.core.plan import PARAMS, RNGS, by_collection
from learners.errors import CheckpointError
from learners.weights import orbax, ours, safetensors
from learners.weights.conversion import Source
from learners.weights.ours import Choice

T = TypeVar("T")
_STATISTICS = re.compile(r"(.*/)?((running_|moving_)?(mean|var|variance)|num_batches_tracked)")


def using(source: Directory, step: int | None, choice: Choice, use: Callable[[Source], T]) -> T:
    """`use` of the stored weights. If a Checkpointer's newest step proves damaged, it starts again on an older."""
    if (choice.average is not None) + bool(choice.slow) + (choice.ema_width is not None) > 1:
        raise CheckpointError("Ask for either an average or the slow weights, or else for an `ema_width`.")
    path = resolve(source)
    if (own := _own(path, step, lambda store, step: [use(ours.source(store, step, choice))])) is not None:
        return own[0]
    found = safetensors.find(path)
    if found is not None and step is not None:
        raise CheckpointError(f"{path} holds safetensors, which have no steps. Leave the step out.")
    if found is not None:
        if choice.average is not None or choice.slow or choice.ema_width is not None:
            raise CheckpointError(f"{path} holds safetensors, so it has no averages and no slow weights.")
        return use(found)
    plain = orbax_step.find(checkpoint_directory(path), step)
    if plain is None:
        raise CheckpointError(f"There is no checkpoint in {path}, and no safetensors file.")
    return use(orbax.source(plain, choice))


def _own(path: str, step: int | None, load: Callable[[Store, Folder], list[T]]) -> list[T] | None:
    """`load` of a Checkpointer's step. None if the source is of another format."""
    if safetensors.is_file(path):
        return None
    if found := step_at(path):
        store, name = found
        if SHARED_FOLDER.fullmatch(name):
            raise CheckpointError(f"{path} holds only frozen weights. Name a step, or {store.directory}.")
        if step not in (None, store.manifest(name).step):
            raise CheckpointError(f"{path} is step {store.manifest(name).step}, not {step}. Leave the step out.")
        return twice(lambda: load(store, name))
    store = Store(checkpoint_directory(path))
    return None if store.latest() is None else store.read_only(step, functools.partial(load, store))


def shapes(source: Directory) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """Abstract variables, for `explain` and `fit`. Of a batched run, one member's."""
    records = _own(resolve(source), None, lambda store, step: store.manifest(step).records)
    records = records or using(source, None, Choice(), lambda x: x.records)
    variables = {(x.key[0] or _likely_collection(x), x.key[1]): x for x in records if x.slot.is_variable}
    leaves = {
        key: jax.ShapeDtypeStruct(x.shape, x.type) for key, x in variables.items() if key[0] not in (RNGS, FIELDS)
    }
    return by_collection(leaves)


def _likely_collection(record: Record) -> str:
    if _STATISTICS.fullmatch(record.key[1]):
        return "batch_stats"
    return "buffers" if jnp.issubdtype(record.type, jnp.complexfloating) else PARAMS
