"""Tells the formats apart."""

import re

import jax
import jax.numpy as jnp

from learners.checkpoint.storage.files import Directory, open_directory, resolve
from learners.checkpoint.storage.store import Store
from learners.errors import CheckpointError
from learners.plan import PARAMS, RNGS, by_collection
from learners.weights import orbax, ours, safetensors
from learners.weights.ours import Choice
from learners.weights.tensors import Tensor

_STATISTICS = re.compile(r"(.*/)?((running_|moving_)?(mean|var|variance)|num_batches_tracked)")


def checkpoint_directory(directory: Directory) -> str:
    """A workdir stands for the checkpoints in it."""
    files = open_directory(directory)
    return files.path("checkpoints") if files.entries("checkpoints") else files.root


def find(source: Directory, step: int | None, choice: Choice) -> Store | list[Tensor]:
    """One of our directories, or the tensors of another format."""
    if choice.average is not None and choice.slow:
        raise CheckpointError("Ask for either an average or the slow weights.")
    path = resolve(source)
    if not safetensors.is_file(path):
        store = Store(checkpoint_directory(path))
        if store.steps():
            return store
    tensors = safetensors.find(path)
    if tensors is not None and step is not None:
        raise CheckpointError(f"{path} holds safetensors, which have no steps. Leave the step out.")
    if tensors is None:
        tensors = orbax.find(checkpoint_directory(path), step)
    if tensors is None:
        raise CheckpointError(f"There is no checkpoint in {path}, and no safetensors file.")
    if choice != Choice():
        raise CheckpointError(f"{path} was not written by a Checkpointer, so it has no averages and no slow weights.")
    return tensors


def shapes(source: Directory) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """Abstract variables, for `explain` and `fit`."""
    found = find(source, None, Choice())
    if isinstance(found, Store):
        return by_collection(found.read_only(None, lambda step: ours.shapes(found, step)))
    leaves = {(x.collection or _likely_collection(x), x.path): jax.ShapeDtypeStruct(x.shape, x.dtype) for x in found}
    return by_collection({key: shape for key, shape in leaves.items() if key[0] != RNGS})


def _likely_collection(tensor: Tensor) -> str:
    if _STATISTICS.fullmatch(tensor.path):
        return "batch_stats"
    return "buffers" if jnp.issubdtype(tensor.dtype, jnp.complexfloating) else PARAMS
