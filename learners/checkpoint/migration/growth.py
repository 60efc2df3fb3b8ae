"""Leaves that are larger than stored, as when a vocabulary grows. They are read as stored, and then filled up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.assembly import first_values
from learners.checkpoint.migration.record_index import renamed
from learners.checkpoint.migration.renaming import Rename
from learners.config.schema import Config
from learners.config.selector import fullmatch
from learners.core.arrays import codec, placing
from learners.core.arrays.codec import is_scaled
from learners.core.parts import describe
from learners.core.plan import Flat, LeafSpec, PyTree, Shape, label
from learners.core.planning import stacks, state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.errors import CheckpointError
from learners.variables.binding import bind
from learners.variables.learner_state import LearnerState, arrays_of


def _fits_into(old: Shape, new: Shape) -> bool:
    return len(old) == len(new) and all(a <= b for a, b in zip(old, new, strict=True))


def has_grown(patterns: Sequence[str], variable: LeafSpec, record: Record) -> bool:
    is_larger = record.shape != variable.shape and _fits_into(record.shape, variable.shape)
    return is_larger and any(fullmatch(x, path) for x in patterns for path in variable.paths)


def as_stored(variable: LeafSpec, shape: Shape, sharding: Sharding) -> jax.ShapeDtypeStruct:
    """A variable in its smaller shape, which its mesh axes need not divide."""
    try:
        sharding.shard_shape(shape)
    except ValueError:
        assert isinstance(sharding, NamedSharding)
        sharding = sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.ShapeDtypeStruct(shape, variable.dtype, sharding=sharding)


def filled_up(stored: jax.Array, given: jax.Array, sharding: Sharding) -> jax.Array:
    return placing.call_into(sharding, _with_corner, (), stored, given)


def _with_corner(stored: jax.Array, given: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(given.astype(stored.dtype), stored, (0,) * stored.ndim)


class Growth:
    """Of a run's variables and state.

    Attributes:
        like: the variables in their stored shapes.
        notes: a line for each that has grown.
    """

    def __init__(
        self, config: Config, like: PyTree, records: Sequence[Record], rename: Rename, patterns: Sequence[str]
    ) -> None:
        self._binding = bind(config, like)
        self._shardings, variables = self._binding.variable_shardings(), self._binding.plan.variables
        stored = renamed([record for record in records if record.slot.is_variable], rename)
        self._shapes = {
            slot.leaf: record.shape
            for slot, record in stored.items()
            if slot.leaf in variables and not record.batch and has_grown(patterns, variables[slot.leaf], record)
        }
        smaller = {key: as_stored(variables[key], shape, self._shardings[key]) for key, shape in self._shapes.items()}
        self.like = self._binding.variables.rebuild(smaller)
        self.notes = [f"{label(key)}, grown from {list(shape)}" for key, shape in self._shapes.items()]

    def __call__(self, leaves: Flat, state: LearnerState) -> tuple[Flat, LearnerState]:
        """From what was restored into `like`."""
        if not self._shapes:
            return leaves, state
        given = first_values(self._binding.variables.leaves, self._shardings, self._shapes)
        leaves = leaves | {key: filled_up(leaves[key], x, self._shardings[key]) for key, x in given.items()}

        plan = stacks.with_cohorts(self._binding.plan, state.plan.cohorts)
        binding, before, after = dataclasses.replace(self._binding, plan=plan), *map(state_spec.of, (state.plan, plan))
        if [entry.slot for entry in before.entries] != [entry.slot for entry in after.entries]:
            raise CheckpointError("grow: the config gives the larger leaves other state. Use `load_variables`.")

        numbered, structure = jax.tree.flatten(after.assemble(range(len(after.entries))), is_leaf=is_scaled)
        arrays = []
        for indices, array in zip(numbered, jax.tree.leaves(arrays_of(state), is_leaf=is_scaled), strict=True):
            index = codec.without_scales(indices)
            old, new = before.entries[index], after.entries[index]
            shardings = jax.tree.map(lambda x: after.entries[x].sharding(binding.replicated), indices)
            if old.shape != new.shape:
                assert new.slot.leaf is not None
                leaf = plan.by_key[new.slot.leaf]
                _check(old, new, state.plan.by_key[leaf.key], leaf)
                if new.slot.of_average or new.copy_of:
                    first = codec.take(plan, leaves, [leaf.key])[leaf.key]
                else:
                    (first,) = binding.first_values((index,), leaves)
                static = new.role == "second_moment", leaf.axis_in(new.shape) if leaf.layers else None
                array = placing.call_into(shardings, _grown_state, static, array, first)
            arrays.append(jax.device_put(array, shardings))
        return leaves, LearnerState(*jax.tree.unflatten(structure, arrays), plan)  # type: ignore[call-arg]


def _check(old: ArraySpec, new: ArraySpec, old_leaf: LeafSpec, new_leaf: LeafSpec) -> None:
    follows = _fits_into(old.shape, new.shape)
    if "adafactor" in new.slot.algorithm:  # it lays its two statistics along the longest axes, in their order
        follows &= np.array_equal(np.argsort(old_leaf.layer_shape)[-2:], np.argsort(new_leaf.layer_shape)[-2:])
    if not follows or new.role in ("factor", "split_factor"):
        raise CheckpointError(
            f"grow: {describe(new.slot)} cannot be filled up from {list(old.shape)} to {list(new.shape)}. "
            "Take the weights alone, with `load_variables(..., grow=)` or --init-from."
        )


def _grown_state(is_second_moment: bool, layer_axis: int | None, stored: Any, first: jax.Array) -> Any:
    values = codec.recode(layer_axis, None, 0, stored) if is_scaled(stored) else placing.fetch(stored)
    first = jnp.zeros(first.shape, values.dtype) if is_scaled(stored) else placing.fetch(first)
    if is_second_moment:  # from 0, and long after the bias correction, Adam would step by up to 6.5 times its rate
        first = jnp.full(first.shape, _typical(values))
    whole = _with_corner(values, first)
    return codec.recode(layer_axis, stored.codes.dtype, 0, whole) if is_scaled(stored) else whole


def _typical(second_moments: jax.Array) -> jax.Array:
    """The value with the mean root. The largest one, a frequent token's, would hold rare new tokens still."""
    roots = jnp.sqrt(second_moments.astype(jnp.float32))
    return jnp.mean(roots) ** 2 if roots.size else jnp.zeros(())
