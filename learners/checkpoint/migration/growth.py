"""Restores leaves that are larger than stored, as when a vocabulary grows.

The run is first restored in its stored shapes. Then each array is written into the leading corner of a larger one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.assembly import first_values, flatten_indices
from learners.checkpoint.migration.record_index import renamed
from learners.checkpoint.migration.renaming import Rename
from learners.config.schema import Config
from learners.config.selector import fullmatch
from learners.core.arrays import codec, placing
from learners.core.arrays.codec import is_scaled
from learners.core.parts import describe
from learners.core.plan import Flat, LeafKey, LeafSpec, PyTree, Shape, label
from learners.core.planning import stacks, state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.errors import CheckpointError
from learners.variables.binding import bind
from learners.variables.learner_state import LearnerState, arrays_of


def has_grown(patterns: Sequence[str], variable: LeafSpec, record: Record) -> bool:
    """Returns whether a variable is larger than its record, and one of the regexes of `grow` allows that."""
    if record.shape == variable.shape or not _fits_into(record.shape, variable.shape):
        return False
    return any(fullmatch(pattern, path) for pattern in patterns for path in variable.paths)


def as_stored(variable: LeafSpec, shape: Shape, sharding: Sharding) -> jax.ShapeDtypeStruct:
    """Returns the type of a variable in its stored shape. It is replicated if the mesh does not divide that shape."""
    try:
        sharding.shard_shape(shape)
    except ValueError:
        assert isinstance(sharding, NamedSharding)
        sharding = sharding.update(spec=PartitionSpec())
    return jax.ShapeDtypeStruct(shape, variable.dtype, sharding=sharding)


def grow_variable(stored: jax.Array, given: jax.Array, sharding: Sharding) -> jax.Array:
    """Returns the larger array `given`, with the stored values in its leading corner."""
    return placing.call_with_out_shardings(sharding, _write_into_corner, (), stored, given)


class Growth:
    """The growth of a run's variables and state. Restore into `stored_like`, and pass the result to `grow`.

    Args:
        config: the new run's config.
        like: the variables in their new shapes. They give the values of the new parts.
        records: the checkpoint's records.
        rename: maps stored paths to new paths.
        patterns: regexes for the variables that may grow.

    Attributes:
        stored_like: the variables, in their stored shapes.
        report_lines: a line for each variable that has grown.
    """

    def __init__(
        self, config: Config, like: PyTree, records: Sequence[Record], rename: Rename, patterns: Sequence[str]
    ) -> None:
        self._binding = bind(config, like)
        self._shardings = self._binding.variable_shardings()
        variables = self._binding.plan.variables

        variable_records = [record for record in records if record.slot.is_variable]
        self._stored_shapes: dict[LeafKey, Shape] = {}
        for slot, record in renamed(variable_records, rename).items():
            if slot.leaf in variables and not record.batch and has_grown(patterns, variables[slot.leaf], record):
                self._stored_shapes[slot.leaf] = record.shape

        stored_types = {
            key: as_stored(variables[key], shape, self._shardings[key]) for key, shape in self._stored_shapes.items()
        }
        self.stored_like = self._binding.variables.rebuild(stored_types)
        self.report_lines = [f"{label(key)}, grown from {list(shape)}" for key, shape in self._stored_shapes.items()]

    def grow(self, leaves: Flat, state: LearnerState) -> tuple[Flat, LearnerState]:
        """Returns the variables and the state in their new shapes, given those restored into `stored_like`."""
        if not self._stored_shapes:
            return leaves, state
        given = first_values(self._binding.variables.leaves, self._shardings, self._stored_shapes)
        leaves = leaves | {key: grow_variable(leaves[key], value, self._shardings[key]) for key, value in given.items()}
        return leaves, self._grow_state(state, leaves)

    def _grow_state(self, state: LearnerState, grown_leaves: Flat) -> LearnerState:
        plan = stacks.with_cohorts(self._binding.plan, state.plan.cohorts)
        binding = dataclasses.replace(self._binding, plan=plan)
        old_specs = state_spec.of(state.plan).entries
        new_specs = state_spec.of(plan).entries
        if [array_spec.slot for array_spec in old_specs] != [array_spec.slot for array_spec in new_specs]:
            raise CheckpointError("grow: the config gives the larger leaves other state. Use `load_variables`.")

        all_indices, structure = flatten_indices(state_spec.of(plan))
        old_arrays = jax.tree.leaves(arrays_of(state), is_leaf=is_scaled)
        new_arrays = []
        for indices, array in zip(all_indices, old_arrays, strict=True):
            index = codec.without_scales(indices)
            old_spec = old_specs[index]
            new_spec = new_specs[index]
            shardings = jax.tree.map(lambda i: new_specs[i].sharding(binding.replicated), indices)
            if old_spec.shape != new_spec.shape:
                assert new_spec.slot.leaf is not None
                leaf = plan.by_key[new_spec.slot.leaf]
                _check_can_grow(old_spec, new_spec, state.plan.by_key[leaf.key], leaf)
                if new_spec.slot.of_average or new_spec.copy_of:
                    first_value = codec.take(plan, grown_leaves, [leaf.key])[leaf.key]
                else:
                    (first_value,) = binding.first_values((index,), grown_leaves)
                is_second_moment = new_spec.role == "second_moment"
                layer_axis = leaf.axis_in(new_spec.shape) if leaf.layers else None
                array = placing.call_with_out_shardings(
                    shardings, _grow_array, (is_second_moment, layer_axis), array, first_value
                )
            new_arrays.append(jax.device_put(array, shardings))
        return LearnerState(*jax.tree.unflatten(structure, new_arrays), plan)  # type: ignore[call-arg]


def _fits_into(old_shape: Shape, new_shape: Shape) -> bool:
    if len(old_shape) != len(new_shape):
        return False
    return all(old_size <= new_size for old_size, new_size in zip(old_shape, new_shape, strict=True))


def _check_can_grow(old_spec: ArraySpec, new_spec: ArraySpec, old_leaf: LeafSpec, new_leaf: LeafSpec) -> None:
    """Checks that a stored array of state keeps its meaning in the corner of a larger one."""
    is_factor = new_spec.role in ("factor", "split_factor")
    # Adafactor lays its two statistics along the two longest axes, in the order of their sizes.
    is_adafactor = "adafactor" in new_spec.slot.algorithm
    changes_axes = is_adafactor and _two_longest_axes(old_leaf) != _two_longest_axes(new_leaf)
    if is_factor or changes_axes or not _fits_into(old_spec.shape, new_spec.shape):
        raise CheckpointError(
            f"grow: {describe(new_spec.slot)} cannot be filled up from {list(old_spec.shape)} to "
            f"{list(new_spec.shape)}. Take the weights alone, with `load_variables(..., grow=)` or --init-from."
        )


def _two_longest_axes(leaf: LeafSpec) -> list[int]:
    return list(np.argsort(leaf.layer_shape)[-2:])


def _grow_array(is_second_moment: bool, layer_axis: int | None, stored: Any, first_value: jax.Array) -> Any:
    """Returns an array of state in the shape of `first_value`, with the stored values in its leading corner."""
    if is_scaled(stored):
        values = codec.recode(layer_axis, None, 0, stored)
        filling = jnp.zeros(first_value.shape, values.dtype)
    else:
        values = placing.fetch(stored)
        filling = placing.fetch(first_value)
    if is_second_moment:
        # From a second moment of 0, long after the bias correction, Adam would step by up to 6.5 times its rate.
        filling = jnp.full(filling.shape, _typical_second_moment(values))
    grown = _write_into_corner(values, filling)
    return codec.recode(layer_axis, stored.codes.dtype, 0, grown) if is_scaled(stored) else grown


def _typical_second_moment(second_moments: jax.Array) -> jax.Array:
    """Returns the square of the mean root. The largest value, a frequent token's, would hold rare new tokens still."""
    roots = jnp.sqrt(second_moments.astype(jnp.float32))
    return jnp.mean(roots) ** 2 if roots.size else jnp.zeros(())


def _write_into_corner(stored: jax.Array, larger: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(larger.astype(stored.dtype), stored, (0,) * stored.ndim)
