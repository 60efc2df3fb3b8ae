"""From a loss function and a batch to what one update needs: gradients, state updates and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.core import curvature, matrices, placement, sublearner
from learners.core.numerics import Flag, all_of, finite_where_changed, widen
from learners.core.plan import FP8, PARAMS, RNGS, Flat, Plan
from learners.core.state import LearnerState
from learners.errors import ConfigError
from learners.matrix import kfac, taps


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """What a loss function returns when a bare scalar is not enough.

    Attributes:
        value: the mean loss of this batch or microbatch.
        weight: how much that mean covers, such as its number of tokens. Microbatches are averaged by it,
            and one of weight 0 contributes nothing.
        state_updates: new values for some variables, such as the `mutated` collections of Linen's `apply`.
        metrics: scalars to report, averaged like the value.
    """

    value: ArrayLike
    weight: ArrayLike = 1.0
    state_updates: Any = None
    metrics: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)


def as_loss(result: Any) -> Loss:
    if isinstance(result, tuple | list | dict) or result is None:
        raise ConfigError(
            f"A loss function returns a scalar or a `learners.Loss`, not a {type(result).__name__}. "
            "Pass anything else as Loss(value, state_updates=..., metrics=...)."
        )
    loss = result if isinstance(result, Loss) else Loss(result)
    if "loss" in loss.metrics:
        raise ConfigError("The learner already reports loss. Rename your own metric.")
    for name, value in {"value": loss.value, "weight": loss.weight, **loss.metrics}.items():
        if isinstance(value, Mapping) or jnp.shape(value) != ():
            raise ConfigError(f"The loss's `{name}` must be a scalar. Take its mean or its sum.")
    return loss


FlatLoss = Callable[[Flat, Any, jax.Array | None], Loss]
"""A loss function over flat leaves, whose state updates are flat too and already filtered by the plan."""


class Evidence(NamedTuple):
    """Everything that one update is made from."""

    grads: Flat
    writes: Flat
    """State updates."""
    moments: Flat
    """K-FAC's statistics, by kernel."""
    finite: Flag | None = None
    """False if an earlier microbatch wrote a NaN that a later one covered up."""
    weighty: Flag | None = None
    """False if the whole batch has weight 0."""


class _Pass(NamedTuple):
    loss: Loss
    grads: Flat
    moments: Flat


def measure(
    plan: Plan, loss_fn: FlatLoss, leaves: Flat, state: LearnerState, batch: Any, key: Any, only: tuple[str, ...]
) -> tuple[Evidence, dict[str, jax.Array]]:
    """Returns the evidence and the metrics, `loss` among them. Advanced RNG state comes back with the writes."""
    key = None if key is None else jax.random.fold_in(key, state.step)
    run = _differentiate(plan, loss_fn, state, only)
    if plan.config.microbatches > 1:
        return _accumulate(placement.seen_from(plan, placement.mesh_of(leaves)), run, leaves, batch, key, only)
    loss, grads, moments = run(leaves, batch, key)
    weighty = None if isinstance(loss.weight, int | float) and loss.weight else jnp.asarray(loss.weight) != 0
    return Evidence(grads, loss.state_updates, moments, None, weighty), _metrics(loss)


def _metrics(loss: Loss) -> dict[str, jax.Array]:
    return {name: jnp.asarray(value, jnp.float32) for name, value in {**loss.metrics, "loss": loss.value}.items()}


def _no_moments(plan: Plan, only: tuple[str, ...]) -> Flat:
    return {key: kfac.no_moments(*sizes) for name in only for key, sizes in matrices.factor_sizes(plan, name).items()}


def _differentiate(plan: Plan, loss_fn: FlatLoss, state: LearnerState, only: tuple[str, ...]) -> Callable[..., _Pass]:
    """One forward and backward pass. Leaves that cannot move stay out of the backward pass."""
    fp8 = [leaf.key for leaf in plan.leaves if leaf.collection == FP8 and leaf.takes_state_updates]
    wanted = [leaf.key for name in only for leaf in plan.owned[name]] + fp8
    due: Flat = {}
    for name in only:
        if layers := matrices.kfac_layers(plan, name):
            running = sublearner.runs(plan.config.learners[name], state.learners[name].clock)
            due |= dict.fromkeys(layers, curvature.factors_due(plan, name, state.learners[name]) & running)

    def run(leaves: Flat, batch: Any, key: Any) -> _Pass:
        def objective(chosen: Flat, probes: Flat) -> tuple[Any, Loss]:
            def of_kernels(kernels: dict[str, Any]) -> Loss:
                return loss_fn(leaves | chosen | {(PARAMS, path): x for path, x in kernels.items()}, batch, key)

            if probes:
                kernels = {path: chosen[PARAMS, path] for _, path in probes}
                loss = taps.tapped(of_kernels, kernels, {k[1]: taps.Probe(probes[k], due[k]) for k in probes})
            else:
                loss = of_kernels({})
            return loss.value, loss

        probes = placement.replicated(_no_moments(plan, only), placement.mesh_of((leaves, batch)))
        (grads, moments), loss = jax.grad(objective, (0, 1), has_aux=True)({k: leaves[k] for k in wanted}, probes)
        writes = loss.state_updates | {key: grads.pop(key) for key in fp8}
        return _Pass(dataclasses.replace(loss, state_updates=writes), grads, moments)

    return run


def _accumulate(
    plan: Plan, run: Callable[..., _Pass], leaves: Flat, batch: Any, key: Any, only: tuple[str, ...]
) -> tuple[Evidence, dict[str, jax.Array]]:
    count = plan.config.microbatches
    parts = jax.tree.map_with_path(lambda at, x: _split(plan, at, x), batch)
    written: set[Any] = set()

    def microbatch(carry: tuple[Flat, Flat, Flat, Flat], inputs: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        (threaded, peaks, grads, moments), (index, part) = carry, inputs
        new = run(leaves | threaded, part, None if key is None else jax.random.fold_in(key, index))
        weight, writes = jnp.asarray(new.loss.weight, jnp.float32), dict(new.loss.state_updates)
        counts = weight != 0
        written.update(writes)

        def add(total: Any, term: Any, factor: Any = weight) -> Any:
            return total + jnp.where(counts, factor * widen(term), 0)  # a plain product would keep 0 * NaN

        sound = jnp.logical_or(finite_where_changed(writes, leaves), ~counts)
        peaks = {k: jnp.where(counts, jnp.maximum(peak, writes.pop(k)), peak) for k, peak in peaks.items()}
        threaded = threaded | {
            k: value if k[0] == RNGS else jnp.where(counts, value.astype(threaded[k].dtype), threaded[k])
            for k, value in writes.items()
        }
        grads = {k: add(grads[k], grad) for k, grad in placement.as_state(plan, new.grads).items()}
        moments = {
            k: kfac.Moments(*map(add, moments[k], moment, (1.0, weight**2, 1.0))) for k, moment in new.moments.items()
        }
        metrics = jax.tree.map(lambda value: add(0.0, value), _metrics(new.loss))
        return (threaded, peaks, grads, moments), (weight, sound, metrics)

    # Which leaves the loss writes is known only once it is traced. `scan` drops those that it leaves alone.
    open_ = {k: x for k, x in leaves.items() if k[0] == RNGS or plan.by_key[k].takes_state_updates}
    peaks = {k: jnp.full_like(open_.pop(k), -jnp.inf) for k in list(open_) if k[0] == FP8}
    zeros = {leaf.key: widen(jnp.zeros_like(leaves[leaf.key])) for name in only for leaf in plan.owned[name]}
    probes = placement.replicated(_no_moments(plan, only), placement.mesh_of((leaves, batch)))
    start = (open_, peaks, placement.as_state(plan, zeros), probes)
    (threaded, peaks, grads, moments), (weights, sound, metrics) = jax.lax.scan(
        microbatch, start, (jnp.arange(count), parts)
    )

    total = jnp.sum(weights)
    # G is quadratic in each microbatch's share of the loss, and linear in the rows of all that count.
    spread = jnp.sum(weights != 0) / total**2
    evidence = Evidence(
        grads={k: grad / total for k, grad in grads.items()},
        writes={k: value for k, value in (threaded | peaks).items() if k in written},
        moments={k: moment._replace(outputs=spread * moment.outputs) for k, moment in moments.items()},
        finite=all_of(jnp.all(sound)),
        weighty=total != 0,
    )
    return evidence, {name: jnp.sum(values) / total for name, values in metrics.items()}


def _split(plan: Plan, at: jax.tree_util.KeyPath, array: Any) -> jax.Array:
    """Microbatch i takes rows i, i + count, ...: every device then holds an equal part of each, and no row moves."""
    count, array = plan.config.microbatches, jnp.asarray(array)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (count,))
    rows = len(array)
    local = jax.typeof(array).sharding.shard_shape(array.shape)[0]
    if local % count:
        share = f", {local} on each device," if local != rows else ","
        raise ConfigError(
            f"{plan.config.source}: microbatches: batch{jax.tree_util.keystr(at)} has {rows} rows{share} "
            f"which do not divide into {count} microbatches. Change one of the two numbers."
        )
    return array.reshape(rows // count, count, *array.shape[1:]).swapaxes(0, 1)
