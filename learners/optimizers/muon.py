"""Muon (Jordan et al. 2024) and NorMuon (Li et al. 2025): momentum, orthogonalised by Newton-Schulz iterations.

The plan turns the arguments `muon_weight_dimension_numbers` and `stack_axis` into `_view`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from learners.optimizers import newton_schulz
from learners.optimizers.newton_schulz import Preconditioning
from learners.optimizers.spread import spread
from learners.optimizers.views import MatrixView, Viewer, plain_matrix, views_of


class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates


class NeuronState(NamedTuple):
    nu: optax.Updates
    """The mean square of each column of the orthogonalised updates."""


def muon(
    learning_rate: float,
    ns_coeffs: tuple[Any, ...] | str = "standard",
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    consistent_rms: float | None = None,
    gram: bool | None = None,
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """`optax.contrib.muon` on exactly the leaves it is given, with the matrices spread over the devices."""
    table = newton_schulz.coefficients(ns_coeffs, ns_steps)

    def orthogonalize(matrix: jax.Array) -> jax.Array:
        result = newton_schulz.orthogonalize(matrix, table, preconditioning, eps, gram)
        if adaptive:
            result *= jnp.sum(matrix * result)
        rows, columns = matrix.shape
        if consistent_rms is None:
            return math.sqrt(max(1, columns / rows)) * result
        return consistent_rms * math.sqrt(max(rows, columns)) * result

    def init(params: optax.Params) -> MuonState:
        views_of(params, _view)  # refuses a leaf that is no matrix
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params, dtype=mu_dtype))

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, MuonState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta, 1)
        direction = optax.tree.bias_correction(mu, beta, optax.safe_increment(count) if nesterov else count)
        if nesterov:
            direction = optax.tree.update_moment(optax.tree.bias_correction(grads, beta, count), direction, beta, 1)

        (leaves, structure), views = jax.tree.flatten(direction), views_of(direction, _view)
        stacks = spread(orthogonalize, list(map(MatrixView.fold, views, leaves)), [view.spec for view in views])
        updates = jax.tree.unflatten(structure, map(MatrixView.unfold, views, stacks))
        return updates, MuonState(count, optax.tree.cast(mu, mu_dtype))

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def normuon(
    learning_rate: float,
    ns_coeffs: tuple[Any, ...] | str = "standard",
    ns_steps: int = 5,
    beta: float = 0.95,
    b2: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    preconditioning: Preconditioning = "frobenius",
    consistent_rms: float | None = None,
    gram: bool | None = None,
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """Muon with a second moment for each output neuron (arXiv 2510.05491).

    A matrix's update keeps the norm of Muon's. With `consistent_rms` it has that root mean square, as in the paper.
    """

    def init(params: optax.Params) -> NeuronState:
        def zeros(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            return jnp.zeros(_view(path, leaf).of_columns().shape, leaf.dtype)

        return NeuronState(jax.tree.map_with_path(zeros, params))

    def normalize(view: MatrixView, update: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
        update, neurons = view.matrices(update), view.of_columns()
        squares = jnp.mean(update**2, axis=-2, keepdims=True)
        nu = b2 * neurons.matrices(nu) + (1 - b2) * squares
        factors = 1 / (jnp.sqrt(nu) + eps)
        wanted = jnp.mean(squares, axis=-1, keepdims=True) if consistent_rms is None else consistent_rms**2
        found = jnp.mean(squares * factors * factors, axis=-1, keepdims=True)
        return view.unfold(update * factors * jnp.sqrt(wanted / jnp.maximum(found, 1e-20))), neurons.unfold(nu)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, NeuronState]:
        leaves, structure = jax.tree.flatten(updates)
        pairs = list(map(normalize, views_of(updates, _view), leaves, jax.tree.leaves(state.nu)))
        updates, nu = (jax.tree.unflatten(structure, [pair[index] for pair in pairs]) for index in range(2))
        return updates, NeuronState(nu)

    shared: dict[str, Any] = {"nesterov": nesterov, "preconditioning": preconditioning, "gram": gram, "_view": _view}
    return optax.chain(
        muon(-1.0, ns_coeffs, ns_steps, beta, eps, mu_dtype=mu_dtype, **shared),  # at a rate of -1, the bare direction
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
