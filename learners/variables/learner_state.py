"""`LearnerState`: the core's arrays together with their plan, as JAX and Flax see them."""

import dataclasses
import warnings
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization
from flax.core import meta
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey

from learners.core.arrays import specs
from learners.core.arrays.specs import axes_of
from learners.core.plan import Flat, Layout, Plan, PyTree, Shape
from learners.core.planning import state_spec
from learners.core.state import AverageState, State, SubState
from learners.core.update import copies, metrics

_SCHEDULE_FREE_FIX = " For `schedule_free_eval_params`, call `learner.eval_variables({'params': params}, state)`."


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class LearnerState(meta.AxisMetadata[Any]):
    """What `CompositeLearner.init` returns. The plan rides along as static metadata and is never saved.

    To Linen the whole state is one box, so `get_partition_spec` and `get_sharding` split each array like its parameter.
    A box around each array would change the paths under which the state is stored.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> state = learner.init(variables)
        >>> grads = {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.full((4, 1), jnp.nan)}}
        >>> _, state, _ = learner.update(variables, state, grads)
        >>> int(state.step), int(state.applied)
        (1, 0)
    """

    step: jax.Array
    """Calls so far."""
    applied: jax.Array
    """Accepted updates so far."""
    consecutive_skips: jax.Array
    """Skipped steps since the last accepted one."""
    learners: dict[str, SubState]
    """The state of each learner, by its name."""
    averages: dict[str, AverageState]
    """The state of each average, by its name. `eval_variables` gives its weights."""
    plan: Plan

    @property
    def hyperparams(self) -> Mapping[str, jax.Array]:
        """The first learner's `learning_rate` in the last update, where trainers look for that of optax."""
        values = metrics.of_state(self.plan, arrays_of(self))
        rate = f"{next(name for name in self.plan.config.learners if name in self.plan.owned)}/learning_rate"
        return _Hyperparams({"learning_rate": values[rate]} if rate in values else {})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            fix = _SCHEDULE_FREE_FIX if name in ("b1", "z") else ""
            raise AttributeError(f"A LearnerState has no attribute '{name}'.{fix}")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], "_Metadata"]:
        children = self.step, self.applied, self.consecutive_skips, self.learners, self.averages
        return children, _Metadata(self.plan, _is_concrete(self.step))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, PyTree]], "_Metadata"]:
        children, metadata = self.tree_flatten()
        return list(zip(map(GetAttrKey, State._fields), children, strict=True)), metadata

    @classmethod
    def tree_unflatten(cls, metadata: "_Metadata", children: State) -> Self:
        return cls(*children, metadata.plan)

    def get_partition_spec(self) -> "LearnerState":
        """For `flax.linen.get_partition_spec`."""
        return assemble(self.plan, partition_specs(self.plan))

    def get_sharding(self, mesh: Mesh) -> "LearnerState":
        """For `flax.linen.get_sharding`."""
        specs = zip(state_spec.of(self.plan).entries, partition_specs(self.plan, mesh.abstract_mesh), strict=True)
        return assemble(self.plan, (e._replace(spec=spec).sharding(NamedSharding(mesh, jax.P())) for e, spec in specs))

    # The rest of Linen's protocol. There is nothing to take off, and no lifted transform changes the state's axes.

    def unbox(self) -> "_Unboxed":
        return _Unboxed(self)

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self


class _Hyperparams(UserDict[str, jax.Array]):
    """With `inject_hyperparams`, writing to this sets the rate. Here it would do nothing."""

    def __init__(self, values: dict[str, jax.Array]) -> None:
        self.data = values

    def __setitem__(self, name: str, value: jax.Array) -> NoReturn:
        raise TypeError(
            f"`hyperparams` only reports. To set it at run time, write `{name}: {{input: NAME}}` in the config, "
            "and pass `inputs={'NAME': value}` to `update`."
        )


@dataclasses.dataclass(frozen=True)
class _Unboxed:
    """`flax.linen.unbox` maps over what `unbox` returns, for inner boxes. Mapping over this gives the state back."""

    state: LearnerState

    def __getattr__(self, name: str) -> Any:
        """For code that calls `unbox` itself, and keeps the result."""
        return getattr(object.__getattribute__(self, "state"), name)


jax.tree_util.register_pytree_node(_Unboxed, lambda x: x.state.tree_flatten(), LearnerState.tree_unflatten)  # type: ignore[arg-type]


def as_state(state: object) -> LearnerState:
    state = state.state if isinstance(state, _Unboxed) else state
    if not isinstance(state, LearnerState):
        raise TypeError(f"Expected the state that `init` returned, got a {type(state).__name__}.")
    return state


def states_in(tree: PyTree) -> list[LearnerState]:
    """Our states inside any pytree, such as the state of an optax chain."""

    def is_ours(node: object) -> bool:
        return isinstance(node, LearnerState | _Unboxed)

    return [as_state(node) for node in jax.tree.leaves(tree, is_leaf=is_ours) if is_ours(node)]


def arrays_of(state: LearnerState) -> State:
    """Without the plan, and without the variables that `nnx.Optimizer` puts around each array."""
    arrays = State(*state.tree_flatten()[0])
    unboxed: State = jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, arrays, is_leaf=is_variable)
    return unboxed


def with_arrays(state: LearnerState, arrays: State) -> LearnerState:
    """The reverse of `arrays_of`."""
    structure = jax.tree.structure(State(*state.tree_flatten()[0]))
    return LearnerState(*jax.tree.unflatten(structure, jax.tree.leaves(arrays)), state.plan)  # type: ignore[call-arg]


def caught_up(state: LearnerState, leaves: Flat) -> LearnerState:
    """The state, with its copies of the weights brought up to date with these variables."""
    return with_arrays(state, copies.caught_up(state.plan, state.plan.mutable(leaves), arrays_of(state)))


def assemble(plan: Plan, leaves: Iterable[PyTree]) -> LearnerState:
    """The state with these leaves, one for each entry of the plan's blueprint."""
    return LearnerState(*state_spec.of(plan).assemble(leaves), plan)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _is_concrete(value: Any) -> bool:
    value = value.get_raw_value() if is_variable(value) else value
    return isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer)


class _Metadata:
    """A plan as pytree metadata.

    A compiled step holds the weights to its plan's layout, so two states of arrays are equal only if their layouts are.
    A tree of shardings, shapes or tracers only describes a state, often without knowing the layout. There, what is
    not known agrees with anything, so that `shardings` and `eval_shape(init)` fit the state from any `init`.
    """

    __slots__ = ("holds_arrays", "plan")

    def __init__(self, plan: Plan, holds_arrays: bool) -> None:
        self.plan, self.holds_arrays = plan, holds_arrays

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Metadata):
            return False
        a, b = self.plan, other.plan
        if a is b:
            return True
        if (a.config, a.leaves, a.cohorts) != (b.config, b.leaves, b.cohorts):
            return False
        return _layouts_agree(a, a.layout, b.layout, strict=self.holds_arrays and other.holds_arrays)

    def __hash__(self) -> int:
        return hash(self.plan)

    def __repr__(self) -> str:
        return repr(self.plan)


def _layouts_agree(plan: Plan, a: Layout | None, b: Layout | None, strict: bool) -> bool:
    if a is None or b is None:
        return a is b or not strict
    if a.mesh != b.mesh:
        return False
    variables = list(plan.variables.values())
    for leaf, x, y in zip(variables * 2, a.specs + a.state_specs, b.specs + b.state_specs, strict=True):
        if x is None or y is None:
            if strict and x is not y:
                return False
        elif axes_of(x, len(leaf.shape)) != axes_of(y, len(leaf.shape)):
            return False
    return True


def _to_state_dict(state: LearnerState) -> dict[str, Any]:
    stored: dict[str, Any] = serialization.to_state_dict(arrays_of(state))
    return stored


def _from_state_dict(state: LearnerState, stored: dict[str, Any]) -> LearnerState:
    def in_its_type(value: np.ndarray, like: jax.Array) -> np.ndarray:
        # The first release let `state_dtype` narrow arrays that need their digits, and two kept scalars in float32.
        stored, wanted = getattr(value, "dtype", None), getattr(like, "dtype", None)
        is_widened = (stored in (jnp.bfloat16, jnp.float16) and wanted == jnp.float32) or (
            stored == jnp.float32 and wanted == jnp.float64
        )
        return value.astype(wanted) if is_widened else value

    like = arrays_of(state)
    return with_arrays(state, jax.tree.map(in_its_type, serialization.from_state_dict(like, stored), like))


serialization.register_serialization_state(LearnerState, _to_state_dict, _from_state_dict)


def partition_specs(plan: Plan, mesh: AbstractMesh | None = None) -> list[PartitionSpec]:
    """One for each entry of the blueprint, in the model's own axis names. `state_axes` needs to know the mesh."""
    mesh = mesh or (plan.layout.mesh if plan.layout else None)
    state_axes, found, left_out = plan.config.sharding.state_axes, [], False
    for entry in state_spec.of(plan).entries:
        spec = _annotation(plan, entry, mesh)
        if state_axes and entry.slot.leaf and entry.shape:
            if mesh and {*state_axes} <= {*mesh.axis_names} and not specs.problem(spec, entry.shape, mesh):
                shape = specs.divisible_shape(plan.by_key[entry.slot.leaf], entry.shape)
                spec = specs.split_over(mesh, spec, shape, state_axes)
            else:
                left_out = True
        found.append(spec)
    if left_out:
        warnings.warn(
            "These specs leave out `sharding.state_axes`, which needs the mesh and annotations that name its axes. "
            "Take the state's shardings from `learner.shardings`, under `jax.set_mesh` and your logical axis rules.",
            stacklevel=2,
        )
    return found


def _annotation(plan: Plan, entry: state_spec.ArraySpec, mesh: AbstractMesh | None) -> PartitionSpec:
    leaf = plan.by_key[entry.slot.leaf] if entry.slot.leaf else None
    annotation = plan.annotated.get(leaf.variable.key) if leaf else None
    if leaf is None or not entry.shape:
        return PartitionSpec()
    spec = annotation and (annotation.variable if annotation.state is None else annotation.state)
    spec = specs.for_leaf(mesh, leaf, spec or PartitionSpec())
    if entry.role != "split_factor":
        return state_spec.project(spec, len(leaf.shape), state_spec.leaf_axes(plan, entry)) if annotation else spec
    if mesh and not specs.problem(spec, leaf.shape, mesh):
        return specs.factor_spec(mesh, leaf, spec, entry.shape)
    return _in_logical_names(spec, leaf.shape, entry.shape)


def _in_logical_names(spec: PartitionSpec, leaf: Shape, factor: Shape) -> PartitionSpec:
    """A name that splits an axis of the leaf can also split a side of the factor that is a multiple of that axis."""
    split: list[tuple[str, ...]] = [()] * len(factor)
    for size, names in sorted(zip(leaf, specs.axes_of(spec, len(leaf)), strict=True), reverse=True):
        free = [axis for axis, side in enumerate(factor) if size and side % size == 0 and not split[axis]]
        if free:
            split[free[-1]] = names
    return specs.to_spec(split)


def nnx_annotation(spec: PartitionSpec | None) -> dict[str, Any]:
    """The metadata under which NNX's sharding helpers find a variable's spec. Empty if nothing is split."""
    return {"out_sharding": tuple(spec), "eager_sharding": False} if spec is not None and any(spec) else {}
