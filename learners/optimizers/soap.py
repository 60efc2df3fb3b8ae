"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbases of the running G Gᵀ and Gᵀ G.

Both moments are stored in those bases. Each element is then rounded relative to its own size, so a narrow `state_dtype`
does not leak large directions into small ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from learners.optimizers import decompositions
from learners.optimizers.decompositions import matmul
from learners.optimizers.matrix_view import MatrixView, Viewer, cut, join, plain_matrix, views_of
from learners.optimizers.spread import StackSpec, dividing, spread, spread_in_one_loop

LEFT, RIGHT = 0, 1
"""A side is named by the axis of the gradient that it rotates."""
Sides = dict[int, jax.Array]
"""A factor or a basis for each side that is rotated."""


class SoapState(NamedTuple):
    """A side that is not rotated keeps one number in place of its factor and its basis.

    So the state's shapes tell which sides are rotated, and a migration does not keep moments without their basis.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    left_factor: optax.Updates
    right_factor: optax.Updates
    left_basis: optax.Updates
    right_basis: optax.Updates


class _Leaf(NamedTuple):
    """One leaf's share of the state, with each array folded into a stack of matrices."""

    mu: jax.Array
    nu: jax.Array
    factors: Sides
    bases: Sides


class _Layout(NamedTuple):
    """How a leaf and its factors are stored."""

    leaf: MatrixView
    sides: tuple[MatrixView, ...]

    @property
    def rotated(self) -> list[int]:
        return [side for side in (LEFT, RIGHT) if self.sides[side].rows]

    @property
    def spec(self) -> StackSpec:
        """One way to split the gradient and the factors alike, as close to the factors' own as their sizes allow."""
        mesh, (stack, rows, columns) = jax.sharding.get_abstract_mesh(), self.sides[self.rotated[0]].spec
        size = math.gcd(self.leaf.sizes[1], *(self.sides[side].sizes[1] for side in self.rotated))
        return stack, dividing(mesh, rows + columns, size), ()

    def fold(self, stored: Sequence[jax.Array]) -> _Leaf:
        mu, nu, *pairs = stored
        factors, bases = ({x: self.sides[x].fold(pair[x]) for x in self.rotated} for pair in (pairs[:2], pairs[2:]))
        return _Leaf(self.leaf.fold(mu), self.leaf.fold(nu), factors, bases)

    def unfold(self, leaf: _Leaf) -> list[jax.Array]:
        """In the order of `SoapState`'s fields."""
        squares = [
            view.unfold(own[side]) if side in own else jnp.zeros(view.shape, leaf.mu.dtype)
            for own in (leaf.factors, leaf.bases)
            for side, view in enumerate(self.sides)
        ]
        return [self.leaf.unfold(leaf.mu), self.leaf.unfold(leaf.nu), *squares]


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
    split: Any = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """The plan turns `muon_weight_dimension_numbers`, `stack_axis` and `split` into `_view`, as for Muon."""

    def layout_of(view: MatrixView) -> _Layout:
        sizes = (size if size <= max_factor_size and all(view.sizes) else None for size in view.sizes[1:])
        sides = list(map(view.of_factor, sizes))
        lead = next((side for side in sides if side.rows), view)
        return _Layout(view.stacked_like(lead), tuple(x if x is lead else x.stacked_like(lead) for x in sides))

    def init(params: optax.Params) -> SoapState:
        (weights, structure), layouts = jax.tree.flatten(params), map(layout_of, views_of(params, _view))
        return _state(jnp.zeros((), jnp.int32), structure, list(map(_first_arrays, layouts, weights)))

    def adam(old: _Leaf, rotated: jax.Array, products: Sides, count: jax.Array) -> tuple[jax.Array, _Leaf]:
        # The first gradient only gives the bases. In its own bases it is diagonal, and Adam would amplify the rounding.
        steps = count if old.bases else optax.safe_increment(count)
        rotated, steps = jnp.where(steps > 0, rotated, 0), jnp.maximum(steps, 1)
        mu, nu = b1 * old.mu + (1 - b1) * rotated, b2 * old.nu + (1 - b2) * rotated**2
        mean, square = optax.tree.bias_correction(mu, b1, steps), optax.tree.bias_correction(nu, b2, steps)
        factors = optax.tree.update_moment(products, old.factors, factor_decay, 1)
        return jnp.where(mean == 0, 0, mean / (jnp.sqrt(square) + eps)), _Leaf(mu, nu, factors, old.bases)

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, SoapState]:
        (arrays, structure), layouts = jax.tree.flatten(grads), list(map(layout_of, views_of(grads, _view)))
        stored = list(zip(*map(jax.tree.leaves, state[1:]), strict=True))
        old = list(map(_Layout.fold, layouts, stored))

        with_bases = [(x.leaf.fold(grad), leaf.bases) for x, grad, leaf in zip(layouts, arrays, old, strict=True)]
        seen = _each_matrix(_rotated_and_squared, layouts, with_bases)
        stepped = [adam(leaf, grad, products, state.count) for leaf, (grad, products) in zip(old, seen, strict=True)]
        changes = _each_matrix(_rotated_back, layouts, [(direction, leaf.bases) for direction, leaf in stepped])
        changes = [layout.leaf.unfold(change) for layout, (change, _) in zip(layouts, changes, strict=True)]

        new = [layout.unfold(leaf) for layout, (_, leaf) in zip(layouts, stepped, strict=True)]
        new = _with_new_bases(layouts, new, state.count, precondition_period)
        return jax.tree.unflatten(structure, changes), _state(optax.safe_increment(state.count), structure, new)

    return optax.chain(
        _by_block(optax.GradientTransformation(init, update), _view),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _by_block(tx: optax.GradientTransformation, viewer: Viewer) -> optax.GradientTransformation:
    """Each block of a fused leaf has factors of its own. The moments keep the leaf's shape, and so its sharding."""

    def stored(state: Any, like: optax.Params) -> Any:
        return state._replace(mu=join(state.mu, like, viewer), nu=join(state.nu, like, viewer))

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, Any]:
        state = state._replace(mu=cut(state.mu, viewer), nu=cut(state.nu, viewer))
        changes, state = tx.update(cut(grads, viewer), state)
        return join(changes, grads, viewer), stored(state, grads)

    return optax.GradientTransformation(lambda params: stored(tx.init(cut(params, viewer)), params), update)


def _first_arrays(layout: _Layout, weights: jax.Array) -> list[jax.Array]:
    zeros = jnp.zeros(layout.leaf.sizes, weights.dtype)
    factors = {side: jnp.zeros(layout.sides[side].sizes, weights.dtype) for side in layout.rotated}
    bases = {side: jnp.broadcast_to(jnp.eye(x.shape[1], dtype=x.dtype), x.shape) for side, x in factors.items()}
    return layout.unfold(_Leaf(zeros, zeros, factors, bases))


def _state(count: jax.Array, structure: jax.tree_util.PyTreeDef, leaves: list[list[jax.Array]]) -> SoapState:
    fields = range(len(SoapState._fields) - 1)
    return SoapState(count, *(jax.tree.unflatten(structure, [arrays[field] for arrays in leaves]) for field in fields))


def _each_matrix(function: Callable[[Any], Any], layouts: list[_Layout], operands: list[Any]) -> list[Any]:
    """Left to itself, the compiler would gather all bases on every device. Leaves with no basis are passed through."""
    chosen = [index for index, layout in enumerate(layouts) if layout.rotated]
    results = spread(function, [operands[x] for x in chosen], [layouts[x].spec for x in chosen], always=True)
    return list((dict(enumerate(operands)) | dict(zip(chosen, results, strict=True))).values())


def _rotate(matrix: jax.Array, bases: Sides) -> jax.Array:
    matrix = matmul(bases[LEFT].T, matrix) if LEFT in bases else matrix
    return matmul(matrix, bases[RIGHT]) if RIGHT in bases else matrix


def _rotate_back(matrix: jax.Array, bases: Sides) -> jax.Array:
    return _rotate(matrix, jax.tree.map(jnp.transpose, bases))


def _rotated_and_squared(operands: tuple[jax.Array, Sides]) -> tuple[jax.Array, Sides]:
    grad, bases = operands
    return _rotate(grad, bases), {
        side: matmul(grad, grad.T) if side == LEFT else matmul(grad.T, grad) for side in bases
    }


def _rotated(operands: tuple[jax.Array, Sides]) -> tuple[jax.Array, None]:
    return _rotate(*operands), None


def _rotated_back(operands: tuple[jax.Array, Sides]) -> tuple[jax.Array, None]:
    return _rotate_back(*operands), None


def _with_new_bases(
    layouts: list[_Layout], stored: list[list[jax.Array]], count: jax.Array, period: int
) -> list[list[jax.Array]]:
    """Exact eigenvectors on the first step, and then one power iteration in each period. Other steps do no work."""

    def first(leaves: list[_Leaf]) -> list[_Leaf]:
        return _decomposed(lambda factor: decompositions.eigh(factor)[1][:, ::-1], layouts, leaves)

    def later(leaves: list[_Leaf]) -> list[_Leaf]:
        moved = _decomposed(decompositions.orthonormalize, layouts, _each_matrix(_before_qr, layouts, leaves))
        means = _each_matrix(_rotated, layouts, [(leaf.mu, leaf.bases) for leaf in moved])
        return [
            _Leaf(mu, new.nu, old.factors, new.bases) for old, new, (mu, _) in zip(leaves, moved, means, strict=True)
        ]

    def on_stored(branch: Callable[[list[_Leaf]], list[_Leaf]]) -> Callable[[Any], Any]:
        return lambda stored: list(map(_Layout.unfold, layouts, branch(list(map(_Layout.fold, layouts, stored)))))

    index = jnp.where(count == 0, 1, 2 * (count % period == 0))
    stored = lax.switch(index, (lambda unchanged: unchanged, on_stored(first), on_stored(later)), stored)
    return stored


def _before_qr(leaf: _Leaf) -> _Leaf:
    """The mean out of its bases, and in place of each factor its product with the basis.

    As in the authors' code, the columns and the second moment are sorted by the eigenvalues' estimates. Otherwise QR
    could hand a direction to a column whose second moment is 0.
    """
    products, nu = {}, leaf.nu
    for side, factor in leaf.factors.items():
        product = matmul(factor / decompositions.size_of(factor), leaf.bases[side])
        order = jnp.argsort(-jnp.sum(leaf.bases[side] * product, axis=0))
        products[side], nu = product[:, order], jnp.take(nu, order, axis=side)
    # Rotating the mean leaves rounding errors in every direction, also where the second moment is exactly 0.
    rounding = jnp.sum((jnp.finfo(nu.dtype).eps * leaf.mu) ** 2)
    return _Leaf(_rotate_back(leaf.mu, leaf.bases), jnp.maximum(nu, rounding), products, None)  # type: ignore[arg-type]


def _decomposed(function: Callable[[jax.Array], jax.Array], layouts: list[_Layout], leaves: list[_Leaf]) -> list[_Leaf]:
    """With the function of each factor as its basis."""
    factors, structure = jax.tree.flatten([leaf.factors for leaf in leaves])
    specs = [layout.spec for layout in layouts for _ in layout.rotated]
    found = jax.tree.unflatten(structure, spread_in_one_loop(function, factors, specs))

    def if_sound(new: jax.Array, old: jax.Array) -> jax.Array:
        # Should a solver fail all the same, a stale basis is better than NaN weights.
        return jnp.where(jnp.all(jnp.isfinite(new), axis=(1, 2), keepdims=True), new, old)

    return [
        leaf._replace(bases=jax.tree.map(if_sound, new, leaf.bases)) for leaf, new in zip(leaves, found, strict=True)
    ]
