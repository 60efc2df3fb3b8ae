"""What a line search needs from its learner: the loss as a function, and the point at which the last search ended."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from learners.config.schema import Config, Learner
from learners.core.arrays import codec, placing, trees
from learners.core.arrays.numerics import is_narrow, upcast
from learners.core.parts.base import Part
from learners.core.plan import Flat, Plan, PyTree
from learners.core.step import Step
from learners.errors import ConfigError

_STATES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class Search(Part):
    """Checks that the model suits a line search. The search itself is a member of the learner's optax chain.

    Its state is one unused number. Stored states have it, and plain Orbax restores only into their structure.
    """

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

    def init(self, params: Flat) -> jax.Array:
        return jnp.zeros((), jnp.uint32)


class Point(NamedTuple):
    """The loss and its gradient at the point where the last search has ended."""

    value: jax.Array
    grads: Flat
    is_known: jax.Array
    """False before the first search, and after one that found no step."""


def last_point(plan: Plan, learner: str, sub_state: Any) -> Point:
    """Reads the point at which the learner's last search has ended out of its optax state."""
    nodes = jax.tree.leaves(sub_state.optimizer, is_leaf=_is_search)
    search = [node for node in nodes if _is_search(node)][-1]
    if search.grad is None:
        raise ConfigError(
            f"{plan.config.source}: learners.{learner}.reuse_gradient: the line search keeps no gradient. "
            "Give it `store_grad: true`."
        )
    stored_grads = placing.fetch(trees.unmasked(search.grad, plan.owned[learner]))
    grads = {key: grad.conj() for key, grad in stored_grads.items()}
    # If the search has not moved, its gradient may be that of another point.
    has_moved = jnp.isfinite(search.value) & (search.learning_rate > 0)
    return Point(search.value, grads, has_moved)


def _is_search(node: object) -> bool:
    return isinstance(node, _STATES)


def extra_args(plan: Plan, learner: str, step: Step, tree_plan: Plan, params: PyTree) -> dict[str, Any]:
    """Returns `value`, `grad` and `value_fn` for an optax line search.

    `tree_plan` gives the structure of the trees that the search gets: it is `plan` itself, or `plan.unrolled`.
    """
    loss = step.search_losses[learner]
    leaves = [leaf for leaf in plan.owned[learner] if leaf.size]
    is_unrolled = tree_plan is not plan
    dtype = jnp.finfo(jax.tree.leaves(params)[0].dtype).dtype

    grads = codec.take(plan, loss.grads or step.grads, [leaf.key for leaf in leaves])
    grad = trees.masked(plan, jax.tree.map(upcast, grads))
    backtracks = any("backtracking" in transform.name for transform in plan.config.learners[learner].optimizer.walk())
    if backtracks and not loss.grads:
        grad = optax.tree.conj(grad)  # it takes the gradient as `jax.grad` gives it, and the zoom takes its conjugate
    if is_unrolled:
        grad = trees.unstack_layers(plan, grad)

    def value_fn(tree: PyTree) -> jax.Array:
        if is_unrolled:
            tree = trees.stack_layers(plan, tree)
        value = loss.value_fn(trees.unmasked(tree, leaves))
        return jnp.asarray(value, dtype)

    return {"value": loss.value.astype(dtype), "grad": grad, "value_fn": value_fn}


def with_finite_info(state: optax.OptState) -> optax.OptState:
    """Makes the diagnostics in a search's state finite, so that they do not cause a skip.

    A search that has met a NaN reports an infinite error there, even if it then took a safe step.
    """

    def finite(node: Any) -> Any:
        return node._replace(info=jax.tree.map(jnp.nan_to_num, node.info)) if _is_search(node) else node

    result: optax.OptState = jax.tree.map(finite, state, is_leaf=_is_search)
    return result
