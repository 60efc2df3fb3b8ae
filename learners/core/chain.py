"""A learner's optax chain, built for one step from the config and the plan."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax.typing import ArrayLike
from optax.contrib import ScheduleFreeState

from learners.config import registry
from learners.config.calls import Stage
from learners.core import matrices, paths
from learners.core.plan import Key, Plan


def build(plan: Plan, name: str, count: ArrayLike, extra: Mapping[str, Any]) -> optax.GradientTransformation:
    """`extra` holds the caller's further keywords, such as `value`."""
    cohorts = {c.stage: c.groups for c in plan.cohorts if c.learner == name}
    stages = []
    for index, stage in enumerate(plan.config.learners[name].optimizer.stages):
        tx = _with_extra(stage.build(count, lambda each: _bind(plan, each)), stage, extra)
        stages.append(_by_cohort(plan, tx, cohorts[index]) if index in cohorts else tx)
    return optax.chain(*stages)


def _bind(plan: Plan, stage: Stage) -> dict[str, Any]:
    def mask(picked: frozenset[str]) -> Callable[[Any], Any]:
        return lambda tree: jax.tree.map_with_path(lambda at, _: paths.leaf_at(plan, at).path in picked, tree)

    bound: dict[str, Any] = {name: mask(plan.masks[selector]) for name, selector in stage.masks().items()}
    if stage.name == "muon":
        bound["_view"] = lambda at: matrices.matrix_view(plan, stage, paths.leaf_at(plan, at))
    return bound


def _with_extra(tx: Any, stage: Stage, extra: Mapping[str, Any]) -> optax.GradientTransformation:
    if stage.built_in:  # some of optax's reject keywords that they have no use for
        extra = {key: value for key, value in extra.items() if key == "value" and stage.needs_value}
    tx = optax.with_extra_args_support(tx)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        updates, state = tx.update(grads, state, params, **extra)
        if stage.name in registry.SCHEDULE_FREE:  # optax stores b1 once, but a resumed run may have another
            state = state._replace(b1=jax.numpy.full_like(state.b1, stage.argument("b1")))
        return updates, state

    return optax.GradientTransformation(tx.init, update)


def _by_cohort(plan: Plan, tx: Any, groups: tuple[tuple[str, ...], ...]) -> optax.GradientTransformation:
    cohort = {path: str(index) for index, group in enumerate(groups) for path in group}
    return optax.partition(
        {str(index): tx for index in range(len(groups))},
        lambda tree: jax.tree.map_with_path(lambda at, _: cohort[paths.leaf_at(plan, at).path], tree),
    )


def _is_schedule_free(node: Any) -> bool:
    return isinstance(node, ScheduleFreeState)


def schedule_free_parts(plan: Plan, state: optax.OptState) -> dict[Key, tuple[Any, Any]]:
    """For each leaf under a schedule-free optimizer: its iterate z, and b1."""
    return {
        paths.leaf_at(plan, at).key: (z, node.b1)
        for node in filter(_is_schedule_free, jax.tree.leaves(state, is_leaf=_is_schedule_free))
        for at, z in jax.tree.leaves_with_path(node.z)
    }


def schedule_free_weights(live: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
    """The weights to evaluate, x, from those that gradients are taken at: live = b1 x + (1 - b1) z."""
    return (live - (1 - b1) * z) / b1


def overwrite_iterates(plan: Plan, state: Any, write: Callable[[Key, jax.Array], jax.Array]) -> Any:
    """Makes a state update reach schedule-free's z too, so that the evaluation weights take it."""

    def overwrite(node: Any) -> Any:
        if not _is_schedule_free(node):
            return node
        return node._replace(z=jax.tree.map_with_path(lambda at, z: write(paths.leaf_at(plan, at).key, z), node.z))

    return jax.tree.map(overwrite, state, is_leaf=_is_schedule_free)
