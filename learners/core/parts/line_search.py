"""What a line search needs from its learner: the loss as a function, and the point at which the last search ended."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from learners.config.schema import Config, Learner
from learners.core.arrays import codec, placing, trees
from learners.core.arrays.numerics import is_narrow, upcast
from learners.core.parts.base import Context, Part
from learners.core.plan import Flat, Plan, PyTree
from learners.errors import ConfigError

_STATES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class Search(Part):
    """Its state is one unused number. Stored states have it, and plain Orbax restores only into their structure."""

    name = "search"
    roles = {"": "other"}
    stays_finite = True
    starts_at_zero = True

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return options.optimizer.searches

    def problems(self) -> Iterator[str]:
        narrow = next((leaf for leaf in self.leaves if is_narrow(leaf.dtype)), None)
        if narrow and self.options.reuse_gradient:
            yield (
                f"learners.{self.learner}.reuse_gradient: {narrow.path} is {narrow.dtype}, so rounding moves it away "
                "from the point that the search has tried. Take the key out."
            )

    def init(self, weights: Flat) -> jax.Array:
        return jnp.zeros((), jnp.uint32)


class Point(NamedTuple):
    """Where the last search has ended."""

    value: jax.Array
    grads: Flat
    is_known: jax.Array
    """False before the first search, and after one that found no step."""


def last_point(plan: Plan, learner: str, sub_state: Any) -> Point:
    *_, last = [x for x in jax.tree.leaves(sub_state.optimizer, is_leaf=_is_search) if _is_search(x)]
    if last.grad is None:
        raise ConfigError(
            f"{plan.config.source}: learners.{learner}.reuse_gradient: the line search keeps no gradient. "
            "Give it `store_grad: true`."
        )
    grads = placing.fetch(trees.unmasked(last.grad, plan.owned[learner]))
    has_moved = jnp.isfinite(last.value) & (last.learning_rate > 0)  # or else its gradient may be another point's
    return Point(last.value, {key: x.conj() for key, x in grads.items()}, has_moved)


def _is_search(node: object) -> bool:
    return isinstance(node, _STATES)


def keywords(plan: Plan, learner: str, context: Context, seen_as: Plan, params: PyTree) -> dict[str, Any]:
    """For the update of a link, which gets the trees of `seen_as`: the plan, or its unrolled twin."""
    assert context.lent is not None
    lent, leaves = context.lent, [leaf for leaf in plan.owned[learner] if leaf.size]
    grads = codec.take(plan, lent.grads or context.grads, (leaf.key for leaf in leaves))
    grad = trees.masked(plan, jax.tree.map(upcast, grads))
    if not lent.grads and any("backtracking" in link.name for link in plan.config.learners[learner].optimizer.walk()):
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
