"""Finds, when the config loads, a factory that cannot work: by a trial on abstract values, or by its signs."""

import collections
import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from learners.config.calls import Chain, Clock, Constraint, Input, Scalar, Schedule, TransformSpec, Varying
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


def try_link(link: TransformSpec) -> TransformSpec:
    """Returns the link, with what the trial showed about it."""
    _check_known_limits(link)

    def step(count: jax.Array, params: Any, **extra: jax.Array) -> Any:
        tx = _build(link, count)
        searching = {"grad": params, "value_fn": optax.tree.sum} if link.searches else {}
        return tx.update(params, tx.init(params), params, **extra, **searching)[1]

    try:
        if not link.built_in:  # a user's optimizer may rely on the real model's structure, so it is only built
            jax.eval_shape(lambda count: _build(link, count) and None, _COUNT)
            return link
        extra = {"value": _LOSS} if link.searches or any(each.traits.needs_loss for each in link.walk()) else {}
        state = jax.eval_shape(step, _COUNT, _PARAMS, **extra)
    except jax.errors.ConcretizationTypeError:
        scheduled = ", ".join(name for name, value in link.arguments if isinstance(value, Varying))
        raise ValueError(f"{link.name} branches in Python on a scheduled value ({scheduled}). Give a number.") from None
    except Exception as error:
        raise ValueError(f"{link.name} refuses these arguments: {_first_line(error)}") from None
    return dataclasses.replace(link, has_state=bool(jax.tree.leaves(state)))


def first_state(link: TransformSpec) -> optax.OptState | None:
    """The shapes of its state for one float32 matrix, if it can be had."""
    try:
        state: optax.OptState = jax.eval_shape(lambda count, params: _build(link, count).init(params), _COUNT, _PARAMS)
    except Exception:  # a user's optimizer may rely on the real model's structure
        return None
    return state


def roles_of(link: TransformSpec) -> set[Role | None]:
    """Those of the arrays that it keeps in the shape of a matrix. None for one whose role is not known."""
    declared = {field: role for each in link.walk() for field, role in each.traits.roles}
    state = first_state(link)
    if state is None:
        return set(declared.values()) or {None}
    found = set()
    for (path, array), role in zip(jax.tree.leaves_with_path(state), traits.of_optax_state(state), strict=True):
        for key in path:
            role = declared.get(jax.tree_util.keystr((key,), simple=True), role)
        if array.shape == _PARAMS["matrix"].shape:
            found.add(role)
    return found


def _build(link: TransformSpec, count: jax.Array) -> optax.GradientTransformationExtraArgs:
    tx = link.build(_clock(count), lambda each: dict.fromkeys(each.masks(), _everything))
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(f"it returns a {type(tx).__name__}, not an optax.GradientTransformation")
    return optax.with_extra_args_support(tx)


def _check_known_limits(link: TransformSpec) -> None:
    if link.name != "lbfgs" and any(each.searches for each in link.nested()):
        raise ValueError(f"a line search cannot lie inside {link.name}. Make it the last link of the learner's chain.")
    if link.name == "sam" and link.argument("opaque_mode"):
        raise ValueError("sam's opaque mode takes gradients inside the update. Use the config's own key `sam`.")
    for name, value in link.arguments:
        scheduled = any(isinstance(part, Varying) for part in jax.tree.leaves(value))
        if scheduled and name in link.traits.fixed_arguments:
            raise Problems(
                [((name,), f"{link.name} cannot follow a schedule or an input in this argument. Give a number.")]
            )


def _everything(tree: Any) -> Any:
    return jax.tree.map(lambda _: True, tree)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".") + "."


def why_not_narrowed(chain: Chain) -> str | None:
    """Only state that is known to be a moment is safe to store with few digits."""
    for link in chain.links:
        if any(each.traits.subtracts_moments for each in link.walk()) or _is_centered(link):
            return f"{link.name} subtracts one moment from another, which takes all their digits. Leave the key out."
    roles = [(link.name, roles_of(link)) for link in chain.links]
    unknown = next((name for name, own in roles if None in own), None)
    if unknown:
        return f"it is not known what the state of {unknown} holds. Say so with `register(..., roles=...)`."
    if not any(own & {"moment", "second_moment"} for _, own in roles):
        return f"{' + '.join(name for name, _ in roles)} keeps no moment for each weight. Leave the key out."
    return None


def _is_centered(link: TransformSpec) -> bool:
    """By its state, which also shows a centered RMSProp inside a registered optimizer."""

    def is_its_state(node: object) -> bool:
        return type(node).__name__.startswith("ScaleByRStdDev")  # optax exports only one of the two classes

    return any(map(is_its_state, jax.tree.leaves(first_state(link), is_leaf=is_its_state)))


_SIGNED_FACTORS = ("step_size", "step_size_fn", "scale_factor", "global_scale", "trust_coefficient")
_FOR_GRADIENTS = ("scale_by_", "trace", "clip", "add_", "adadelta")
"""A chain without any of these, such as `identity`, may be meant to pass on changes that its caller has computed."""
_SCALERS_THAT_DESCEND = ("scale_by_learning_rate", "scale_by_cocob", "scale_by_madgrad")


def why_it_climbs(chain: Chain) -> Iterator[str]:
    """Says where a sign is wrong, so that the loss or the weights would grow."""
    if _turns_the_sign(chain) is False:
        if any(map(_link_turns_the_sign, chain.links)):
            yield "each rate turns the gradient's sign, so with two the loss would rise. Make one link a `scale_by_*`."
        elif any(link.name.startswith(_FOR_GRADIENTS) for link in chain.walk()):
            yield (
                "nothing turns the gradient's sign, so the loss would rise. Give a `learning_rate`, to an optimizer "
                "such as `adam` or to a last link `scale_by_learning_rate`."
            )
    yield from _growing_decays(chain)


def _turns_the_sign(chain: Chain) -> bool | None:
    turns = [_link_turns_the_sign(link) for link in chain.links]
    return None if None in turns else turns.count(True) % 2 == 1


def _link_turns_the_sign(link: TransformSpec) -> bool | None:
    """None where it is not known, and where the user has written the sign."""
    inner = [_turns_the_sign(value) for _, value in link.arguments if isinstance(value, Chain)]
    if link.is_registered or link.name == "set_to_zero" or any(each is not False for each in inner):
        return None
    if (inner and link.name != "lbfgs") or not _descends(link):  # its line search only scales what it has turned
        return False
    return None if link.argument("learning_rate") is None else True


def _growing_decays(chain: Chain) -> Iterator[str]:
    links = list(_unmasked(chain.links, mask=None))
    for index, (link, mask) in enumerate(links):
        for _, argument in link.arguments:
            yield from _growing_decays(argument) if isinstance(argument, Chain) else ()
        decays = _written(link.weight_decay or 0) if link.name == "add_decayed_weights" else []
        if not decays:
            continue
        mask = mask or link.argument("mask")
        # Under different masks, two links may never meet on a leaf.
        turning = [i for i, (each, own) in enumerate(links) if _descends(each) and (own in (None, mask) or not mask)]
        earlier, later = [i for i in turning if i < index], [i for i in turning if i > index]
        if earlier and not later and max(decays) > 0:
            yield (
                f"add_decayed_weights comes after {links[earlier[-1]][0].name}, which has already turned the update's "
                "sign, so it makes the weights grow. Change the order, or use an optimizer's own `weight_decay`. For a "
                "decay that the rate does not scale, keep the order and make it negative."
            )
        elif later and min(decays) < 0:
            yield (
                f"add_decayed_weights comes before {links[later[0]][0].name}, which turns the update's sign, so a "
                "negative decay makes the weights grow. Change the order, or make it positive."
            )


def decay_may_grow(chain: Chain) -> bool:
    """Whether a weight decay may make the weights grow, as it does under a `scale` of -1 after AdamW."""
    links = [link for link, _ in _unmasked(chain.links, mask=None)]
    for index, link in enumerate(links):
        decays = [each.weight_decay for each in link.walk() if each.weight_decay]
        if not decays:
            continue
        factors = [later.argument(name) for later in links[index + 1 :] for name in _SIGNED_FACTORS]
        has_unknown_sign = any(isinstance(x, Varying) and not _has_one_sign(x) for x in factors)
        is_turned = sum(map(_descends, links[index:])) % 2 == 1
        values = [value for decay in decays for value in _written(decay) if value]
        may_swing = sum(later.has_state for later in links[index + 1 :]) > 1  # as behind two momenta
        if has_unknown_sign or may_swing or any((value > 0) != is_turned for value in values or [1]):
            return True
    return False


def _has_one_sign(value: Varying) -> bool:
    return len({level > 0 for level in _written(value) if level}) == 1


def _unmasked(links: Iterable[TransformSpec], mask: object) -> Iterator[tuple[TransformSpec, object]]:
    """Each with the mask of the `masked` that holds it."""
    for link in links:
        yield from _unmasked(link.nested(), link.argument("mask")) if link.name == "masked" else [(link, mask)]


def _descends(link: TransformSpec) -> bool:
    for factor in () if link.is_registered else map(link.argument, _SIGNED_FACTORS):
        if isinstance(factor, int | Scalar) and min(_written(factor), default=-1) < 0:
            return True
    if link.name in ("adadelta", "scale_by_learning_rate") and link.argument("learning_rate") is None:
        return False
    if link.name.startswith("scale_by_") and link.name not in _SCALERS_THAT_DESCEND:
        return False
    takes_rate = any("learning_rate" in name for name in inspect.signature(link.factory).parameters)
    turns = takes_rate or link.name in _SCALERS_THAT_DESCEND or any(map(_descends, link.nested()))
    return turns and link.argument("flip_sign") is not False


def _written(value: Scalar) -> list[float]:
    """The values that the config writes for it. There are none for an input, or for a registered schedule."""
    return value.levels if isinstance(value, Schedule) else [] if isinstance(value, Input) else [value]
