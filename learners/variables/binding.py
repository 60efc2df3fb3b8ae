"""Binds a config to variables: makes the plan for their shapes and their mesh, and creates the state."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from learners.config.schema import Config
from learners.core.plan import Flat, LeafKey, Plan, PyTree
from learners.core.planning import creation, routing, state_spec
from learners.errors import ConfigError, listing
from learners.variables import modules, replication, shardings
from learners.variables.containers import EQUINOX_FIX, Value, Variables
from learners.variables.learner_state import LearnerState, assemble


@dataclasses.dataclass(frozen=True)
class Binding:
    variables: Variables
    plan: Plan
    mesh: shardings.AnyMesh | None
    """Abstract where traced code cannot know the devices."""

    @functools.cached_property
    def replicated(self) -> Sharding:
        """On the variables' devices."""
        if self.mesh is not None:
            return NamedSharding(self.mesh, PartitionSpec())
        own = next(filter(None, map(shardings.own_sharding, self.variables.leaves.values())), None)
        device = next(iter(own.device_set)) if own else jax.local_devices()[0]
        return jax.sharding.make_single_device_sharding(device)

    def sharding_for(self, value: Value) -> Sharding:
        """For an array that no plan covers: its own spec if it has one, on the variables' devices."""
        spec = getattr(shardings.own_sharding(value), "spec", None)
        return self.replicated if self.mesh is None or spec is None else NamedSharding(self.mesh, spec)

    def variable_shardings(self) -> dict[LeafKey, Sharding]:
        planned = {k: NamedSharding(self.mesh, s) for k, s in self.plan.specs.items() if self.mesh and s is not None}
        return {key: planned.get(key) or self.sharding_for(value) for key, value in self.variables.leaves.items()}

    def abstract_entries(self) -> list[jax.ShapeDtypeStruct]:
        entries = state_spec.of(self.plan).entries
        return [jax.ShapeDtypeStruct(e.shape, e.dtype, sharding=e.sharding(self.replicated)) for e in entries]

    def first_values(self, wanted: tuple[int, ...], leaves: Flat | None = None) -> Sequence[Value]:
        """For the state's entries with these indices, made from `leaves` or else the bound variables."""
        leaves = self.plan.mutable(self.variables.leaves if leaves is None else leaves)
        if any(isinstance(value, jax.ShapeDtypeStruct) for value in leaves.values()):
            abstract = self.abstract_entries()
            return [abstract[index] for index in wanted]
        if not isinstance(self.mesh, Mesh):
            return creation.first_values(self.plan, leaves, None, wanted)
        places = self.variable_shardings()
        leaves = {key: x if shardings.is_traced(x) else jax.device_put(x, places[key]) for key, x in leaves.items()}
        return creation.first_values(self.plan, leaves, self.replicated, wanted)

    def with_copying_averages(self) -> Self:
        """Makes averages start as copies. Zeros would count as data in an average that is already under way."""
        config = self.plan.config
        averages = {name: average.model_copy(update={"init": "copy"}) for name, average in config.averages.items()}
        plan = dataclasses.replace(self.plan, config=config.model_copy(update={"averages": averages}))
        return dataclasses.replace(self, plan=plan)

    def init(self) -> LearnerState:
        replication.check_plan(self.plan)
        return assemble(self.plan, self.first_values(tuple(range(len(state_spec.of(self.plan).entries)))))


def bind(config: Config, tree: PyTree, given_shardings: PyTree = None) -> Binding:
    variables = Variables(tree)
    variables.require_params()
    mesh, sources = shardings.find(variables, given_shardings)
    facts = modules.facts(tree, variables)
    leaves = [leaf._replace(metadata=facts.get(leaf.key, leaf.metadata)) for leaf in variables.shapes()]
    plan = dataclasses.replace(routing.route(config, leaves), annotations=shardings.annotations(variables))
    _refuse_trained_settings(plan, variables, tree)
    return Binding(variables, shardings.lay_out(plan, mesh.abstract_mesh if mesh else None, sources), mesh)


def _refuse_trained_settings(plan: Plan, variables: Variables, tree: PyTree) -> None:
    floats = {x.path for x in plan.leaves if x.learner and type(variables.leaves[x.variable.key]) is float}
    trained = [path for path in modules.equinox_settings(tree) if path in floats] if floats else []
    if trained:
        raise ConfigError(f"These Python floats would be trained: {listing(trained)}. {EQUINOX_FIX}")


@functools.lru_cache(maxsize=32)
def replan(config: Config, old: Plan) -> Plan:
    """The plan for a state that another config made, provided that this config calls for the same state."""
    routed = routing.route(config, list(old.variables.values()), old.cohorts)
    new = dataclasses.replace(old, config=config, leaves=routed.leaves)
    before, after = ([(e.slot, e.shape, e.dtype) for e in state_spec.of(plan).entries] for plan in (old, new))
    if before != after:
        owners = sorted({slot.owner for slot, *_ in set(before) ^ set(after)})
        raise ConfigError(
            f"This state was made by a config that keeps other state for: {listing(owners)}. "
            "Call `init`, or save a checkpoint and restore it with `migrate=True`."
        )
    return new
