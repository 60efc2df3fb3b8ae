"""Stored weights into a model's variables."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Sharding

from learners.adapters.nnx import ModelView
from learners.checkpoint import arguments
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Directory
from learners.checkpoint.storage.store import Store
from learners.errors import CheckpointError, bullets, listing
from learners.plan import RNGS, Flat, Key, Leaf, PyTree, label, without_axis
from learners.variables import unseeded
from learners.variables.binding import Binding, bind
from learners.weights import matching, ours, sources
from learners.weights.matching import Allowed, Source
from learners.weights.ours import Choice
from learners.weights.tensors import Rename, Stacks, Tensor, Transform, Transpose, as_function, cast, frozen_config

_log = logging.getLogger("learners")


class Conversion(NamedTuple):
    """`load_variables`' arguments of these names."""

    rename: Rename | None = None
    transform: Transform | Transpose | None = None
    allow_missing: Allowed = False
    allow_unused: Allowed = False


def load_variables(
    directory: Directory,
    variables_like: PyTree,
    *,
    average: str | None = None,
    slow: bool = False,
    step: int | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    stacks: Stacks | None = None,
    allow_missing: Allowed = False,
    allow_unused: Allowed | None = None,
) -> PyTree:
    """Reads weights straight into their shards. With several hosts, all call it.

    Args:
        directory: a Checkpointer's directory, a plain Orbax checkpoint, or safetensors (a file, a folder or an index).
        variables_like: gives the structure, dtypes and shardings, and may be abstract. An NNX model gives a new model.
        average: reads this average instead, and the live weights of leaves that it does not cover.
        slow: reads lookahead's slow weights and schedule-free's evaluation weights instead.
        step: by default the newest sound one.
        rename: maps regexes for stored paths to the model's paths, or to None to discard them. Or a function of a path.
        transform: `transform(path, array)` may transpose or reshape each stored NumPy array. It gets the new path.
        stacks: as in a config. Numbered layers fill a stack without it, if their shapes show along which axis.
        allow_missing: True, or regexes for the leaves that may be missing or have another shape. They stay as given.
        allow_unused: True, or regexes for the stored weights that may be left over. By default, only a Checkpointer's.

    Returns:
        Variables like `variables_like`, or a new NNX model.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learners.export_variables("old.safetensors", {"params": {"weight": jnp.ones(2)}})
        >>> like = {"params": {"kernel": jnp.zeros(2)}}
        >>> learners.load_variables("old.safetensors", like, rename={"weight": "kernel"})["params"]["kernel"].tolist()
        [1.0, 1.0]
    """
    step, choice = arguments.count("step", step, least=0), Choice(average, slow)
    found = sources.find(directory, step, choice)
    model = ModelView(variables_like) if isinstance(variables_like, nnx.Module) else None
    binding = bind(frozen_config(stacks), model.variables if model else variables_like)
    if isinstance(binding.mesh, AbstractMesh):  # as in traced code, which places the results itself
        binding = dataclasses.replace(binding, mesh=None)
    is_plain = not (rename or transform or stacks or allow_missing) and allow_unused in (None, True)
    conversion = Conversion(
        rename, transform, allow_missing, isinstance(found, Store) if allow_unused is None else allow_unused
    )

    def given(keys: Collection[Key]) -> Flat:
        like, shardings = binding.variables.leaves, binding.variable_shardings()
        abstract = [label(key) for key in keys if isinstance(like[key], jax.ShapeDtypeStruct)]
        if abstract:
            raise CheckpointError(f"The stored weights lack {listing(abstract)}. Give real values in `variables_like`.")
        return {key: jax.device_put(like[key], shardings[key]) for key in keys}

    def converted(tensors: list[Tensor]) -> Flat:
        leaves, notes = convert(tensors, binding, conversion, given)
        if notes:
            _log.info("Loaded %s, but for:%s", directory, bullets(notes))
        return leaves

    def from_ours(store: Store, step: int) -> Flat:
        if is_plain and ours.has_all(store, step, binding):
            return ours.read_as_saved(store, step, binding, binding.variables.leaves, choice)
        return converted(ours.tensors(store, step, choice))

    with jax.ensure_compile_time_eval():  # a task's `init` runs under `jit`
        leaves = (
            found.read_only(step, functools.partial(from_ours, found)) if isinstance(found, Store) else converted(found)
        )
        view = binding.variables
        for key, like in view.leaves.items():
            if key not in leaves and isinstance(like, jax.ShapeDtypeStruct):
                leaves[key] = unseeded.value(like, view.boxes[key])
    result = model.merge(view.rebuild(leaves)) if model else view.rebuild(leaves)
    with jax.ensure_compile_time_eval():
        unseeded.mark(result)
    return result


def convert(
    tensors: list[Tensor], binding: Binding, conversion: Conversion, first_values: Callable[[Collection[Key]], Flat]
) -> tuple[Flat, list[str]]:
    """All variables but RNG state, and notes on what was allowed not to match."""
    rngs = {path for collection, path in binding.variables.leaves if collection == RNGS}
    tensors = [x for x in matching.renamed(tensors, conversion.rename) if x.path not in rngs]
    transform = as_function(conversion.transform, [tensor.path for tensor in tensors])
    tensors = [matching.transformed(tensor, transform) for tensor in tensors] if transform else tensors
    found, notes = matching.match(tensors, binding.plan, conversion.allow_missing, conversion.allow_unused)
    leaves = first_values([key for key, source in found.items() if not all(source.tensors)])
    shardings = binding.variable_shardings()
    for key, source in found.items():
        if any(source.tensors):
            leaves[key] = _assembled(binding.plan.variables[key], source, shardings[key], leaves.get(key))
    return leaves, notes


def _assembled(variable: Leaf, source: Source, sharding: Sharding, first_value: jax.Array | None) -> jax.Array:
    """The host holds its own shards of this one variable, and one stored tensor."""
    shape, axis = variable.shape, source.axis
    # With explicit bounds, so that the indices of replicas are equal.
    bounds = {
        device: tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    }
    if first_value is not None:
        shards = {bounds[shard.device]: np.array(shard.data) for shard in first_value.addressable_shards}
    else:
        shards = {own: np.empty([stop - start for start, stop in own], variable.dtype) for own in set(bounds.values())}

    for number, tensor in enumerate(source.tensors):
        if tensor is None:
            continue
        read = tensor.open()
        with hosts.sharing_errors():
            for own, shard in shards.items():
                index = tuple(slice(*pair) for pair in own)
                if axis is None:
                    shards[own] = cast(read(index), variable.dtype, tensor.path)
                elif number in range(*own[axis]):
                    layer = cast(read(without_axis(index, axis)), variable.dtype, tensor.path)
                    np.moveaxis(shard, axis, 0)[number - own[axis][0]] = layer

    def place(device: jax.Device) -> Sharding:
        return jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)

    on_devices = [jax.device_put(shards[own], place(device)) for device, own in bounds.items()]
    return jax.make_array_from_single_device_arrays(shape, sharding, on_devices).block_until_ready()
