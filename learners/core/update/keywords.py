"""Checks the caller's further keywords. optax ignores those that it does not know, which would hide a mistake."""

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

Static = tuple[tuple[str, Any], ...]


class _Unusable:
    """An object that cannot even be compared or tested."""

    def _refuse(self, *_: object) -> bool:
        raise TypeError

    __eq__ = __bool__ = _refuse
    __hash__ = object.__hash__


_UNUSABLE = _Unusable()


def split(keywords: Mapping[str, Any]) -> tuple[Static, dict[str, PyTree]]:
    """Those that hold functions or text, and those that can be traced."""
    static = {
        name: value
        for name, value in keywords.items()
        if any(callable(leaf) or isinstance(leaf, str) for leaf in jax.tree.leaves(value))
    }
    return tuple(static.items()), {name: value for name, value in keywords.items() if name not in static}


def in_use(plan: Plan, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out those that no optimizer can read. One that is meant for another member of a chain may be anything."""
    links = (link for learner in plan.owned for link in plan.config.learners[learner].optimizer.links)
    if all(link.built_in for link in links):
        return {name: value for name, value in keywords.items() if name in ("value", "key")}
    return dict(keywords)


def read_inputs(
    plan: Plan, given: Mapping[str, ArrayLike] | None, axes: replicas.Axes, hook_reads: bool
) -> dict[str, jax.Array]:
    """The value of each of the config's inputs. Replicas take their mean, so that they stay alike."""
    defaults = plan.config.inputs
    if not isinstance(given, Mapping | None):
        raise TypeError(f"`inputs` must map names to numbers; got a {type(given).__name__}.")
    for name, value in (given or {}).items():
        if name not in defaults:
            raise ConfigError(f"{plan.config.source}: `inputs` declares no '{name}'. {suggest(name, defaults)}")
        if not hook_reads and name not in _inputs_in_use(plan.config):
            raise ConfigError(
                f"{plan.config.source}: nothing reads the input '{name}'. Write {{input: {name}}} where it belongs."
            )
        if not isinstance(value, jax.Array | np.ndarray | np.number | int | float) or jnp.ndim(value):
            raise ConfigError(f"The input '{name}' must be one number. For a sweep, map the step with `jax.vmap`.")
    values = replicas.mean({name: jnp.asarray(value, plan.real) for name, value in (given or {}).items()}, axes)
    return {name: values[name] if name in values else jnp.asarray(x, plan.real) for name, x in defaults.items()}


@functools.lru_cache(maxsize=32)
def _inputs_in_use(config: Config) -> set[str]:
    return {each.name for each in find_inputs(config)}


def check(plan: Plan, only: tuple[str, ...], keywords: Mapping[str, Any], may_be_chained: bool) -> None:
    """An optax chain hands every keyword to all of its members, so there another one may be meant."""
    for learner in only:
        needy = plan.config.learners[learner].optimizer.first_with("needs_loss")
        if needy and keywords.get("value") is None:
            raise ConfigError(f"{needy} (learner '{learner}') needs the loss. Pass `value=loss`, or call `step`.")
    for name in sorted(keywords.keys() - {"value"}):
        fix = _likely_fix(plan, name)
        if (fix or not may_be_chained) and is_read(plan, name, keywords) is False:
            raise TypeError(f"Unexpected keyword '{name}'. {fix or 'No optimizer of this config reads it.'}")


def _likely_fix(plan: Plan, name: str) -> str | None:
    links = [link for learner in plan.owned for link in plan.config.learners[learner].optimizer.walk()]
    arguments = {argument for link in links for argument in inspect.signature(link.factory).parameters}
    if name in plan.config.inputs:
        return f"Pass it as inputs={{'{name}': ...}}."
    if name in {"lr", "learning_rate", *arguments}:
        return (
            "Hyperparameters come from the config: give it a schedule there, or write {input: NAME} and pass "
            "`inputs={NAME: value}`."
        )
    collection = nearest(name, {"batch_stats", *(leaf.collection for leaf in plan.leaves)}, cutoff=0.8)
    if collection:
        return f"Did you mean state_updates={{'{collection}': ...}}?"
    own = ("state_updates", "only", "axis_name", "inputs", "after_update", "weight", "flush", "constants")
    meant = nearest(name, own, cutoff=0.85)
    return meant and ("This call does not take it." if meant == name else f"Did you mean '{meant}'?")


def is_read(plan: Plan, name: str, keywords: Mapping[str, Any]) -> bool | None:
    """Whether an optimizer reads one of these keywords, or None if that cannot be told.

    An optax chain takes any keyword, so its signature does not tell. But an update that reads an array fails if it
    is given something else.
    """
    chains = {learner: plan.config.learners[learner].optimizer for learner in plan.owned}
    if name == "key" and any(chain.first_with("draws_noise") for chain in chains.values()):
        return True
    registered = [learner for learner, each in chains.items() if not all(link.built_in for link in each.links)]
    static, traced = split(keywords)
    if not registered or name not in traced or not jax.tree.leaves(traced[name]):
        return bool(registered)
    values, structure = jax.tree.flatten(traced)
    types = tuple(jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype) for x in values)
    usable = [learner for learner in registered if _traces(plan, learner, static, structure, types)]
    if not all(_traces(plan, learner, (*static, (name, _UNUSABLE)), structure, types) for learner in usable):
        return True
    return False if usable == registered else None  # one may need a keyword that only the calls that include it give


@functools.lru_cache(maxsize=64)
def _traces(
    plan: Plan, learner: str, static: Static, structure: PyTreeDef, types: tuple[jax.ShapeDtypeStruct, ...]
) -> bool:
    def update(traced: dict[str, PyTree], weights: Flat) -> PyTree:
        tx = optimizer.build_chain(plan, learner, default_clock(plan.config.inputs), traced | dict(static))
        tree = trees.masked(plan, weights)
        return tx.update(tree, tx.init(tree), tree)

    try:
        jax.eval_shape(update, jax.tree.unflatten(structure, types), optimizer.abstract_weights(plan, learner))
    except Exception:
        return False
    return True
