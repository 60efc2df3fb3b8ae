"""From the arguments of one call to the core's update. `update`, `step` and `as_optax` share these steps."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.schema import Config
from learners.core.arrays import placing
from learners.core.gradients import backward, replicas, staged
from learners.core.gradients.replicas import AxisName
from learners.core.gradients.stage import Call, Gradients
from learners.core.plan import RNGS, PyTree
from learners.core.planning import state_spec
from learners.core.update import composite, keywords, sublearner
from learners.core.update.deltas import Deltas
from learners.core.update.metrics import Metrics
from learners.errors import ConfigError, listing, suggest
from learners.variables import hooks, replication
from learners.variables.binding import replan
from learners.variables.containers import Variables, read_grads, read_state_updates
from learners.variables.hooks import AfterUpdate
from learners.variables.learner_state import LearnerState, arrays_of, as_state, assemble, is_variable

Inputs = Mapping[str, ArrayLike] | None
Names = str | Iterable[str]


def open_state(config: Config, variables: PyTree, state: LearnerState) -> tuple[Variables, LearnerState]:
    """Checks that the variables and the state belong together, and gives the state this config's plan."""
    state = as_state(state)
    view = Variables(variables)
    view.check(state.plan)
    if state.plan.config != config:  # hyperparameters come from this learner, whoever made the state
        plan = replan(config, state.plan)
        state = assemble(plan, jax.tree.leaves(state, is_leaf=is_variable))
    replication.check_arrays(state.plan, state, view.leaves)
    return view, state


def make_call(
    state: LearnerState,
    only: Names | None,
    axis_name: AxisName,
    inputs: Inputs,
    flush: ArrayLike,
    hook: AfterUpdate | None,
) -> Call:
    plan, axes = state.plan, replicas.read(axis_name)
    names = list(plan.owned) if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in plan.config.learners:
            raise ConfigError(f"There is no learner '{name}'. {suggest(name, plan.config.learners)}")
    included = tuple(name for name in plan.owned if name in names)
    if jnp.ndim(flush):
        raise ConfigError("`flush` must be one boolean.")
    ends = flush if isinstance(flush, bool) else jax.lax.pmax(jnp.asarray(flush, bool), axes)
    values = keywords.read_inputs(plan, inputs, axes, hook_reads="inputs" in hooks.keywords_of(hook))
    call = Call(plan, arrays_of(state), included, axes, values, ends)
    _warn_unless_offloaded(call)
    return call


def _warn_unless_offloaded(call: Call) -> None:
    """A step returns its state in host memory, but the shardings of the `jit` around it have the last word."""
    entries = state_spec.of(call.plan).entries
    if not isinstance(call.state.step, jax.core.Tracer) or not any(entry.offloaded for entry in entries):
        return
    pairs = zip(entries, jax.tree.leaves(call.state), strict=True)
    owners = {entry.slot.owner for entry, array in pairs if entry.offloaded and not placing.is_offloaded(array)}
    if owners:
        warnings.warn(
            f"`offload` is set for {listing(sorted(owners))}, but that state enters the step in device memory. If the "
            "step's `out_shardings` put it back there, `offload` saves nothing. Take those from `learner.shardings`; "
            "or take `offload` out, and use the trainer's own option, such as MaxText's optimizer_memory_host_offload.",
            stacklevel=4,
        )


def from_gradients(
    call: Call,
    view: Variables,
    grads: PyTree,
    state_updates: PyTree,
    axis_name: AxisName,
    weight: ArrayLike,
    value: ArrayLike | None,
    conjugate: bool,
) -> Gradients:
    """Passes what the caller has computed through the stages."""
    grads = read_grads(call.plan, grads, call.only)
    written = read_state_updates(call.plan, view.leaves, state_updates)
    replicas.refuse_shards(call.plan, view.leaves, call.state.step, grads, axis_name)
    replicas.refuse_summed_gradients(grads, call.axes)
    replicas.refuse_own_state_updates(call.plan, written, axis_name)
    compute = staged(call, backward.given(call, grads, written, weight, value, conjugate))
    return compute(None, view.leaves, None, None, sublearner.stage_state(call))


def apply(
    call: Call,
    view: Variables,
    found: Gradients,
    extra: dict[str, Any],
    after_update: AfterUpdate | None = None,
    deltas: Deltas | None = None,
) -> tuple[composite.Outcome, Metrics]:
    """Makes the update. `deltas` asks for optax's updates beside the new variables."""
    keywords.check(call.plan, call.only, extra, may_be_chained=deltas is not None)
    extra = keywords.in_use(call.plan, extra)
    if isinstance(extra.get("key"), jax.Array):  # replicas that drew other noise would drift apart
        extra = extra | {"key": replicas.first_key(extra["key"], call.axes)}
    static, traced = keywords.split(extra)
    if after_update and any(call.plan.config.learners[name].reuse_gradient for name in call.only):
        raise ConfigError("`after_update` moves the weights from the last search's point. Take `reuse_gradient` out.")
    hook = None if after_update is None else hooks.flatten(after_update, view)
    request = composite.Request(call.only, static, deltas, hook)
    # RNG state lies outside the plan, and advances whatever the verdict.
    rngs = {key: value for key, value in found.state_updates.items() if key[0] == RNGS}
    found = found._replace(state_updates={key: x for key, x in found.state_updates.items() if key not in rngs})
    variables = view.leaves if hook else call.plan.mutable(view.leaves)
    outcome, metrics = composite.update(call, request, variables, found, traced)
    return outcome._replace(leaves=outcome.leaves | rngs), metrics
