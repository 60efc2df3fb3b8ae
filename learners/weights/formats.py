"""Opens stored weights in whichever format they have: a Checkpointer's, safetensors, or plain Orbax."""

import functools
import re
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from learners.checkpoint.foreign import orbax_step
from learners.checkpoint.manifest import FIELDS, SHARED_FOLDER, Record
from learners.checkpoint.storage.filesystems import Directory, resolve
from learners.checkpoint.storage.store import Folder, Store, checkpoint_directory, step_at, with_retries
from learners.core.plan import PARAMS, RNGS, by_collection
from learners.errors import CheckpointError
from learners.weights import orbax, ours, safetensors
from learners.weights.conversion import Source
from learners.weights.ours import WeightChoice

T = TypeVar("T")
_BATCH_STATS_PATH = re.compile(r"(.*/)?((running_|moving_)?(mean|var|variance)|num_batches_tracked)")


def with_source(source: Directory, step: int | None, choice: WeightChoice, use: Callable[[Source], T]) -> T:
    """Opens the stored weights, calls `use` on them, and returns its result.

    Damage may show only while `use` reads. If a Checkpointer's newest step proves damaged, `use` is called again on
    an older step.
    """
    is_requested = [choice.average is not None, bool(choice.slow), choice.ema_width is not None]
    if is_requested.count(True) > 1:
        raise CheckpointError("Ask for either an average or the slow weights, or else for an `ema_width`.")
    path = resolve(source)

    def use_step(store: Store, folder: Folder) -> list[T]:
        # The list tells a result of None from a path that has another format.
        return [use(ours.open_step(store, folder, choice))]

    results = _load_checkpointer_step(path, step, use_step)
    if results is not None:
        return results[0]

    safetensors_source = safetensors.find(path)
    if safetensors_source is not None:
        if step is not None:
            raise CheckpointError(f"{path} holds safetensors, which have no steps. Leave the step out.")
        if any(is_requested):
            raise CheckpointError(f"{path} holds safetensors, so it has no averages and no slow weights.")
        return use(safetensors_source)

    plain_step = orbax_step.find(checkpoint_directory(path), step)
    if plain_step is None:
        raise CheckpointError(f"There is no checkpoint in {path}, and no safetensors file.")
    return use(orbax.open_step(plain_step, choice))


def _load_checkpointer_step(path: str, step: int | None, load: Callable[[Store, Folder], list[T]]) -> list[T] | None:
    """Calls `load` on the step that a Checkpointer wrote at or under this path. Returns None for any other format."""
    if safetensors.is_file(path):
        return None

    named_step = step_at(path)
    if named_step is not None:
        store, folder = named_step
        if SHARED_FOLDER.fullmatch(folder):
            raise CheckpointError(f"{path} holds only frozen weights. Name a step, or {store.directory}.")
        stored_step = store.manifest(folder).step
        if step not in (None, stored_step):
            raise CheckpointError(f"{path} is step {stored_step}, not {step}. Leave the step out.")
        return with_retries(lambda: load(store, folder))

    store = Store(checkpoint_directory(path))
    if store.latest() is None:
        return None
    return store.read_only(step, functools.partial(load, store))


def shapes(source: Directory) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """Returns the stored variables as abstract arrays, for `explain` and `fit`. Of a batched run, one member's."""
    records = _load_checkpointer_step(resolve(source), None, lambda store, folder: store.manifest(folder).records)
    if not records:
        records = with_source(source, None, WeightChoice(), lambda opened: opened.records)

    leaves = {}
    for record in records:
        if not record.slot.is_variable:
            continue
        stored_collection, path = record.key
        collection = stored_collection or _guess_collection(record)
        if collection not in (RNGS, FIELDS):
            leaves[collection, path] = jax.ShapeDtypeStruct(record.shape, record.type)
    return by_collection(leaves)


def _guess_collection(record: Record) -> str:
    if _BATCH_STATS_PATH.fullmatch(record.key[1]):
        return "batch_stats"
    if jnp.issubdtype(record.type, jnp.complexfloating):
        return "buffers"
    return PARAMS
