"""Muon (Jordan et al. 2024): momentum, orthogonalised by Newton-Schulz iterations."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from learners.optimizers.spread import REPLICATED, StackSpec, spread


class MatrixView(NamedTuple):
    """A leaf read as a stack of matrices."""

    stack: tuple[int, ...] = ()
    rows: tuple[int, ...] = (0,)
    columns: tuple[int, ...] = (1,)
    spec: StackSpec = REPLICATED

    def fold(self, leaf: jax.Array) -> jax.Array:
        sizes = [math.prod(leaf.shape[axis] for axis in axes) for axes in (self.stack, self.rows, self.columns)]
        return leaf.transpose(self.stack + self.rows + self.columns).reshape(sizes)

    def unfold(self, matrices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        order = self.stack + self.rows + self.columns
        return jnp.moveaxis(matrices.reshape([shape[axis] for axis in order]), range(len(order)), order)


class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates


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
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    consistent_rms: float | None = None,
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    _view: Callable[[jax.tree_util.KeyPath], MatrixView] = lambda _: MatrixView(),
) -> optax.GradientTransformation:
    """`optax.contrib.muon` on exactly the leaves it is given, with the matrices spread over the devices.

    The plan turns `muon_weight_dimension_numbers` and `stack_axis` into `_view`, and adds each leaf's sharding.
    """
    del muon_weight_dimension_numbers, stack_axis
    # Without momentum and at a rate of -1, optax's Muon is its orthogonalisation and shape factor alone.
    newton_schulz = optax.contrib.muon(
        -1.0, ns_coeffs, ns_steps, 0.0, eps,
        nesterov=False, adaptive=adaptive, preconditioning=preconditioning, consistent_rms=consistent_rms,
    )  # fmt: skip

    def orthogonalize(matrix: jax.Array) -> Any:
        return newton_schulz.update(matrix, newton_schulz.init(matrix), matrix)[0]

    def init(params: optax.Params) -> MuonState:
        jax.tree.map_with_path(lambda path, _: _view(path), params)  # refuses a leaf that is no matrix
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params, dtype=mu_dtype))

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, MuonState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta, 1)
        direction = optax.tree.bias_correction(mu, beta, optax.safe_increment(count) if nesterov else count)
        if nesterov:
            direction = optax.tree.update_moment(optax.tree.bias_correction(grads, beta, count), direction, beta, 1)

        pairs, structure = jax.tree.flatten_with_path(direction)
        views = [(_view(path), leaf) for path, leaf in pairs]
        stacks = spread(orthogonalize, [view.fold(leaf) for view, leaf in views], [view.spec for view, _ in views])
        updates = [view.unfold(stack, leaf.shape) for (view, leaf), stack in zip(views, stacks, strict=True)]
        return jax.tree.unflatten(structure, updates), MuonState(count, optax.tree.cast(mu, mu_dtype))

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
