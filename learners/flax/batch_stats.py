"""Batch statistics for weights that were never trained with any, such as an average."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from flax import nnx

from learners.core.arrays import codec
from learners.core.arrays.numerics import norm, upcast
from learners.core.plan import PARAMS, RNGS, Flat, LeafKey, PyTree, label
from learners.core.planning import routing
from learners.errors import ConfigError, listing
from learners.flax.nnx_optimizer import Optimizer, is_eval_model
from learners.flax.nnx_variables import ModelView
from learners.learner import CompositeLearner
from learners.variables.containers import Variables

STATISTICS = "batch_stats"
_FAR = 2.0**40  # a power of two that dwarfs any statistic, so that the momentum comes out exact


def reestimate_batch_stats(
    variables: PyTree,
    forward: Callable[[PyTree, PyTree], PyTree],
    batches: Iterable[PyTree],
    *,
    learner: CompositeLearner | Optimizer | None = None,
) -> PyTree:
    """Sets each running average in `batch_stats` to its mean over `batches`, whatever the layers' momentum.

    Args:
        variables: Linen variables, for which new ones are returned; or an NNX model, changed in place and returned.
        forward: `forward(variables, batch)` runs the model in training mode. For Linen it returns the mutated
            collections. It runs under `jit` on whole batches, so its layers take no `axis_name`.
        batches: pytrees of arrays, weighted by their numbers of rows.
        learner: leaves the statistics alone that its rules freeze. An `Optimizer` is also synced with the model,
            unless that is from `eval_model`.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> from flax import linen as nn
        >>> norm, batch = nn.BatchNorm(use_running_average=False), jnp.array([[1.0], [3.0]])
        >>> def forward(variables, batch):
        ...     return norm.apply(variables, batch, mutable=["batch_stats"])[1]
        >>> variables = learners.reestimate_batch_stats(norm.init(jax.random.key(0), batch), forward, [batch])
        >>> round(float(variables["batch_stats"]["mean"][0]), 3)
        2.0
    """
    if not isinstance(variables, nnx.Module):
        return _reestimate(variables, forward, batches, learner)
    view = learner.view(variables) if isinstance(learner, Optimizer) else ModelView(variables)

    def pure(state: PyTree, batch: PyTree) -> PyTree:
        model = view.merge(state)
        forward(model, batch)
        return nnx.state(model, graph=True)

    view.write(_reestimate(view.variables, pure, batches, learner))
    if isinstance(learner, Optimizer) and not is_eval_model(variables):
        learner.sync(variables)
    return variables


def _reestimate(
    tree: PyTree,
    forward: Callable[[PyTree, PyTree], PyTree],
    batches: Iterable[PyTree],
    learner: CompositeLearner | Optimizer | None,
) -> PyTree:
    view = Variables(tree)
    leaves = dict(view.leaves)
    shapes = [leaf for leaf in view.shapes() if leaf.collection == STATISTICS and leaf.floating]
    others = sorted({x.collection for x in view.shapes() if x.floating and not x.is_complex} - {PARAMS, STATISTICS})
    if not shapes and others and not isinstance(tree, nnx.State):
        raise ConfigError(f"The variables have no `{STATISTICS}`. If {listing(others)} holds them, give it that name.")
    plan = None
    if learner is not None:
        config = learner.learner.config if isinstance(learner, Optimizer) else learner.config
        plan = routing.route(config, view.shapes())
        shapes = [leaf for leaf in shapes if leaf.key not in plan.frozen]
    if not shapes:
        return tree

    def run(leaves: Flat, batch: PyTree) -> Flat:
        written = Variables(forward(view.rebuild(leaves), batch), "result of `forward`").leaves
        return {key: value for key, value in written.items() if key in leaves and value is not leaves[key]}

    @jax.jit
    def measure(leaves: Flat, batch: PyTree) -> tuple[Flat, Flat, Flat]:
        # A running average writes momentum * old + (1 - momentum) * batch, so two starting values show both unknowns.
        written = jax.eval_shape(run, leaves, batch)
        old = {leaf.key: upcast(jnp.asarray(leaves[leaf.key])) for leaf in shapes if leaf.key in written}
        far = run(leaves | {key: jnp.full_like(x, _FAR) for key, x in old.items()}, batch)
        # The others, such as SpectralNorm's `u`, feed the forward pass, and must be right while the rest is measured.
        averages = {key: _is_running_average(key, far[key]) for key in old}
        new = run(leaves | {key: jnp.where(averages[key], 0, x) for key, x in old.items()}, batch)
        rates = {key: jnp.where(averages[key], 1 - (far[key] - new[key]) / _FAR, 0) for key in old}
        found = {key: jnp.where(rate == 0, leaves[key], new[key] / rate) for key, rate in rates.items()}
        # Either it outgrows its own past, or the right value would not stay: then it is made from another statistic.
        again = run(leaves | found, batch)
        unsound = {
            key: jnp.any(far[key] > 1.001 * _FAR) | (averages[key] & (norm([again[key] - x]) > 0.01 * norm([x])))
            for key, x in found.items()
        }
        return found, {key: value for key, value in new.items() if key[0] == RNGS}, unsound

    means: Flat = {}
    seen = 0
    for batch in batches:
        found, rngs, unsound = measure(leaves, batch)
        derived = [] if seen else [label(key) for key, flag in unsound.items() if flag]
        if derived:
            raise ConfigError(
                f"{listing(derived)} cannot be estimated: the layer keeps no plain running average, but one that it "
                "debiases, as Haiku's does. Initialise its state again, and run the batches through it yourself."
            )
        rows = next((len(x) for x in jax.tree.leaves(batch) if jnp.ndim(x)), 1)
        seen += rows
        means = {key: means[key] + rows / seen * (x - means[key]) if means else x for key, x in found.items()}
        leaves |= rngs
    if not means:
        cause = "`forward` wrote no batch statistics: run the model in training mode" if seen else "`batches` is empty"
        raise ConfigError(f"Nothing to estimate from. {cause}.")
    means = {key: mean.astype(leaves[key].dtype) for key, mean in means.items()}
    if plan is not None:
        frozen = [leaf.key for key in means for leaf in plan.within[key] if leaf.frozen]
        means = codec.put(plan, means, codec.take(plan, leaves, frozen))
    return view.rebuild(means)


def _is_running_average(key: LeafKey, from_far: jax.Array) -> jax.Array | bool:
    """Whether a part of the old value stays in the new one. With a momentum of 0, the name has to tell."""
    momentum = from_far / _FAR
    return key[1].rpartition("/")[2] in ("mean", "var") or jnp.all((momentum > 1e-4) & (momentum < 1))
