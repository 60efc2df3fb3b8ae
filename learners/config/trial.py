"""Tries each factory on abstract values while the config loads, so that one that cannot work is refused early.

A trial runs under `jax.eval_shape`, with one small matrix for a model. It computes nothing, but it raises what the
factory would raise, and it shows which state an optimizer keeps.
"""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from learners.config.calls import Chain, Clock, Constraint, Schedule, TransformSpec, Varying
from learners.config.values import Problems
from learners.optimizers import traits
from learners.optimizers.traits import Role

_COUNT = jax.ShapeDtypeStruct((), jnp.int32)
_LOSS = jax.ShapeDtypeStruct((), jnp.float32)
_PARAMS = {"matrix": jax.ShapeDtypeStruct((4, 4), jnp.float32)}


def _clock(count: jax.Array) -> Clock:
    """Returns a clock that has a traced value for any input, as a real step would."""
    return Clock(count, collections.defaultdict(lambda: jnp.float32(count)))


def try_constraint(constraint: Constraint) -> None:
    """Checks that the constraint's factory accepts its arguments, and returns a function."""

    def build(count: jax.Array) -> None:
        projection: object = constraint.build(_clock(count))
        if not callable(projection):
            raise TypeError(f"it returns a {type(projection).__name__}, not a function of the weights")

    if constraint.name == "clip":
        _check_clip_range(constraint)
    try:
        jax.eval_shape(build, _COUNT)
    except Exception as error:
        raise _refusal(constraint.name, error) from None


def _check_clip_range(clip: Constraint) -> None:
    if not clip.arguments:
        raise ValueError("clip needs `min`, `max` or both.")
    low = clip.argument("min")
    high = clip.argument("max")
    if isinstance(low, Varying) or isinstance(high, Varying):
        return
    if low > high:
        raise Problems([(("min",), f"{low:g} lies above `max`, {high:g}.")])


def try_schedule(schedule: Schedule) -> None:
    """Checks that the schedule's factory accepts its arguments, and that the schedule gives a scalar."""
    if schedule.name == "join_schedules":
        boundaries = list(schedule.argument("boundaries"))
        pieces = schedule.argument("schedules")
        if len(boundaries) != len(pieces) - 1 or boundaries != sorted(boundaries):
            raise Problems([(("boundaries",), "give one boundary fewer than schedules, in rising order.")])
    try:
        shape = jax.eval_shape(lambda count: schedule.at(_clock(count)), _COUNT).shape
    except Exception as error:
        raise _refusal(schedule.name, error) from None
    if shape:
        raise ValueError(f"{schedule.name} must give one number for each step, not an array of shape {shape}.")


def try_transform(transform: TransformSpec) -> TransformSpec:
    """Checks that the transformation can make an update. Returns it with `has_state` set, if the trial shows that."""
    _check_known_limits(transform)
    try:
        if not transform.is_built_in:  # a user's optimizer may rely on the real model's structure, so it is only built
            _try_building(transform)
            return transform
        state = _state_after_update(transform)
    except jax.errors.ConcretizationTypeError:
        scheduled = ", ".join(name for name, value in transform.arguments if isinstance(value, Varying))
        raise ValueError(
            f"{transform.name} branches in Python on a scheduled value ({scheduled}). Give a number."
        ) from None
    except Exception as error:
        raise _refusal(transform.name, error) from None
    return dataclasses.replace(transform, has_state=bool(jax.tree.leaves(state)))


def _check_known_limits(transform: TransformSpec) -> None:
    """Refuses the uses of a transformation that are known not to work here, whatever a trial would show."""
    name = transform.name
    if not transform.traits.wraps_line_search and any(inner.searches for inner in transform.nested()):
        raise ValueError(f"a line search cannot lie inside {name}. Put it at the end of the learner's chain.")
    if name == "sam" and transform.argument("opaque_mode"):
        raise ValueError("sam's opaque mode takes gradients inside the update. Use the config's own key `sam`.")
    for argument, value in transform.arguments:
        is_scheduled = any(isinstance(element, Varying) for element in jax.tree.leaves(value))
        if is_scheduled and argument in transform.traits.fixed_arguments:
            message = f"{name} cannot follow a schedule or an input in this argument. Give a number."
            raise Problems([((argument,), message)])


def _try_building(transform: TransformSpec) -> None:
    def build(count: jax.Array) -> None:
        _build(transform, count)

    jax.eval_shape(build, _COUNT)


def _state_after_update(transform: TransformSpec) -> optax.OptState:
    """Returns the shapes of the state after one update of the trial's matrix."""

    def update(count: jax.Array, params: Any, **extra_args: Any) -> optax.OptState:
        tx = _build(transform, count)
        grads = params  # only the shapes matter
        if transform.searches:
            extra_args |= {"grad": grads, "value_fn": optax.tree.sum}
        return tx.update(grads, tx.init(params), params, **extra_args)[1]

    needs_loss = transform.searches or any(inner.traits.needs_loss for inner in transform.walk())
    extra_args = {"value": _LOSS} if needs_loss else {}
    state: optax.OptState = jax.eval_shape(update, _COUNT, _PARAMS, **extra_args)
    return state


def _initial_state(transform: TransformSpec) -> optax.OptState | None:
    """Returns the shapes of the first state for the trial's matrix, or None if `init` fails on it."""

    def init(count: jax.Array, params: Any) -> optax.OptState:
        return _build(transform, count).init(params)

    try:
        state: optax.OptState = jax.eval_shape(init, _COUNT, _PARAMS)
    except Exception:  # a user's optimizer may rely on the real model's structure
        return None
    return state


def _build(transform: TransformSpec, count: jax.Array) -> optax.GradientTransformationExtraArgs:
    """Builds the optax transformation, with masks that select every leaf."""

    def bind_masks(inner: TransformSpec) -> dict[str, Any]:
        return dict.fromkeys(inner.masks(), _select_everything)

    tx = transform.build(_clock(count), bind_masks)
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(f"it returns a {type(tx).__name__}, not an optax.GradientTransformation")
    return optax.with_extra_args_support(tx)


def _select_everything(tree: Any) -> Any:
    return jax.tree.map(lambda _: True, tree)


def _refusal(name: str, error: Exception) -> ValueError:
    """Returns the error for a failed trial, which quotes the first line of what the factory raised."""
    lines = str(error).strip().splitlines()
    cause = lines[0] if lines else type(error).__name__
    return ValueError(f"{name} refuses these arguments: {cause.rstrip('.')}.")


def why_not_narrowed(chain: Chain) -> str | None:
    """Returns why the chain's state cannot be stored with few digits, or None if it can.

    That is safe only for arrays that are known to be moments.
    """
    for transform in chain.transforms:
        if any(inner.traits.subtracts_moments for inner in transform.walk()) or _is_centered(transform):
            cause = f"{transform.name} subtracts one moment from another, which takes all their digits"
            return f"{cause}. Leave the key out."
    all_roles: set[Role | None] = set()
    for transform in chain.transforms:
        roles = _roles_of_leaf_state(transform)
        if None in roles:
            return f"it is not known what the state of {transform.name} holds. Say so with `register(..., roles=...)`."
        all_roles |= roles
    if all_roles.isdisjoint({"moment", "second_moment"}):
        names = " + ".join(transform.name for transform in chain.transforms)
        return f"{names} keeps no moment for each weight. Leave the key out."
    return None


def _is_centered(transform: TransformSpec) -> bool:
    """Returns whether the state is that of a centered RMSProp, which may also lie inside a registered optimizer."""

    def is_centered_state(node: object) -> bool:
        return type(node).__name__.startswith("ScaleByRStdDev")  # optax exports only one of the two classes

    nodes = jax.tree.leaves(_initial_state(transform), is_leaf=is_centered_state)
    return any(is_centered_state(node) for node in nodes)


def _roles_of_leaf_state(transform: TransformSpec) -> set[Role | None]:
    """Returns the roles of the state's arrays that have their leaf's shape. None stands for an unknown role."""
    declared_roles: dict[str, Role] = {}
    for inner in transform.walk():
        declared_roles.update(inner.traits.roles)
    state = _initial_state(transform)
    if state is None:
        return set(declared_roles.values()) or {None}

    roles = set()
    arrays = jax.tree.leaves_with_path(state)
    for (path, array), role in zip(arrays, traits.of_optax_state(state), strict=True):
        for key in path:  # the innermost declared field decides
            field = jax.tree_util.keystr((key,), simple=True)
            role = declared_roles.get(field, role)
        if array.shape == _PARAMS["matrix"].shape:
            roles.add(role)
    return roles
