"""What a learner with a line search keeps beside optax's state: a checksum of the point at which the search ended."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from learners.arrays import checksums, codec, placing, trees
from learners.arrays.numerics import widen
from learners.config.schema import Config, Learner
from learners.parts.base import Context, Part, Update
from learners.plan import Flat, Plan, PyTree

_STATES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class Search(Part):
    """It follows the optimizer at once. Whatever moves the weights after that makes the checksum differ."""

    name = "search"
    roles = {"": "other"}
    stays_finite = True
    starts_at_zero = True

    @staticmethod
    def wanted(config: Config, options: Learner) -> bool:
        return options.optimizer.searches

    def init(self, weights: Flat) -> jax.Array:
        return jnp.zeros((), jnp.uint32)

    def apply(self, state: jax.Array, update: Update) -> tuple[jax.Array, Update]:
        assert update.context.lent is not None
        weights = jax.lax.optimization_barrier(update.new_weights)  # computed twice, they might round differently
        return _checksum(weights, update.context.lent.checksum), dataclasses.replace(update, target=weights)


def _checksum(leaves: Flat, of_the_rest: jax.Array) -> jax.Array:
    return checksums.of_all([of_the_rest, *(widen(leaves[key]) for key in sorted(leaves))])


class Point(NamedTuple):
    value: jax.Array
    grads: Flat
    holds: jax.Array
    """Whether it is that of these weights and this loss."""


def last_point(plan: Plan, learner: str, own: Any, weights: Flat, of_the_rest: jax.Array) -> Point | None:
    """None if the search keeps no gradient."""
    *_, last = [x for x in jax.tree.leaves(own.optimizer, is_leaf=_is_search) if _is_search(x)]
    if last.grad is None:
        return None
    grads = placing.fetch(trees.unmasked(last.grad, plan.owned[learner]))
    is_same = own.search == _checksum(codec.take(plan, weights, grads), of_the_rest)
    has_moved = jnp.isfinite(last.value) & (last.learning_rate > 0)  # or else its gradient may be another point's
    return Point(last.value, {key: x.conj() for key, x in grads.items()}, is_same & has_moved)


def _is_search(node: object) -> bool:
    return isinstance(node, _STATES)


def keywords(plan: Plan, learner: str, context: Context, seen_as: Plan, params: PyTree) -> dict[str, Any]:
    """For the update of a link, which gets the trees of `seen_as`: the plan, or its unrolled twin."""
    assert context.lent is not None
    lent, leaves = context.lent, [leaf for leaf in plan.owned[learner] if leaf.size]
    grad = trees.masked(plan, jax.tree.map(widen, codec.take(plan, context.grads, (x.key for x in leaves))))
    if any("backtracking" in link.name for link in plan.config.learners[learner].optimizer.walk()):
        grad = optax.tree.conj(grad)  # it takes the gradient as `jax.grad` gives it, and the zoom takes its conjugate

    def value_fn(tree: PyTree) -> jax.Array:
        joined = tree if seen_as is plan else trees.joined(plan, tree)
        return jnp.asarray(lent.loss(trees.unmasked(joined, leaves)), dtype)

    dtype = jnp.finfo(jax.tree.leaves(params)[0].dtype).dtype
    return {
        "value": lent.value.astype(dtype),
        "grad": grad if seen_as is plan else trees.split(plan, grad),
        "value_fn": value_fn,
    }


def with_finite_info(state: optax.OptState) -> optax.OptState:
    """A search that has met a NaN reports an infinite error, even if it then took a safe step."""

    def finite(node: Any) -> Any:
        return node._replace(info=jax.tree.map(jnp.nan_to_num, node.info)) if _is_search(node) else node

    result: optax.OptState = jax.tree.map(finite, state, is_leaf=_is_search)
    return result
