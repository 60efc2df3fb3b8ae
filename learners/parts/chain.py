"""A learner's optax chain, built for one step from the config and the plan."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from learners.arrays import layerwise, trees
from learners.arrays.numerics import wide
from learners.config.calls import Clock, Stage, value_at
from learners.optimizers import corrected, storage
from learners.parts import matrices
from learners.plan import Key, Plan, PyTree


def build(plan: Plan, learner: str, clock: Clock, keywords: Mapping[str, Any]) -> optax.GradientTransformation:
    """`keywords` are the caller's further ones, such as `value`."""
    cohorts = {each.stage: each.groups for each in plan.cohorts if each.learner == learner}
    options = plan.config.learners[learner]
    is_coarse = options.state_dtype == "float16" or storage.has_codes(options.state_dtype)

    def made(stage: Stage, plan: Plan) -> optax.GradientTransformation:
        def bind(each: Stage) -> dict[str, Any]:
            return _bind(plan, each)

        def bind_wide(each: Stage) -> dict[str, Any]:  # optax would round to the nearest before we see the result
            return bind(each) | dict.fromkeys(each.narrowing_arguments(), jnp.float32)

        update = _with_keywords(stage.build(clock, bind_wide), stage, keywords)
        if is_coarse and stage.traits.has_adam_moments:
            update = corrected.within_adam_bound(
                update, *(value_at(stage.argument(name), clock) for name in ("b1", "b2"))
            )
        return optax.GradientTransformation(lambda params: stage.build(clock, bind).init(params), update)

    stages = []
    for index, stage in enumerate(options.optimizer.stages):
        tx = layerwise.lift(plan, learner, stage, functools.partial(made, stage))
        stages.append(_by_cohort(plan, tx, cohorts[index]) if index in cohorts else tx)
    return optax.chain(*stages)


def _bind(plan: Plan, stage: Stage) -> dict[str, Any]:
    """The arguments that depend on the model."""

    def mask(picked: frozenset[str]) -> Callable[[PyTree], PyTree]:
        return lambda tree: jax.tree.map_with_path(lambda path, _: trees.leaf_at(plan, path).path in picked, tree)

    bound: dict[str, Any] = {name: mask(plan.masks[selector]) for name, selector in stage.masks().items()}
    if stage.traits.wants_matrices and stage.built_in:
        bound["_view"] = lambda path, array: matrices.matrix_view(plan, stage, trees.leaf_at(plan, path), array.ndim)
    return bound


def _with_keywords(
    tx: optax.GradientTransformation, stage: Stage, keywords: Mapping[str, Any]
) -> Callable[..., tuple[PyTree, PyTree]]:
    if stage.built_in:  # some of optax's reject keywords that they have no use for
        needs_loss = any(each.traits.needs_loss for each in stage.walk())
        keywords = {name: value for name, value in keywords.items() if name == "value" and needs_loss}
    open_to_keywords = optax.with_extra_args_support(tx)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = open_to_keywords.update(grads, state, params, **keywords)
        if stage.built_in and isinstance(state, optax.contrib.ScheduleFreeState) and stage.argument("b1") is not None:
            # optax stores b1 once, but a resumed run may have another.
            state = state._replace(b1=jnp.full_like(state.b1, stage.argument("b1")))
        return updates, state

    return update


def _by_cohort(
    plan: Plan, tx: optax.GradientTransformation, groups: tuple[tuple[str, ...], ...]
) -> optax.GradientTransformation:
    cohort = {path: str(index) for index, group in enumerate(groups) for path in group}
    return optax.partition(
        {str(index): tx for index in range(len(groups))},
        lambda tree: jax.tree.map_with_path(lambda path, _: cohort[trees.leaf_at(plan, path).first_layer.path], tree),
    )


def abstract_weights(plan: Plan, learner: str) -> dict[Key, jax.ShapeDtypeStruct]:
    """A learner's leaves as its chain gets them."""
    return {leaf.key: jax.ShapeDtypeStruct(leaf.shape, wide(leaf.dtype)) for leaf in plan.owned[learner]}
