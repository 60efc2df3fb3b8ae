"""Binds a config to variables: finds their mesh and shardings, makes the plan, and creates the state."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
from flax import linen, nnx
from flax.core import meta, spmd
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from learners.config.schema import Config
from learners.core import blueprint, routing, sharding
from learners.core.plan import PARAMS, Flat, Key, Plan
from learners.core.state import LearnerState
from learners.errors import ConfigError, listing
from learners.variables.containers import Variables


@dataclasses.dataclass(frozen=True)
class Binding:
    variables: Variables
    plan: Plan
    mesh: Mesh | AbstractMesh | None
    """Abstract where traced code cannot know the devices."""

    @functools.cached_property
    def home(self) -> Sharding:
        """Replicated on the variables' devices."""
        if self.mesh is not None:
            return NamedSharding(self.mesh, PartitionSpec())
        own = next(filter(None, map(_own_sharding, self.variables.leaves.values())), None)
        device = next(iter(own.device_set)) if own else jax.local_devices()[0]
        return jax.sharding.make_single_device_sharding(device)

    def sharding_for(self, value: Any) -> Sharding:
        """For an array that no plan covers: its own spec if it has one, on the variables' devices."""
        spec = getattr(_own_sharding(value), "spec", None)
        return self.home if self.mesh is None or spec is None else NamedSharding(self.mesh, spec)

    def variable_shardings(self) -> Flat:
        planned = {k: NamedSharding(self.mesh, s) for k, s in self.plan.specs.items() if self.mesh and s is not None}
        return {key: planned.get(key) or self.sharding_for(value) for key, value in self.variables.leaves.items()}

    def abstract_entries(self) -> list[jax.ShapeDtypeStruct]:
        entries = blueprint.of(self.plan).entries
        return [jax.ShapeDtypeStruct(e.shape, e.dtype, sharding=blueprint.place(e, self.home)) for e in entries]

    def fresh(self, wanted: tuple[int, ...], leaves: Flat | None = None) -> list[Any]:
        """First values for some of the state's entries, made from `leaves` or else the bound variables."""
        leaves = self.plan.moving(self.variables.leaves if leaves is None else leaves)
        if any(isinstance(value, jax.ShapeDtypeStruct) for value in leaves.values()):
            abstract = self.abstract_entries()
            return [abstract[index] for index in wanted]
        if not isinstance(self.mesh, Mesh):
            return blueprint.fresh(self.plan, leaves, None, wanted)
        shardings = self.variable_shardings()
        leaves = {k: x if _is_traced(x) else jax.device_put(x, shardings[k]) for k, x in leaves.items()}
        return blueprint.fresh(self.plan, leaves, self.home, wanted)

    def init(self) -> LearnerState:
        drawing = blueprint.of(self.plan)
        return drawing.assemble(self.fresh(tuple(range(len(drawing.entries))))).replace(plan=self.plan)


def bind(config: Config, tree: Any, shardings: Any = None) -> Binding:
    variables = Variables(tree)
    collections = sorted({collection for collection, _ in variables.leaves})
    if PARAMS not in collections:
        raise ConfigError(
            f"The variables have no collection 'params', only: {listing(collections) or 'nothing'}. "
            "Pass {'params': params}, the result of Linen's `init`, or `nnx.state(model)`."
        )
    mesh, sources = find_shardings(variables, shardings)
    plan = routing.route(config, variables.shapes())
    return Binding(variables, sharding.lay_out(plan, mesh.abstract_mesh if mesh else None, sources), mesh)


def find_shardings(
    variables: Variables, shardings: Any = None
) -> tuple[Mesh | AbstractMesh | None, dict[Key, sharding.Sources]]:
    given = {} if shardings is None else Variables(shardings, "shardings").leaves
    if unknown := given.keys() - variables.leaves.keys():
        raise ConfigError(f"`shardings` must be shaped like the variables, which lack {listing(sorted(unknown))}.")
    meshes: list[Any] = []
    sources = {}
    for key, value in variables.leaves.items():
        traced = _is_traced(value)
        own = given.get(key, jax.typeof(value).sharding if traced else _own_sharding(value))
        spec = own if isinstance(own, PartitionSpec) else getattr(own, "spec", None)
        metadata, metadata_mesh = _metadata(variables.boxes[key])
        meshes += [getattr(own, "mesh", None), metadata_mesh]
        # Every array made under `jax.set_mesh` is replicated, so being replicated expresses no wish.
        wished = key in given or (spec is not None and any(spec))
        visible = not traced or (not own.mesh.empty and own.mesh.are_all_axes_explicit if not wished else True)
        sources[key] = sharding.Sources(spec if wished else None, metadata, visible)
    return _one_mesh(meshes), sources


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _own_sharding(value: Any) -> Any:
    return None if _is_traced(value) else getattr(value, "sharding", None)


def _metadata(box: Any) -> tuple[PartitionSpec | None, Any]:
    """The spec that Flax's annotations ask for, with logical axis rules applied, and their mesh if they name one."""
    if isinstance(box, meta.Partitioned):
        rules = getattr(box, "rules", None) or linen.get_logical_axis_rules()
        if isinstance(box, linen.LogicallyPartitioned) or any(name in box.names for name, _ in rules):
            return (linen.logical_to_mesh_axes(box.names, rules) if rules else None), box.mesh  # type: ignore[arg-type]
        return box.get_partition_spec(), box.mesh
    if isinstance(box, nnx.Variable) and (wish := box.get_metadata("out_sharding", None)):
        wish = spmd.get_pspec(wish, box.get_metadata("sharding_rules", None))
        wish = getattr(wish, "sharding", wish)  # a layout holds a sharding
        return getattr(wish, "spec", wish), getattr(wish, "mesh", box.get_metadata("mesh", None))
    return None, None


def _one_mesh(candidates: list[Any]) -> Mesh | AbstractMesh | None:
    meshes = list(dict.fromkeys(mesh for mesh in candidates if mesh is not None and not mesh.empty))
    if len({(mesh.shape_tuple) for mesh in meshes}) > 1:
        raise ConfigError(f"The variables lie on different meshes: {listing(meshes)}. Put them all on one.")
    with contextlib.suppress(ValueError):  # JAX refuses to name the devices inside `jit`
        meshes.append(jax.sharding.get_mesh())
    meshes = [mesh for mesh in (*meshes, meta.get_global_mesh()) if mesh is not None and not mesh.empty]
    if not meshes or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    return next((m for m in meshes if isinstance(m, Mesh) and m.shape == meshes[0].shape), meshes[0])  # type: ignore


@functools.lru_cache(maxsize=32)
def replan(config: Config, old: Plan) -> Plan:
    """The plan for a state that another config made, provided that this config calls for the same state."""
    new = dataclasses.replace(routing.route(config, old.leaves), layout=old.layout, cohorts=old.cohorts)
    before, after = ([entry[:3] for entry in blueprint.of(plan).entries] for plan in (old, new))
    if before != after:
        owners = sorted({slot.owner for slot, *_ in set(before) ^ set(after)})
        raise ConfigError(
            f"This state was made by a config that keeps other state for: {listing(owners)}. "
            "Call `init`, or save a checkpoint and restore it with `migrate=True`."
        )
    return new
