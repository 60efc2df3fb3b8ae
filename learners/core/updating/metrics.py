"""The scalars that every update reports. Their names depend on the plan alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from learners.config.calls import Clock
from learners.core.numerics import norm
from learners.core.parts import loss_scale, parts_of
from learners.core.parts.base import Metric, Part
from learners.core.placing import runs
from learners.core.plan import Flat, Key, Leaf, Plan
from learners.core.state import STORED_FIELDS, State
from learners.core.updating.sublearner import state_of

Metrics = dict[str, Any]
"""Scalars, and under `aux` the loss function's arrays."""


class Observed(NamedTuple):
    """What metrics are computed from."""

    before: State
    after: State
    skip_reason: jax.Array
    total_norm: jax.Array
    norms: dict[str, jax.Array]
    grads: Flat
    changes: Flat
    leaves: Flat
    inputs: dict[str, jax.Array]
    layer_norms: dict[tuple[str, Key], tuple[jax.Array, ...]]
    """Filled on first use, so that one reduction serves all layers of a run."""


Reading = Callable[[Observed], jax.Array]


def names(plan: Plan) -> list[str]:
    """Those that a TrainState stores, in their order, which must not change. The others follow from these."""
    return [name for name, _ in _readings(plan)]


def compute(plan: Plan, step: Observed) -> Metrics:
    derived = {"skip_reason": step.skip_reason, "total_skips": step.after.step - step.after.applied}
    return {name: read(step) for name, read in _readings(plan)} | derived


def _readings(plan: Plan) -> Iterator[tuple[str, Reading]]:
    yield "grad_norm", lambda step: step.total_norm
    yield "skipped", lambda step: jnp.int32(step.skip_reason != 0)
    yield "consecutive_skips", lambda step: step.after.consecutive_skips
    for name in sorted(plan.config.inputs):
        yield f"inputs/{name}", functools.partial(_input, name)
    if plan.config.loss_scale is not None:
        yield "loss_scale", lambda step: jnp.asarray(loss_scale.current(plan.config, step.after, step.norms))
    for learner in plan.owned:
        for name, read in _of_learner(plan, learner):
            yield f"{learner}/{name}", read


def _of_learner(plan: Plan, learner: str) -> Iterator[tuple[str, Reading]]:
    """A learner that the call left out reports no gradient and no update."""
    asked, leaves = plan.config.metrics, plan.owned[learner]
    # These cost another pass over memory.
    sources = {"update_norm": "changes", "param_norm": "leaves"}
    sources = {name: source for name, source in sources.items() if getattr(asked, name)}

    yield "grad_norm", lambda step: step.norms.get(learner, jnp.float32(0))
    for name, source in sources.items():
        yield name, functools.partial(_norm_of, plan, source, leaves)
    for part in sorted(parts_of(plan, learner), key=_stored_position):
        for name, metric in part.metrics().items():
            yield name, functools.partial(_of_part, part, metric)
    if asked.per_leaf:
        for name, source in ({"grad_norm": "grads"} | sources).items():
            for leaf in leaves:
                if not leaf.layers:
                    yield f"{name}/{leaf.path}", functools.partial(_norm_of, plan, source, [leaf])
                for index, layer in enumerate(leaf.layers):
                    yield f"{name}/{layer.path}", functools.partial(_norm_of_layer, plan, source, leaf, index)


def _stored_position(part: Part) -> int:
    return STORED_FIELDS.index(part.name) if part.name in STORED_FIELDS else len(STORED_FIELDS)


def _of_part(part: Part, metric: Metric, step: Observed) -> jax.Array:
    clock = Clock(step.before.learners[part.learner].clock, step.inputs)
    return metric(state_of(part, step.after.learners[part.learner]), clock)


def _input(name: str, step: Observed) -> jax.Array:
    return step.inputs[name]


def _values(plan: Plan, source: str, leaves: Sequence[Leaf], step: Observed) -> list[jax.Array]:
    """Of leaves of one learner."""
    if source != "leaves" and leaves[0].learner not in step.norms:
        return []
    return list(runs.take(plan, getattr(step, source), (leaf.key for leaf in leaves)).values())


def _norm_of(plan: Plan, source: str, leaves: Sequence[Leaf], step: Observed) -> jax.Array:
    return norm(_values(plan, source, leaves, step))


def _norm_of_layer(plan: Plan, source: str, run: Leaf, index: int, step: Observed) -> jax.Array:
    if (source, run.key) not in step.layer_norms:
        norms = jax.vmap(norm, run.axis, axis_size=len(run.layers))(_values(plan, source, [run], step))
        step.layer_norms[source, run.key] = jnp.unstack(norms)
    return step.layer_norms[source, run.key][index]
