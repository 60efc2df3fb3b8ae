"""Meshes from their description, and a model's shardings on one."""

from collections.abc import Mapping, Sequence

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from learners.core.placing.specs import axes_of, split_over, to_spec
from learners.core.plan import PARAMS, Key, Leaf, PyTree, with_axis
from learners.errors import ConfigError
from learners.learner import CompositeLearner
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables

MODEL_AXES = ("model", "tensor")
"""Every other mesh axis splits the batch."""


def parse_mesh(text: str) -> dict[str, int]:
    pairs = [[word.strip() for word in part.split("=")] for part in text.split(",")]
    sizes = {p[0]: int(p[1]) for p in pairs if len(p) == 2 and p[0].isidentifier() and p[1].isdecimal() and int(p[1])}
    if len(sizes) < len(pairs):
        raise ConfigError(f"Cannot read the mesh '{text}'. Give each axis once, with its size: data=2,model=4.")
    return sizes


def make_mesh(sizes: Mapping[str, int], devices: Sequence[jax.Device]) -> Mesh:
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), devices=devices)


def sharded_shapes(learner: CompositeLearner, variables: PyTree, mesh: Mesh | AbstractMesh | None) -> PyTree:
    """The variables as shapes with their shardings on a mesh.

    Unless the model or the config shards something, parameters are split along the mesh axes `model` and `fsdp`.
    """
    if mesh is None:
        return variables
    view = Variables(variables)

    def shapes(specs: Mapping[Key, PartitionSpec]) -> PyTree:
        def shape(key: Key, x: Value) -> jax.ShapeDtypeStruct:
            own = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(key, own)))

        return view.rebuild({key: shape(key, value) for key, value in view.leaves.items()})

    plan = bind(learner.config, shapes({})).plan
    if learner.config.sharding.rules or any(any(spec or ()) for spec in plan.specs.values()):
        return shapes(plan.specs)  # type: ignore[arg-type]
    return shapes({key: _default_spec(plan.within[key][0], mesh) for key in plan.variables if key[0] == PARAMS})


def _default_spec(leaf: Leaf, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """A stack is split as its layers would be."""
    shape = leaf.layer_shape
    split: list[tuple[str, ...]] = [()] * len(shape)
    for axis in MODEL_AXES:
        if axis in mesh.shape and len(split) > 1 and not split[-1] and shape[-1] % mesh.shape[axis] == 0:
            split[-1] = (axis,)
    spec = split_over(mesh.abstract_mesh, to_spec(split), shape, {"fsdp"} & {*mesh.axis_names})
    return to_spec(with_axis(axes_of(spec, len(shape)), leaf.axis, ())) if leaf.layers else spec
