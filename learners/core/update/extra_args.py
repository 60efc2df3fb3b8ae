"""Checks a call's `inputs`, and the extra arguments that it passes on to optax.

optax ignores a keyword that it does not know, which would hide a mistake.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from learners.config.calls import default_clock, find_inputs
from learners.config.schema import Config
from learners.core.arrays import trees
from learners.core.gradients import replicas
from learners.core.parts import optimizer
from learners.core.plan import Flat, Plan, PyTree
from learners.errors import ConfigError, nearest, suggest

StaticArgs = tuple[tuple[str, Any], ...]

_OUR_KEYWORDS = ("state_updates", "only", "axis_name", "inputs", "after_update", "weight", "flush", "constants")


class _Unusable:
    """An object that cannot even be compared or tested."""

    def _refuse(self, *_: object) -> bool:
        raise TypeError

    __eq__ = __bool__ = _refuse
    __hash__ = object.__hash__


_UNUSABLE = _Unusable()


def split(extra_args: Mapping[str, Any]) -> tuple[StaticArgs, dict[str, PyTree]]:
    """Splits the arguments into those that hold functions or text, and those that can be traced."""
    static = {}
    traced = {}
    for name, value in extra_args.items():
        if any(callable(leaf) or isinstance(leaf, str) for leaf in jax.tree.leaves(value)):
            static[name] = value
        else:
            traced[name] = value
    return tuple(static.items()), traced


def in_use(plan: Plan, extra_args: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the arguments that no optimizer can read. One for another member of a chain may be any object."""
    if _registered_learners(plan):
        return dict(extra_args)
    return {name: value for name, value in extra_args.items() if name in ("value", "key")}


def _registered_learners(plan: Plan) -> list[str]:
    """Returns the learners whose chain has a member that the user has registered."""
    chains = {learner: plan.config.learners[learner].optimizer for learner in plan.owned}
    return [
        learner for learner, chain in chains.items() if not all(transform.is_built_in for transform in chain.transforms)
    ]


def read_inputs(
    plan: Plan, given: Mapping[str, ArrayLike] | None, axes: replicas.Axes, hook_reads_inputs: bool
) -> dict[str, jax.Array]:
    """Returns the value of each of the config's inputs. Replicas take their mean, so that they stay alike."""
    defaults = plan.config.inputs
    if not isinstance(given, Mapping | None):
        raise TypeError(f"`inputs` must map names to numbers; got a {type(given).__name__}.")
    given = given or {}
    for name, value in given.items():
        if name not in defaults:
            raise ConfigError(f"{plan.config.source}: `inputs` declares no '{name}'. {suggest(name, defaults)}")
        if not hook_reads_inputs and name not in _inputs_in_use(plan.config):
            raise ConfigError(
                f"{plan.config.source}: nothing reads the input '{name}'. Write {{input: {name}}} where it belongs."
            )
        if not isinstance(value, jax.Array | np.ndarray | np.number | int | float) or jnp.ndim(value):
            raise ConfigError(f"The input '{name}' must be one number. For a sweep, map the step with `jax.vmap`.")

    means = replicas.mean({name: jnp.asarray(value, plan.real) for name, value in given.items()}, axes)
    return {name: means[name] if name in means else jnp.asarray(defaults[name], plan.real) for name in defaults}


@functools.lru_cache(maxsize=32)
def _inputs_in_use(config: Config) -> set[str]:
    return {used.name for used in find_inputs(config)}


def check(plan: Plan, only: tuple[str, ...], extra_args: Mapping[str, Any], may_be_chained: bool) -> None:
    """Refuses a call that lacks `value=` for an optimizer that needs it, or has an argument that none reads.

    An optax chain hands every argument to all of its members. So if we `may_be_chained`, an argument that we do not
    read is refused only if it looks like a mistake.
    """
    for learner in only:
        needy = plan.config.learners[learner].optimizer.first_with("needs_loss")
        if needy and extra_args.get("value") is None:
            raise ConfigError(f"{needy} (learner '{learner}') needs the loss. Pass `value=loss`, or call `step`.")
    for name in sorted(extra_args.keys() - {"value"}):
        fix = _likely_fix(plan, name)
        if may_be_chained and not fix:
            continue
        if is_read(plan, name, extra_args) is False:
            raise TypeError(f"Unexpected keyword '{name}'. {fix or 'No optimizer of this config reads it.'}")


def _likely_fix(plan: Plan, name: str) -> str | None:
    """Returns what the caller has probably meant by this keyword, if it resembles anything of ours."""
    if name in plan.config.inputs:
        return f"Pass it as inputs={{'{name}': ...}}."
    if name in _hyperparameter_names(plan):
        return (
            "Hyperparameters come from the config: give it a schedule there, or write {input: NAME} and pass "
            "`inputs={NAME: value}`."
        )
    collection = nearest(name, {"batch_stats", *(leaf.collection for leaf in plan.leaves)}, cutoff=0.8)
    if collection:
        return f"Did you mean state_updates={{'{collection}': ...}}?"
    keyword = nearest(name, _OUR_KEYWORDS, cutoff=0.85)
    if keyword == name:
        return "This call does not take it."
    return f"Did you mean '{keyword}'?" if keyword else None


def _hyperparameter_names(plan: Plan) -> set[str]:
    names = {"lr", "learning_rate"}
    for learner in plan.owned:
        for transform in plan.config.learners[learner].optimizer.walk():
            names.update(inspect.signature(transform.factory).parameters)
    return names


def is_read(plan: Plan, name: str, extra_args: Mapping[str, Any]) -> bool | None:
    """Returns whether an optimizer reads the argument of this name, or None if that cannot be told.

    An optax chain takes any keyword, so its signature does not tell. But an update that reads an array fails to trace
    if it is given an unusable object instead.
    """
    chains = [plan.config.learners[learner].optimizer for learner in plan.owned]
    if name == "key" and any(chain.first_with("draws_noise") for chain in chains):
        return True
    registered = _registered_learners(plan)
    if not registered:
        return False
    static, traced = split(extra_args)
    holds_arrays = name in traced and jax.tree.leaves(traced[name])
    if not holds_arrays:  # the trial works only for arrays
        return True

    arrays, structure = jax.tree.flatten(traced)
    shapes = tuple(jax.ShapeDtypeStruct(jax.typeof(array).shape, jax.typeof(array).dtype) for array in arrays)
    traceable = [learner for learner in registered if _can_trace(plan, learner, static, structure, shapes)]
    spoiled = (*static, (name, _UNUSABLE))
    if not all(_can_trace(plan, learner, spoiled, structure, shapes) for learner in traceable):
        return True
    # A learner that cannot be traced may need an argument that only the calls which include it give.
    return False if traceable == registered else None


@functools.lru_cache(maxsize=64)
def _can_trace(
    plan: Plan, learner: str, static: StaticArgs, structure: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> bool:
    """Returns whether the learner's chain can be traced with these arguments. The static ones take precedence."""

    def update(traced: dict[str, PyTree], params: Flat) -> PyTree:
        tx = optimizer.build_chain(plan, learner, default_clock(plan.config.inputs), traced | dict(static))
        tree = trees.masked(plan, params)
        return tx.update(tree, tx.init(tree), tree)

    try:
        jax.eval_shape(update, jax.tree.unflatten(structure, shapes), optimizer.abstract_params(plan, learner))
    except Exception:
        return False
    return True
