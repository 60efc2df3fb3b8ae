"""Estimates batch statistics for weights that never ran a forward pass, such as an average.

A layer does not return the statistics of a batch. It writes `momentum * old + (1 - momentum) * statistic`, with a
momentum that we do not know. So the model runs on each batch from two starting values, a huge one and zero, and the two
results give both unknowns.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from learners.core.arrays import codec
from learners.core.arrays.numerics import norm, upcast
from learners.core.plan import PARAMS, RNGS, Flat, LeafKey, LeafSpec, PyTree, label
from learners.core.planning import routing
from learners.errors import ConfigError, listing
from learners.flax.nnx_optimizer import Optimizer, is_eval_model
from learners.flax.nnx_variables import ModelView
from learners.learner import CompositeLearner
from learners.variables.containers import Variables

STATISTICS = "batch_stats"
_HUGE = 2.0**40  # a power of two that dwarfs any statistic, so that the momentum comes out exact

_FlatForward = Callable[[Flat, PyTree], Flat]
"""A forward pass from flat leaves and a batch, which returns the leaves that the model wrote."""


def reestimate_batch_stats(
    variables: PyTree,
    forward: Callable[[PyTree, PyTree], PyTree],
    batches: Iterable[PyTree],
    *,
    learner: CompositeLearner | Optimizer | None = None,
) -> PyTree:
    """Sets each running average in `batch_stats` to its mean over `batches`, whatever the layers' momentum.

    Statistics that are no running averages, such as SpectralNorm's, are left alone.

    Args:
        variables: Linen's variables, or an NNX model.
        forward: `forward(variables, batch)` runs the model in training mode. For Linen it returns the mutated
            collections. It runs under `jit` on whole batches, so its layers take no `axis_name`.
        batches: pytrees of arrays. Each is weighted by its number of rows.
        learner: a `CompositeLearner` or an `Optimizer`. Statistics that its rules freeze are left alone. An
            `Optimizer` is also synced with the model, unless the model is from `eval_model`.

    Returns:
        New variables for Linen. An NNX model is changed in place, and returned.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> from flax import linen as nn
        >>> norm = nn.BatchNorm(use_running_average=False)
        >>> batch = jnp.array([[1.0], [3.0]])
        >>> def forward(variables, batch):
        ...     return norm.apply(variables, batch, mutable=["batch_stats"])[1]
        >>> variables = learners.reestimate_batch_stats(norm.init(jax.random.key(0), batch), forward, [batch])
        >>> round(float(variables["batch_stats"]["mean"][0]), 3)
        2.0
    """
    if not isinstance(variables, nnx.Module):
        return _reestimate(variables, forward, batches, learner)
    model = variables
    view = learner.view(model) if isinstance(learner, Optimizer) else ModelView(model)

    def pure_forward(state: PyTree, batch: PyTree) -> PyTree:
        model_copy = view.merge(state)
        forward(model_copy, batch)
        return nnx.state(model_copy, graph=True)

    view.write(_reestimate(view.variables, pure_forward, batches, learner))
    if isinstance(learner, Optimizer) and not is_eval_model(model):
        learner.sync(model)
    return model


def _reestimate(
    variables: PyTree,
    forward: Callable[[PyTree, PyTree], PyTree],
    batches: Iterable[PyTree],
    learner: CompositeLearner | Optimizer | None,
) -> PyTree:
    """Returns the variables with new statistics. `forward` is pure, and returns the variables that it wrote."""
    view = Variables(variables)
    leaf_specs = view.shapes()
    keys = [leaf.key for leaf in leaf_specs if leaf.collection == STATISTICS and leaf.floating]
    if not keys and not isinstance(variables, nnx.State):
        _refuse_other_collections(leaf_specs)
    plan = None
    if learner is not None:
        config = learner.learner.config if isinstance(learner, Optimizer) else learner.config
        plan = routing.route(config, leaf_specs)
        keys = [key for key in keys if key not in plan.frozen]
    if not keys:
        return variables

    def flat_forward(leaves: Flat, batch: PyTree) -> Flat:
        results = Variables(forward(view.rebuild(leaves), batch), "result of `forward`").leaves
        return {key: value for key, value in results.items() if key in leaves and value is not leaves[key]}

    means = _mean_over_batches(flat_forward, keys, view.leaves, batches)
    means = {key: mean.astype(view.leaves[key].dtype) for key, mean in means.items()}
    if plan is not None:  # a stack may be frozen in only some of its layers
        frozen_layers = [leaf.key for key in means for leaf in plan.leaves_by_variable[key] if leaf.frozen]
        means = codec.put(plan, means, codec.take(plan, view.leaves, frozen_layers))
    return view.rebuild(means)


def _refuse_other_collections(leaf_specs: Sequence[LeafSpec]) -> None:
    """Checks that variables without `batch_stats` have no other collection that may hold the statistics."""
    real_collections = {leaf.collection for leaf in leaf_specs if leaf.floating and not leaf.is_complex}
    others = sorted(real_collections - {PARAMS, STATISTICS})
    if others:
        raise ConfigError(f"The variables have no `{STATISTICS}`. If {listing(others)} holds them, give it that name.")


def _mean_over_batches(forward: _FlatForward, keys: Sequence[LeafKey], leaves: Flat, batches: Iterable[PyTree]) -> Flat:
    """Returns the mean, weighted by rows, of each statistic among `keys` that the forward pass writes."""
    measure = jax.jit(functools.partial(_measure, forward, keys))
    means: Flat = {}
    total_rows = 0
    for batch in batches:
        measurement = measure(leaves, batch)
        if total_rows == 0:
            _refuse_debiased(measurement.is_debiased)
        rows = _count_rows(batch)
        total_rows += rows
        if means:
            share = rows / total_rows
            means = {key: means[key] + share * (value - means[key]) for key, value in measurement.statistics.items()}
        else:
            means = measurement.statistics
        leaves = leaves | measurement.rng_state

    if means:
        return means
    if total_rows:
        cause = "`forward` wrote no batch statistics: run the model in training mode"
    else:
        cause = "`batches` is empty"
    raise ConfigError(f"Nothing to estimate from. {cause}.")


def _count_rows(batch: PyTree) -> int:
    """Returns the length of the batch's first array, or 1 if it has only scalars."""
    return next((len(array) for array in jax.tree.leaves(batch) if jnp.ndim(array)), 1)


def _refuse_debiased(is_debiased: Flat) -> None:
    labels = [label(key) for key, flag in is_debiased.items() if flag]
    if labels:
        raise ConfigError(
            f"{listing(labels)} cannot be estimated: the layer keeps no plain running average, but one that it "
            "debiases, as Haiku's does. Initialise its state again, and run the batches through it yourself."
        )


class _Measurement(NamedTuple):
    """What one batch shows."""

    statistics: Flat
    """The batch's own statistics. A leaf that is no running average has its old value."""
    rng_state: Flat
    """The model's RNG state after the forward pass, so that the next batch gets other draws."""
    is_debiased: Flat
    """For each statistic, whether it behaves unlike a plain running average, which makes its estimate wrong."""


def _measure(forward: _FlatForward, keys: Sequence[LeafKey], leaves: Flat, batch: PyTree) -> _Measurement:
    written = jax.eval_shape(forward, leaves, batch)
    old_values = {key: upcast(jnp.asarray(leaves[key])) for key in keys if key in written}

    huge_values = {key: jnp.full_like(value, _HUGE) for key, value in old_values.items()}
    from_huge = forward(leaves | huge_values, batch)
    is_average = {key: _is_running_average(key, from_huge[key]) for key in old_values}

    # Only running averages start from zero. The others, such as SpectralNorm's `u`, feed the forward pass, and must be
    # right while the rest is measured.
    zeros = {key: jnp.where(is_average[key], 0, value) for key, value in old_values.items()}
    from_zero = forward(leaves | zeros, batch)

    # A rate is 1 - momentum: the share of the batch's statistic in the value that the layer writes.
    rates = {key: jnp.where(is_average[key], 1 - (from_huge[key] - from_zero[key]) / _HUGE, 0) for key in old_values}
    statistics = {key: jnp.where(rate == 0, leaves[key], from_zero[key] / rate) for key, rate in rates.items()}

    # A plain running average never outgrows its past, and stays where it is once it equals the batch's statistic. A
    # leaf that fails either test is computed from another statistic.
    from_statistics = forward(leaves | statistics, batch)
    is_debiased = {}
    for key, statistic in statistics.items():
        has_grown = jnp.any(from_huge[key] > 1.001 * _HUGE)
        has_moved = norm([from_statistics[key] - statistic]) > 0.01 * norm([statistic])
        is_debiased[key] = has_grown | (is_average[key] & has_moved)

    rng_state = {key: value for key, value in from_zero.items() if key[0] == RNGS}
    return _Measurement(statistics, rng_state, is_debiased)


def _is_running_average(key: LeafKey, from_huge: jax.Array) -> jax.Array | bool:
    """Returns whether a part of the statistic's old value stays in its new one."""
    momentum = from_huge / _HUGE
    _, path = key
    name = path.rpartition("/")[2]
    if name in ("mean", "var"):  # with a momentum of 0, only the name tells
        return True
    return jnp.all((momentum > 1e-4) & (momentum < 1))
