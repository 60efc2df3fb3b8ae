"""Defines `LearnerState`, which joins the core's arrays with their plan, and fits it into JAX and Flax.

To JAX it is a pytree whose static metadata is the plan. To Linen it is a box of metadata, which gives the partition
specs of its arrays. To `flax.serialization` it is its arrays alone.
"""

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
from learners.core.plan import Flat, Layout, Plan, PyTree, Shape
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import AverageState, State, SubState
from learners.core.update import copies, metrics

_SCHEDULE_FREE_FIX = " For `schedule_free_eval_params`, call `learner.eval_variables({'params': params}, state)`."


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class LearnerState(meta.AxisMetadata[Any]):
    """The state of a `CompositeLearner`, as its `init` returns it.

    It is a pytree of arrays. The plan travels with it as static metadata, and is never saved.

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
    """The number of calls so far, whether they were accepted or skipped."""
    applied: jax.Array
    """The number of accepted updates so far."""
    consecutive_skips: jax.Array
    """The number of skipped steps since the last accepted one."""
    learners: dict[str, SubState]
    """The state of each learner, by its name."""
    averages: dict[str, AverageState]
    """The state of each average, by its name. `eval_variables` gives its weights."""
    plan: Plan
    """All that was fixed before the first step, such as each leaf's learner and sharding."""

    @property
    def hyperparams(self) -> Mapping[str, jax.Array]:
        """The first learner's `learning_rate` in the last update, where trainers look for that of optax. Read-only."""
        state_metrics = metrics.of_state(self.plan, arrays_of(self))
        first_learner = next(name for name in self.plan.config.learners if name in self.plan.owned)
        metric_name = f"{first_learner}/learning_rate"
        if metric_name not in state_metrics:
            return _Hyperparams({})
        return _Hyperparams({"learning_rate": state_metrics[metric_name]})

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            # optax's `schedule_free_eval_params` looks for these two fields.
            fix = _SCHEDULE_FREE_FIX if name in ("b1", "z") else ""
            raise AttributeError(f"A LearnerState has no attribute '{name}'.{fix}")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy of the state with some fields replaced.

        Args:
            **changes: the new values, by the names of their fields.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> int(state.replace(step=state.step + 5).step)
            5
        """
        return dataclasses.replace(self, **changes)

    def get_partition_spec(self) -> "LearnerState":
        """Returns a state with a `PartitionSpec` in place of each array. `flax.linen.get_partition_spec` calls this.

        The specs follow the metadata of the parameters, and use the same axis names, which may be logical ones.

        Example:
            >>> import jax, jax.numpy as jnp, learners
            >>> from flax import linen as nn
            >>> adam = {"optimizer": {"name": "adam", "learning_rate": 0.1}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": adam}})
            >>> state = learner.init({"params": {"w": nn.Partitioned(jnp.ones(8), ("model",))}})
            >>> [tuple(spec) for spec in jax.tree.leaves(state.get_partition_spec()) if spec]  # the two moments
            [('model',), ('model',)]
        """
        return assemble(self.plan, partition_specs(self.plan))

    def get_sharding(self, mesh: Mesh) -> "LearnerState":
        """Returns a state with a `NamedSharding` in place of each array. `flax.linen.get_sharding` calls this.

        Args:
            mesh: the mesh whose axes the metadata of the parameters names.

        Example:
            >>> import jax, jax.numpy as jnp, learners
            >>> from flax import linen as nn
            >>> adam = {"optimizer": {"name": "adam", "learning_rate": 0.1}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": adam}})
            >>> state = learner.init({"params": {"w": nn.Partitioned(jnp.ones(8), ("model",))}})
            >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "model")
            >>> state = jax.device_put(state, state.get_sharding(mesh))
            >>> state.step.sharding.mesh.axis_names
            ('model',)
        """
        entries = state_spec.of(self.plan).entries
        entry_specs = partition_specs(self.plan, mesh.abstract_mesh)
        replicated = NamedSharding(mesh, PartitionSpec())
        shardings = [
            entry._replace(spec=spec).sharding(replicated) for entry, spec in zip(entries, entry_specs, strict=True)
        ]
        return assemble(self.plan, shardings)

    # The rest of Linen's protocol for boxes.

    def unbox(self) -> "_Unboxed":
        """Returns a stand-in that `flax.linen.unbox` turns back into this state, since there is no box to take off.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> from flax import linen as nn
            >>> type(nn.unbox(state)).__name__
            'LearnerState'
        """
        return _Unboxed(self)

    def replace_boxed(self, val: Any) -> Any:
        """Returns `val`, since a state is its own box. `flax.core.meta.replace_boxed` calls this.

        Args:
            val: the state that takes this one's place.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> int(state.replace_boxed(state.replace(step=5)).step)
            5
        """
        return val

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        """Returns the state unchanged, since none of Linen's lifted transforms adds an axis to it.

        Args:
            index: the position of the new axis. It is ignored.
            params: the transform's `metadata_params`. They are ignored.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> state.add_axis(0, {}) is state
            True
        """
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        """Returns the state unchanged, since none of Linen's lifted transforms removes an axis from it.

        Args:
            index: the position of the axis. It is ignored.
            params: the transform's `metadata_params`. They are ignored.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> state.remove_axis(0, {}) is state
            True
        """
        return self

    # JAX's protocol for pytrees.

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], "_Metadata"]:
        """Returns the fields that hold arrays, and the plan as static metadata. `jax.tree.flatten` calls this.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> children, _ = state.tree_flatten()
            >>> children[0] is state.step
            True
        """
        children = (self.step, self.applied, self.consecutive_skips, self.learners, self.averages)
        return children, _Metadata(self.plan, holds_arrays=_is_concrete(self.step))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, PyTree]], "_Metadata"]:
        """Returns what `tree_flatten` does, with each field's name. `jax.tree.flatten_with_path` calls this.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> children, _ = state.tree_flatten_with_keys()
            >>> [key.name for key, _ in children]
            ['step', 'applied', 'consecutive_skips', 'learners', 'averages']
        """
        children, metadata = self.tree_flatten()
        keys = [GetAttrKey(field) for field in State._fields]
        return list(zip(keys, children, strict=True)), metadata

    @classmethod
    def tree_unflatten(cls, metadata: "_Metadata", children: State) -> Self:
        """Builds a state from the results of `tree_flatten`. `jax.tree.unflatten` calls this.

        Args:
            metadata: the static metadata, which holds the plan.
            children: the values of the fields that hold arrays.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> variables = {"params": {"body": {"kernel": jnp.eye(2)}, "head": {"kernel": jnp.eye(2)}}}
            >>> state = learners.CompositeLearner("default").init(variables)
            >>> children, metadata = state.tree_flatten()
            >>> learners.LearnerState.tree_unflatten(metadata, children).plan is state.plan
            True
        """
        return cls(*children, metadata.plan)


class _Hyperparams(UserDict[str, jax.Array]):
    """A mapping that refuses writes. Under optax's `inject_hyperparams` one sets the rate; here it would do nothing."""

    def __init__(self, values: dict[str, jax.Array]) -> None:
        self.data = values

    def __setitem__(self, name: str, value: jax.Array) -> NoReturn:
        raise TypeError(
            f"`hyperparams` only reports. To set it at run time, write `{name}: {{input: NAME}}` in the config, "
            "and pass `inputs={'NAME': value}` to `update`."
        )


@dataclasses.dataclass(frozen=True)
class _Unboxed:
    """A pytree that flattens as its state does, and unflattens to a `LearnerState`.

    `flax.linen.unbox` maps over what `unbox` returns, to reach inner boxes. Given the state itself, it would find the
    same box again, and never end. Mapping over this gives the state back.
    """

    state: LearnerState

    def __getattr__(self, name: str) -> Any:
        """Reads the state's attributes, for code that calls `unbox` itself and keeps the result."""
        return getattr(object.__getattribute__(self, "state"), name)


jax.tree_util.register_pytree_node(
    _Unboxed,
    lambda unboxed: unboxed.state.tree_flatten(),
    LearnerState.tree_unflatten,  # type: ignore[arg-type]
)


def as_state(state: object) -> LearnerState:
    """Returns a user's argument as a `LearnerState`, or raises a TypeError."""
    if isinstance(state, _Unboxed):
        state = state.state
    if not isinstance(state, LearnerState):
        raise TypeError(f"Expected the state that `init` returned, got a {type(state).__name__}.")
    return state


def states_in(tree: PyTree) -> list[LearnerState]:
    """Returns each `LearnerState` inside a pytree, such as the state of an optax chain."""

    def is_state(node: object) -> bool:
        return isinstance(node, LearnerState | _Unboxed)

    return [as_state(node) for node in jax.tree.leaves(tree, is_leaf=is_state) if is_state(node)]


def arrays_of(state: LearnerState) -> State:
    """Returns the state's arrays, without the plan and without the variables that `nnx.Optimizer` puts around them."""

    def unwrap(node: Any) -> Any:
        return node.get_value() if is_variable(node) else node

    arrays: State = jax.tree.map(unwrap, _without_plan(state), is_leaf=is_variable)
    return arrays


def with_arrays(state: LearnerState, arrays: State) -> LearnerState:
    """Returns a state with these arrays, and with the plan and any NNX variables of `state`. It undoes `arrays_of`."""
    structure = jax.tree.structure(_without_plan(state))
    children: State = jax.tree.unflatten(structure, jax.tree.leaves(arrays))
    return LearnerState(*children, state.plan)


def _without_plan(state: LearnerState) -> State:
    children, _ = state.tree_flatten()
    return State(*children)


def caught_up(state: LearnerState, leaves: Flat) -> LearnerState:
    """Returns the state with its copies of the weights, such as averages, brought up to date with these variables."""
    arrays = copies.caught_up(state.plan, state.plan.mutable(leaves), arrays_of(state))
    return with_arrays(state, arrays)


def assemble(plan: Plan, leaves: Iterable[PyTree]) -> LearnerState:
    """Returns the state with these leaves, one for each entry of the plan's `StateSpec`."""
    return LearnerState(*state_spec.of(plan).assemble(leaves), plan)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _is_concrete(value: Any) -> bool:
    """Returns whether the value is an array with numbers in it, and not a tracer, a shape or a sharding."""
    if is_variable(value):
        value = value.get_raw_value()
    return isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer)


class _Metadata:
    """A plan as the static metadata of a pytree.

    A compiled step holds the weights to its plan's layout, so two states of arrays are equal only if their layouts are.
    A tree of shardings, shapes or tracers only describes a state, often without knowing the layout. There, an unknown
    spec agrees with any other, so that `shardings` and `eval_shape(init)` fit the state from any `init`.
    """

    __slots__ = ("holds_arrays", "plan")

    def __init__(self, plan: Plan, holds_arrays: bool) -> None:
        self.plan = plan
        self.holds_arrays = holds_arrays

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Metadata):
            return False
        plan = self.plan
        other_plan = other.plan
        if plan is other_plan:
            return True
        if (plan.config, plan.leaves, plan.cohorts) != (other_plan.config, other_plan.leaves, other_plan.cohorts):
            return False
        return _layouts_agree(plan, plan.layout, other_plan.layout, strict=self.holds_arrays and other.holds_arrays)

    def __hash__(self) -> int:
        return hash(self.plan)

    def __repr__(self) -> str:
        return repr(self.plan)


def _layouts_agree(plan: Plan, first: Layout | None, second: Layout | None, strict: bool) -> bool:
    """Returns whether two layouts split the plan's variables alike. Unless `strict`, None agrees with anything."""
    if first is None or second is None:
        return first is second or not strict
    if first.mesh != second.mesh:
        return False
    ranks = [len(variable.shape) for variable in plan.variables.values()]
    for first_specs, second_specs in ((first.specs, second.specs), (first.state_specs, second.state_specs)):
        for rank, first_spec, second_spec in zip(ranks, first_specs, second_specs, strict=True):
            if not _specs_agree(first_spec, second_spec, rank, strict):
                return False
    return True


def _specs_agree(first: PartitionSpec | None, second: PartitionSpec | None, rank: int, strict: bool) -> bool:
    if first is None or second is None:
        return first is second or not strict
    return specs.axes_of(first, rank) == specs.axes_of(second, rank)


# For `flax.serialization`.


def _to_state_dict(state: LearnerState) -> dict[str, Any]:
    state_dict: dict[str, Any] = serialization.to_state_dict(arrays_of(state))
    return state_dict


def _from_state_dict(state: LearnerState, state_dict: dict[str, Any]) -> LearnerState:
    targets = arrays_of(state)
    restored = serialization.from_state_dict(targets, state_dict)
    return with_arrays(state, jax.tree.map(_upcast_restored, restored, targets))


def _upcast_restored(restored: np.ndarray, target: jax.Array) -> np.ndarray:
    """Gives a restored array its target's dtype, where an earlier release stored it in a narrower one.

    The first release let `state_dtype` narrow arrays that need their digits, and two releases kept scalars in float32.
    """
    stored_dtype = getattr(restored, "dtype", None)
    target_dtype = getattr(target, "dtype", None)
    was_narrowed = stored_dtype in (jnp.bfloat16, jnp.float16) and target_dtype == jnp.float32
    needs_float64 = stored_dtype == jnp.float32 and target_dtype == jnp.float64
    return restored.astype(target_dtype) if was_narrowed or needs_float64 else restored


serialization.register_serialization_state(LearnerState, _to_state_dict, _from_state_dict)


# For Flax's sharding helpers, which go by the annotations of the model.


def partition_specs(plan: Plan, mesh: AbstractMesh | None = None) -> list[PartitionSpec]:
    """Returns a spec for each array of the state, in the model's own axis names.

    `sharding.state_axes` needs a mesh: `mesh`, or else the plan's. If it cannot be applied, there is a warning.
    """
    if mesh is None and plan.layout:
        mesh = plan.layout.mesh
    state_axes = plan.config.sharding.state_axes
    entry_specs = []
    lacks_state_axes = False
    for entry in state_spec.of(plan).entries:
        spec = _spec_from_annotation(plan, entry, mesh)
        if state_axes and entry.slot.leaf and entry.shape:
            if mesh and set(state_axes) <= set(mesh.axis_names) and not specs.problem(spec, entry.shape, mesh):
                shape = specs.divisible_shape(plan.by_key[entry.slot.leaf], entry.shape)
                spec = specs.split_over(mesh, spec, shape, state_axes)
            else:
                lacks_state_axes = True
        entry_specs.append(spec)
    if lacks_state_axes:
        warnings.warn(
            "These specs leave out `sharding.state_axes`, which needs the mesh and annotations that name its axes. "
            "Take the state's shardings from `learner.shardings`, under `jax.set_mesh` and your logical axis rules.",
            stacklevel=2,
        )
    return entry_specs


def _spec_from_annotation(plan: Plan, entry: ArraySpec, mesh: AbstractMesh | None) -> PartitionSpec:
    """Returns the spec for an array of the state that follows from the annotation of its variable."""
    if not entry.slot.leaf or not entry.shape:
        return PartitionSpec()
    leaf = plan.by_key[entry.slot.leaf]
    annotation = plan.annotated.get(leaf.variable.key)
    annotated_spec = None
    if annotation is not None:
        annotated_spec = annotation.variable if annotation.state is None else annotation.state
    leaf_spec = specs.for_leaf(mesh, leaf, annotated_spec or PartitionSpec())

    if entry.role == "split_factor":
        if mesh and not specs.problem(leaf_spec, leaf.shape, mesh):
            return specs.factor_spec(mesh, leaf, leaf_spec, entry.shape)
        return _logical_factor_spec(leaf_spec, leaf.shape, entry.shape)
    if annotation is None:
        return leaf_spec
    return state_spec.project(leaf_spec, len(leaf.shape), state_spec.leaf_axes(plan, entry))


def _logical_factor_spec(leaf_spec: PartitionSpec, leaf_shape: Shape, factor_shape: Shape) -> PartitionSpec:
    """Returns the spec for a matrix factor, where the sizes of the mesh's axes are unknown.

    A name that splits an axis of the leaf can also split a side of the factor that is a multiple of that axis.
    """
    leaf_axes = zip(leaf_shape, specs.axes_of(leaf_spec, len(leaf_shape)), strict=True)
    factor_names: list[tuple[str, ...]] = [()] * len(factor_shape)
    for size, names in sorted(leaf_axes, reverse=True):
        if size == 0:
            continue
        free_axes = [axis for axis, side in enumerate(factor_shape) if side % size == 0 and not factor_names[axis]]
        if free_axes:
            factor_names[free_axes[-1]] = names
    return specs.to_spec(factor_names)


def nnx_annotation(spec: PartitionSpec | None) -> dict[str, Any]:
    """Returns the metadata from which NNX's sharding helpers read a variable's spec, or none if nothing is split."""
    if spec is None or not any(spec):
        return {}
    return {"out_sharding": tuple(spec), "eager_sharding": False}
