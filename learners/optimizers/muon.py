"""Muon (Jordan et al. 2024) and NorMuon (Li et al. 2025): momentum, orthogonalised by Newton-Schulz iterations."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from learners.optimizers import newton_schulz
from learners.optimizers.matrix_view import MatrixView, Viewer, cut_into_blocks, join_blocks, plain_matrix, views_of
from learners.optimizers.newton_schulz import Preconditioning
from learners.optimizers.spread import StackSpec, spread


class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates


class NeuronState(NamedTuple):
    nu: optax.Updates
    """The running mean square of each column of the orthogonalised updates."""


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
    ns_dtype: DTypeLike = "float32",
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    split: Any = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """Returns `optax.contrib.muon` for exactly the leaves that it is given, with the matrices spread over the devices.

    Args:
        learning_rate: the factor on the update.
        ns_coeffs: the iteration's coefficients: a name, one row (a, b, c), or a row for each iteration.
        ns_steps: the number of Newton-Schulz iterations.
        beta: the decay of the momentum.
        eps: is added to the norm by which a matrix is divided before the iteration.
        weight_decay: the strength of decoupled weight decay.
        weight_decay_mask: picks the leaves that decay. With None, all do.
        mu_dtype: the type in which the momentum is stored.
        nesterov: whether to use Nesterov's momentum.
        adaptive: whether to scale each orthogonalised matrix by its inner product with the momentum.
        preconditioning: the norm by which a matrix is scaled before the iteration.
        consistent_rms: about the root mean square of each update. With None, it depends on the matrix's shape.
        gram: whether an oblong matrix iterates on its Gram matrix. With None, it does where products are exact.
        ns_dtype: the type of the iteration: bfloat16, or float32, under which float64 weights iterate in float64.
        muon_weight_dimension_numbers: the axes of each leaf's rows and columns. Only the plan reads it.
        stack_axis: the axis that numbers a leaf's matrices. Only the plan reads it.
        split: the blocks of fused leaves. Only the plan reads it.
        _view: how to read each leaf as matrices. The plan makes it from the three arguments above.
    """
    table = newton_schulz.coefficients(ns_coeffs, ns_steps)
    in_bfloat16 = jnp.dtype(ns_dtype) == jnp.bfloat16
    if in_bfloat16 and gram:
        raise ValueError("the Gram form can be wholly wrong in bfloat16. Leave out `gram` or `ns_dtype`")
    if in_bfloat16 and not table[:, 0].all():
        raise ValueError("in bfloat16, no iteration's first coefficient may be 0. Change `ns_coeffs` or `ns_dtype`")

    def rescale(momentum: jax.Array, orthogonal: jax.Array) -> jax.Array:
        if adaptive:
            orthogonal *= jnp.sum(momentum * orthogonal)
        rows, columns = momentum.shape
        if consistent_rms is None:
            return math.sqrt(max(1, columns / rows)) * orthogonal
        # The root mean square of an orthogonal matrix is 1 / sqrt(max(rows, columns)).
        return consistent_rms * math.sqrt(max(rows, columns)) * orthogonal

    def update_of_matrix(momentum: jax.Array) -> jax.Array:
        return rescale(momentum, newton_schulz.orthogonalize(momentum, table, preconditioning, eps, gram))

    def updates_of_stacks(stacks: list[jax.Array], specs: list[StackSpec]) -> list[jax.Array]:
        if not in_bfloat16:
            return spread(update_of_matrix, stacks, specs)
        # The results are rescaled only once they are back, so they travel in bfloat16 and are not rounded again.
        results = newton_schulz.orthogonalize_in_bfloat16(stacks, specs, table, preconditioning, eps)
        return [jax.vmap(rescale)(stack, result) for stack, result in zip(stacks, results, strict=True)]

    def init(params: optax.Params) -> MuonState:
        views_of(params, _view)  # raises for a leaf that cannot be read as matrices
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params, dtype=mu_dtype))

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, MuonState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta, 1)
        if nesterov:
            debiased_mu = optax.tree.bias_correction(mu, beta, optax.safe_increment(count))
            debiased_grads = optax.tree.bias_correction(grads, beta, count)
            momentum = optax.tree.update_moment(debiased_grads, debiased_mu, beta, 1)
        else:
            momentum = optax.tree.bias_correction(mu, beta, count)

        block_tree = cut_into_blocks(momentum, _view)
        blocks, structure = jax.tree.flatten(block_tree)
        views = views_of(block_tree, _view)
        stacks = [view.fold(block) for view, block in zip(views, blocks, strict=True)]
        stacks = updates_of_stacks(stacks, [view.spec for view in views])
        blocks = [view.unfold(stack) for view, stack in zip(views, stacks, strict=True)]
        updates = join_blocks(jax.tree.unflatten(structure, blocks), grads, _view)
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
    ns_dtype: DTypeLike = "float32",
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    split: Any = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """Returns Muon with a second moment for each output neuron, which decays at `b2` (arXiv 2510.05491).

    A matrix's update keeps the norm of Muon's. With `consistent_rms` it has that root mean square, as in the paper.
    `eps` is also added to the root of the second moment. The other arguments are passed on to `muon`, or act as there.
    """
    muon_direction = muon(
        learning_rate=-1.0,  # optax negates the rate, so this leaves the bare direction
        ns_coeffs=ns_coeffs,
        ns_steps=ns_steps,
        beta=beta,
        eps=eps,
        mu_dtype=mu_dtype,
        nesterov=nesterov,
        preconditioning=preconditioning,
        gram=gram,
        ns_dtype=ns_dtype,
        _view=_view,
    )
    return optax.chain(
        muon_direction,
        _scale_by_neuron(b2, eps, consistent_rms, _view),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _scale_by_neuron(
    b2: float, eps: float, consistent_rms: float | None, viewer: Viewer
) -> optax.GradientTransformation:
    """Divides each column by the root of its running mean square, and then restores the size of the whole matrix."""

    def init(params: optax.Params) -> NeuronState:
        def zeros(path: jax.tree_util.KeyPath, block: jax.Array) -> jax.Array:
            return jnp.zeros(viewer(path, block).column_view().shape, block.dtype)

        return NeuronState(jax.tree.map_with_path(zeros, cut_into_blocks(params, viewer)))

    def normalize(view: MatrixView, block: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
        matrices = view.matrices(block)
        nu_view = view.column_view()
        column_squares = jnp.mean(matrices**2, axis=-2, keepdims=True)
        nu = b2 * nu_view.matrices(nu) + (1 - b2) * column_squares
        column_scales = 1 / (jnp.sqrt(nu) + eps)

        # Both mean squares of a matrix follow from those of its columns, without another pass over it.
        target_square = (
            jnp.mean(column_squares, axis=-1, keepdims=True) if consistent_rms is None else consistent_rms**2
        )
        scaled_square = jnp.mean(column_squares * column_scales * column_scales, axis=-1, keepdims=True)
        matrices = matrices * column_scales * jnp.sqrt(target_square / jnp.maximum(scaled_square, 1e-20))
        return view.from_matrices(matrices), nu_view.from_matrices(nu)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, NeuronState]:
        block_tree = cut_into_blocks(updates, viewer)
        blocks, structure = jax.tree.flatten(block_tree)
        new_blocks = []
        new_nus = []
        for view, block, nu in zip(views_of(block_tree, viewer), blocks, jax.tree.leaves(state.nu), strict=True):
            new_block, new_nu = normalize(view, block, nu)
            new_blocks.append(new_block)
            new_nus.append(new_nu)
        updates = join_blocks(jax.tree.unflatten(structure, new_blocks), updates, viewer)
        return updates, NeuronState(jax.tree.unflatten(structure, new_nus))

    return optax.GradientTransformation(init, update)
