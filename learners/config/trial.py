"""Runs each factory once on abstract values, so that one that cannot work fails when the config loads."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from learners.config.calls import Chain, Clock, Constraint, Schedule, Stage, Varying
from learners.config.values import Problems
from learners.optimizers import traits
from learners.optimizers.traits import Role

_COUNT = jax.ShapeDtypeStruct((), jnp.int32)
_LOSS = jax.ShapeDtypeStruct((), jnp.float32)
_PARAMS = {"matrix": jax.ShapeDtypeStruct((4, 4), jnp.float32)}


def _clock(count: jax.Array) -> Clock:
    return Clock(count, collections.defaultdict(lambda: jnp.float32(count)))


def try_constraint(constraint: Constraint) -> None:
    def build(count: jax.Array) -> None:
        projection: object = constraint.build(_clock(count))
        if not callable(projection):
            raise TypeError(f"it returns a {type(projection).__name__}, not a function of the weights")

    if constraint.name == "clip":
        low, high = constraint.argument("min"), constraint.argument("max")
        if not constraint.arguments:
            raise ValueError("clip needs `min`, `max` or both.")
        if not isinstance(low, Varying) and not isinstance(high, Varying) and low > high:
            raise Problems([(("min",), f"{low:g} lies above `max`, {high:g}.")])
    try:
        jax.eval_shape(build, _COUNT)
    except Exception as error:
        raise ValueError(f"{constraint.name} refuses these arguments: {_first_line(error)}") from None


def try_schedule(schedule: Schedule) -> None:
    if schedule.name == "join_schedules":
        boundaries = list(schedule.argument("boundaries"))
        if len(boundaries) != len(schedule.argument("schedules")) - 1 or boundaries != sorted(boundaries):
            raise Problems([(("boundaries",), "give one boundary fewer than schedules, in rising order.")])
    try:
        shape = jax.eval_shape(lambda count: schedule.at(_clock(count)), _COUNT).shape
    except Exception as error:
        raise ValueError(f"{schedule.name} refuses these arguments: {_first_line(error)}") from None
    if shape:
        raise ValueError(f"{schedule.name} must give one number for each step, not an array of shape {shape}.")


def try_stage(stage: Stage) -> Stage:
    """Returns the stage, with what the trial showed about it."""
    _check_known_limits(stage)

    def step(count: jax.Array, params: Any, **extra: jax.Array) -> Any:
        tx = _build(stage, count)
        return tx.update(params, tx.init(params), params, **extra)[1]

    try:
        if not stage.built_in:  # a user's optimizer may rely on the real model's structure, so it is only built
            jax.eval_shape(lambda count: _build(stage, count) and None, _COUNT)
            return stage
        extra = {"value": _LOSS} if any(each.traits.needs_loss for each in stage.walk()) else {}
        state = jax.eval_shape(step, _COUNT, _PARAMS, **extra)
    except jax.errors.ConcretizationTypeError:
        scheduled = ", ".join(name for name, value in stage.arguments if isinstance(value, Varying))
        raise ValueError(
            f"{stage.name} branches in Python on a scheduled value ({scheduled}). Give a number."
        ) from None
    except Exception as error:
        raise ValueError(f"{stage.name} refuses these arguments: {_first_line(error)}") from None
    return dataclasses.replace(stage, has_state=bool(jax.tree.leaves(state)))


def first_state(stage: Stage) -> optax.OptState | None:
    """The shapes of its state for one float32 matrix, if it can be had."""
    try:
        state: optax.OptState = jax.eval_shape(lambda count, params: _build(stage, count).init(params), _COUNT, _PARAMS)
    except Exception:  # a user's optimizer may rely on the real model's structure
        return None
    return state


def roles_of(stage: Stage) -> set[Role | None]:
    """Those of the arrays that it keeps in the shape of a matrix. None for one whose role is not known."""
    declared = {field: role for each in stage.walk() for field, role in each.traits.roles}
    state = first_state(stage)
    if state is None:
        return set(declared.values()) or {None}
    found = set()
    for (path, array), role in zip(jax.tree.leaves_with_path(state), traits.of_optax_state(state), strict=True):
        for key in path:
            role = declared.get(jax.tree_util.keystr((key,), simple=True), role)
        if array.shape == _PARAMS["matrix"].shape:
            found.add(role)
    return found


def _build(stage: Stage, count: jax.Array) -> optax.GradientTransformationExtraArgs:
    tx = stage.build(_clock(count), lambda each: dict.fromkeys(each.masks(), _everything))
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(f"it returns a {type(tx).__name__}, not an optax.GradientTransformation")
    return optax.with_extra_args_support(tx)


def _check_known_limits(stage: Stage) -> None:
    if stage.name == "lbfgs" and stage.argument("linesearch") is not None:
        raise ValueError(
            "lbfgs's line search evaluates the loss again inside the update, which cannot work here. "
            "Set `linesearch: null` and a `learning_rate`."
        )
    if stage.name == "sam" and stage.argument("opaque_mode"):
        raise ValueError("sam's opaque mode takes gradients inside the update. Set `opaque_mode: false`.")
    for name, value in stage.arguments:
        scheduled = any(isinstance(part, Varying) for part in jax.tree.leaves(value))
        if scheduled and name in stage.traits.fixed_arguments:
            raise Problems(
                [((name,), f"{stage.name} cannot follow a schedule or an input in this argument. Give a number.")]
            )


def _everything(tree: Any) -> Any:
    return jax.tree.map(lambda _: True, tree)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".") + "."


def why_not_narrowed(chain: Chain) -> str | None:
    """Only state that is known to be a moment is safe to store with few digits."""
    for stage in chain.stages:
        if any(each.traits.subtracts_moments for each in stage.walk()) or _is_centered(stage):
            return f"{stage.name} subtracts one moment from another, which takes all their digits. Leave the key out."
    roles = [(stage.name, roles_of(stage)) for stage in chain.stages]
    unknown = next((name for name, own in roles if None in own), None)
    if unknown:
        return f"it is not known what the state of {unknown} holds. Say so with `register(..., roles=...)`."
    if not any(own & {"moment", "second_moment"} for _, own in roles):
        return f"{' + '.join(name for name, _ in roles)} keeps no moment for each weight. Leave the key out."
    return None


def _is_centered(stage: Stage) -> bool:
    """By its state, which also shows a centered RMSProp inside a registered optimizer."""

    def is_its_state(node: object) -> bool:
        return type(node).__name__.startswith("ScaleByRStdDev")  # optax exports only one of the two classes

    return any(map(is_its_state, jax.tree.leaves(first_state(stage), is_leaf=is_its_state)))
