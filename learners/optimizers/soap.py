"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbases of the running G Gᵀ and Gᵀ G.

Both moments are stored in those bases. Each element is then rounded relative to its own size, so a narrow `state_dtype`
does not leak large directions into small ones.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from learners.optimizers import decompositions
from learners.optimizers.decompositions import matmul
from learners.optimizers.spread import spread_in_one_loop
from learners.optimizers.views import MatrixView, Viewer, plain_matrix, views_of

LEFT, RIGHT = -2, -1
"""A side is named by the axis of the gradient that it rotates."""


class SoapState(NamedTuple):
    """A side that is not rotated keeps one number in place of its factor and its basis.

    So the state's shapes tell which sides are rotated, and a checkpoint cannot hand moments to another basis.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    left_factor: optax.Updates
    right_factor: optax.Updates
    left_basis: optax.Updates
    right_basis: optax.Updates


class _Leaf(NamedTuple):
    """One leaf's share of the state, as it is stored."""

    mu: jax.Array
    nu: jax.Array
    factors: dict[int, jax.Array]
    bases: dict[int, jax.Array]


class _Views(NamedTuple):
    leaf: MatrixView
    sides: dict[int, MatrixView]

    @property
    def rotated(self) -> dict[int, MatrixView]:
        return {side: view for side, view in self.sides.items() if view.rows}

    def rotate(self, matrices: jax.Array, bases: dict[int, jax.Array], back: bool = False) -> jax.Array:
        """Into the eigenbases, or back."""
        for side, view in self.rotated.items():
            basis = view.matrices(bases[side]).mT if back else view.matrices(bases[side])
            matrices = matmul(basis.mT, matrices) if side == LEFT else matmul(matrices, basis)
        return matrices


def soap(
    learning_rate: float,
    b1: float = 0.95,
    b2: float = 0.95,
    factor_decay: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = None,
    *,
    precondition_period: int = 10,
    max_factor_size: int = 4096,
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """The plan turns `muon_weight_dimension_numbers` and `stack_axis` into `_view`, as for Muon."""

    def with_sides(view: MatrixView) -> _Views:
        sizes = {side: view.sizes[side] for side in (LEFT, RIGHT)}
        rotated = {side: size if size <= max_factor_size and all(view.sizes) else None for side, size in sizes.items()}
        return _Views(view, {side: view.of_factor(size) for side, size in rotated.items()})

    def init(params: optax.Params) -> SoapState:
        leaves, structure = jax.tree.flatten(params)
        views = map(with_sides, views_of(params, _view))
        return _joined(jnp.zeros((), jnp.int32), structure, list(map(_first_state, views, leaves)))

    def adam(views: _Views, old: _Leaf, grad: jax.Array, count: jax.Array) -> tuple[jax.Array, _Leaf]:
        grad = views.leaf.matrices(grad)
        rotated = views.leaf.unfold(views.rotate(grad, old.bases))
        # The first gradient only gives the bases. In its own bases it is diagonal, and Adam would amplify the rounding.
        steps = count if views.rotated else optax.safe_increment(count)
        rotated, steps = jnp.where(steps > 0, rotated, 0), jnp.maximum(steps, 1)
        mu, nu = b1 * old.mu + (1 - b1) * rotated, b2 * old.nu + (1 - b2) * rotated**2
        mean, square = optax.tree.bias_correction(mu, b1, steps), optax.tree.bias_correction(nu, b2, steps)
        direction = jnp.where(mean == 0, 0, mean / (jnp.sqrt(square) + eps))

        factors = dict(old.factors)
        for side, view in views.rotated.items():
            product = matmul(grad, grad.mT) if side == LEFT else matmul(grad.mT, grad)
            factors[side] = factor_decay * old.factors[side] + (1 - factor_decay) * view.unfold(product)
        change = views.rotate(views.leaf.matrices(direction), old.bases, back=True)
        return views.leaf.unfold(change), _Leaf(mu, nu, factors, old.bases)

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, SoapState]:
        (leaves, structure), views = jax.tree.flatten(grads), list(map(with_sides, views_of(grads, _view)))
        results = [adam(*each, state.count) for each in zip(views, _parted(state), leaves, strict=True)]
        new = _with_new_bases(views, [leaf for _, leaf in results], state.count, precondition_period)
        changes = jax.tree.unflatten(structure, [change for change, _ in results])
        return changes, _joined(optax.safe_increment(state.count), structure, new)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _first_state(views: _Views, weights: jax.Array) -> _Leaf:
    def identity(view: MatrixView) -> jax.Array:
        return view.unfold(jnp.broadcast_to(jnp.eye(view.sizes[1], dtype=weights.dtype), view.sizes))

    factors = {side: jnp.zeros(view.shape, weights.dtype) for side, view in views.sides.items()}
    bases = {side: identity(view) for side, view in views.sides.items()}
    return _Leaf(jnp.zeros_like(weights), jnp.zeros_like(weights), factors, bases)


def _parted(state: SoapState) -> list[_Leaf]:
    fields = zip(*map(jax.tree.leaves, state[1:]), strict=True)
    return [_Leaf(mu, nu, {LEFT: l, RIGHT: r}, {LEFT: ql, RIGHT: qr}) for mu, nu, l, r, ql, qr in fields]  # noqa: E741


def _joined(count: jax.Array, structure: jax.tree_util.PyTreeDef, leaves: Sequence[_Leaf]) -> SoapState:
    rows = [(x.mu, x.nu, x.factors[LEFT], x.factors[RIGHT], x.bases[LEFT], x.bases[RIGHT]) for x in leaves]
    return SoapState(count, *(jax.tree.unflatten(structure, [row[field] for row in rows]) for field in range(6)))


def _with_new_bases(views: list[_Views], leaves: list[_Leaf], count: jax.Array, period: int) -> list[_Leaf]:
    """Exact eigenvectors on the first step, and then one power iteration in each period. Other steps do no work."""

    def first(leaves: list[_Leaf]) -> list[_Leaf]:
        def falling_eigenvectors(factor: jax.Array) -> jax.Array:
            return decompositions.eigh(factor)[1][:, ::-1]

        found = _decomposed(falling_eigenvectors, views, leaves, [leaf.factors for leaf in leaves])
        return [leaf._replace(bases=bases) for leaf, bases in zip(leaves, found, strict=True)]

    def later(leaves: list[_Leaf]) -> list[_Leaf]:
        started = list(map(_power_iteration, views, leaves))
        found = _decomposed(decompositions.orthonormalize, views, leaves, [products for products, _ in started])
        moved = []
        for own, leaf, (_, nu), bases in zip(views, leaves, started, found, strict=True):
            mu = own.rotate(own.rotate(own.leaf.matrices(leaf.mu), leaf.bases, back=True), bases)
            # Rotating leaves rounding errors in every direction, also where the second moment is exactly 0.
            rounding = jnp.sum((jnp.finfo(mu.dtype).eps * mu) ** 2, axis=(-2, -1), keepdims=True) if own.rotated else 0
            nu = jnp.maximum(nu, rounding)
            moved.append(_Leaf(own.leaf.unfold(mu), own.leaf.unfold(nu), leaf.factors, bases))
        return moved

    branch = jnp.where(count == 0, 1, 2 * (count % period == 0))
    result: list[_Leaf] = lax.switch(branch, (lambda unchanged: unchanged, first, later), leaves)
    return result


def _power_iteration(views: _Views, leaf: _Leaf) -> tuple[dict[int, jax.Array], jax.Array]:
    """Each factor times its basis, and the second moment, both in the order of the eigenvalues' estimates.

    The authors' code sorts like this. Otherwise QR could hand a direction to a column whose second moment is 0.
    """
    products, nu = {}, views.leaf.matrices(leaf.nu)
    for side, view in views.rotated.items():
        factor, basis = view.matrices(leaf.factors[side]), view.matrices(leaf.bases[side])
        product = matmul(factor / decompositions.size_of(factor)[..., None, None], basis)
        order = jnp.argsort(-jnp.sum(basis * product, axis=-2, keepdims=True), axis=-1)
        products[side] = view.unfold(jnp.take_along_axis(product, order, axis=-1))
        nu = jnp.take_along_axis(nu, order.mT if side == LEFT else order, axis=side)
    return products, nu


def _decomposed(
    function: Callable[[jax.Array], jax.Array],
    views: list[_Views],
    leaves: list[_Leaf],
    matrices: list[dict[int, jax.Array]],
) -> list[dict[int, jax.Array]]:
    """Each leaf's new bases: the function of its matrices, on one device each."""
    places = [(index, side, view) for index, own in enumerate(views) for side, view in own.rotated.items()]
    stacks = [view.fold(matrices[index][side]) for index, side, view in places]
    results = spread_in_one_loop(function, stacks, [view.spec for _, _, view in places])
    bases = [dict(leaf.bases) for leaf in leaves]
    for (index, side, view), stack in zip(places, results, strict=True):
        # Should a solver fail all the same, a stale basis is better than NaN weights.
        is_sound = jnp.all(jnp.isfinite(stack), axis=(1, 2), keepdims=True)
        bases[index][side] = view.unfold(jnp.where(is_sound, stack, view.fold(bases[index][side])))
    return bases
