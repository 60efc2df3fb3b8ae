"""Binds a config to variables: makes the plan for their shapes and their mesh, and creates the state."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from learners.config.schema import Config
from learners.core.plan import Flat, LeafKey, Plan, PyTree, Shape
from learners.core.planning import creation, routing, state_spec
from learners.core.state import Slot
from learners.errors import ConfigError, listing
from learners.variables import modules, replication, shardings
from learners.variables.containers import EQUINOX_FIX, Value, Variables
from learners.variables.learner_state import LearnerState, assemble


@dataclasses.dataclass(frozen=True)
class Binding:
    """Variables together with their plan and their mesh, which is all that it takes to create and place a state."""

    variables: Variables
    plan: Plan
    mesh: shardings.AnyMesh | None
    """The variables' mesh, if they have one. It is abstract where traced code cannot know the devices."""

    @functools.cached_property
    def replicated(self) -> Sharding:
        """The sharding that puts a whole array on each of the variables' devices."""
        if self.mesh is not None:
            return NamedSharding(self.mesh, PartitionSpec())
        return jax.sharding.make_single_device_sharding(_first_device(self.variables))

    def sharding_for(self, value: Value) -> Sharding:
        """Returns a sharding on the variables' devices for an array that no plan covers. The array keeps its spec."""
        spec = getattr(shardings.concrete_sharding(value), "spec", None)
        if self.mesh is None or spec is None:
            return self.replicated
        return NamedSharding(self.mesh, spec)

    def variable_shardings(self) -> dict[LeafKey, Sharding]:
        """Returns the sharding of each variable: the planned one, or else the one that `sharding_for` gives."""
        by_key: dict[LeafKey, Sharding] = {}
        for key, value in self.variables.leaves.items():
            spec = self.plan.specs.get(key)
            if self.mesh is not None and spec is not None:
                by_key[key] = NamedSharding(self.mesh, spec)
            else:
                by_key[key] = self.sharding_for(value)
        return by_key

    def abstract_entries(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the shape, dtype and sharding of each array of the state."""
        return [
            jax.ShapeDtypeStruct(entry.shape, entry.dtype, sharding=entry.sharding(self.replicated))
            for entry in state_spec.of(self.plan).entries
        ]

    def first_values(self, indices: tuple[int, ...], leaves: Flat | None = None) -> Sequence[Value]:
        """Returns the initial values of the state's arrays with these indices.

        They are made from `leaves`, or else from the bound variables. Abstract leaves give abstract values.
        """
        if leaves is None:
            leaves = self.variables.leaves
        leaves = self.plan.mutable(leaves)
        if any(isinstance(value, jax.ShapeDtypeStruct) for value in leaves.values()):
            abstract_entries = self.abstract_entries()
            return [abstract_entries[index] for index in indices]
        if not isinstance(self.mesh, Mesh):
            return creation.first_values(self.plan, leaves, None, indices)

        variable_shardings = self.variable_shardings()
        placed_leaves = {
            key: value if shardings.is_traced(value) else jax.device_put(value, variable_shardings[key])
            for key, value in leaves.items()
        }
        return creation.first_values(self.plan, placed_leaves, self.replicated, indices)

    def with_copying_averages(self) -> Self:
        """Returns a binding whose averages start as copies of the weights, whatever their `init` says.

        Zeros would count as data in an average that is already under way.
        """
        config = self.plan.config
        averages = {name: average.model_copy(update={"init": "copy"}) for name, average in config.averages.items()}
        config = config.model_copy(update={"averages": averages})
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, config=config))

    def init(self) -> LearnerState:
        """Creates the state at step 0."""
        replication.check_plan(self.plan)
        all_indices = tuple(range(len(state_spec.of(self.plan).entries)))
        return assemble(self.plan, self.first_values(all_indices))


def _first_device(variables: Variables) -> Any:
    """Returns a device of the first variable that has any, or else this process's first device."""
    for value in variables.leaves.values():
        sharding = shardings.concrete_sharding(value)
        if sharding is not None:
            return next(iter(sharding.device_set))
    return jax.local_devices()[0]


def bind(config: Config, tree: PyTree, given_shardings: PyTree = None) -> Binding:
    """Makes the plan for the variables in `tree`. `given_shardings` stand in for the shardings of their arrays."""
    variables = Variables(tree)
    variables.require_params()
    mesh, spec_sources = shardings.read_mesh_and_specs(variables, given_shardings)

    metadata = modules.leaf_metadata(tree, variables)
    leaves = [leaf._replace(metadata=metadata.get(leaf.key, leaf.metadata)) for leaf in variables.shapes()]
    plan = routing.route(config, leaves)
    plan = dataclasses.replace(plan, annotations=shardings.read_annotations(variables))
    _refuse_trained_settings(plan, variables, tree)

    # Without a mesh there is no layout, so that a pod's config also runs on one device.
    if mesh is not None:
        plan = shardings.with_layout(plan, mesh.abstract_mesh, spec_sources)
    return Binding(variables, plan, mesh)


def _refuse_trained_settings(plan: Plan, variables: Variables, tree: PyTree) -> None:
    """Checks that no optimizer gets a Python float of an Equinox module, such as a dropout rate."""
    trained_floats = {
        leaf.path for leaf in plan.leaves if leaf.learner and type(variables.leaves[leaf.variable.key]) is float
    }
    if not trained_floats:
        return
    trained_settings = [path for path in modules.equinox_settings(tree) if path in trained_floats]
    if trained_settings:
        raise ConfigError(f"These Python floats would be trained: {listing(trained_settings)}. {EQUINOX_FIX}")


@functools.lru_cache(maxsize=32)
def replan(config: Config, old: Plan) -> Plan:
    """Returns the plan under `config` for a state that another config made. Both must call for the same arrays."""
    routed = routing.route(config, list(old.variables.values()), old.cohorts)
    new = dataclasses.replace(old, config=config, leaves=routed.leaves)
    old_arrays = _array_types(old)
    new_arrays = _array_types(new)
    if old_arrays != new_arrays:
        differences = set(old_arrays) ^ set(new_arrays)
        owners = sorted({slot.owner for slot, _, _ in differences})
        raise ConfigError(
            f"This state was made by a config that keeps other state for: {listing(owners)}. "
            "Call `init`, or save a checkpoint and restore it with `migrate=True`."
        )
    return new


def _array_types(plan: Plan) -> list[tuple[Slot, Shape, np.dtype]]:
    return [(entry.slot, entry.shape, entry.dtype) for entry in state_spec.of(plan).entries]
