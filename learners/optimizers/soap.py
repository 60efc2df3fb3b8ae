"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbases of the running G Gᵀ and Gᵀ G.

For a gradient G, the running means of G Gᵀ and Gᵀ G are the left and the right factor, and the eigenvectors of a factor
are its basis. A step rotates G into the bases, applies Adam there, and rotates the result back.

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
from learners.optimizers.matrix_view import MatrixView, Viewer, cut_into_blocks, join_blocks, plain_matrix, views_of
from learners.optimizers.spread import StackSpec, axes_that_divide, spread, spread_in_one_loop

# A side is named by the axis of the gradient that it rotates.
LEFT = 0
RIGHT = 1
Sides = dict[int, jax.Array]
"""A factor or a basis for each side that is rotated."""


class SoapState(NamedTuple):
    """SOAP's state. A side that is not rotated keeps one number for each matrix in place of its factor and its basis.

    So the state's shapes tell which sides are rotated, and a migration does not keep moments without their basis.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    left_factor: optax.Updates
    right_factor: optax.Updates
    left_basis: optax.Updates
    right_basis: optax.Updates


_Stored = Sequence[jax.Array]
"""One leaf's arrays as they are stored: one from each field of `SoapState` after `count`, in that order."""


class _Folded(NamedTuple):
    """One leaf's arrays as they are computed with: each is folded into a stack of matrices."""

    mu: jax.Array
    nu: jax.Array
    factors: Sides
    bases: Sides


class _Layout(NamedTuple):
    """The views that convert one leaf's arrays between their stored and their folded form."""

    leaf: MatrixView
    """The view of the gradient and of the moments."""
    sides: tuple[MatrixView, ...]
    """For the left and the right side, the view of the factor and of the basis."""

    @property
    def rotated_sides(self) -> list[int]:
        return [side for side in (LEFT, RIGHT) if self.sides[side].rows]

    @property
    def spec(self) -> StackSpec:
        """One way to split the gradient and the factors alike, as close to the factors' own as their sizes allow."""
        factor_views = [self.sides[side] for side in self.rotated_sides]
        stack_axes, row_axes, column_axes = factor_views[0].spec
        row_counts = [view.sizes[1] for view in (self.leaf, *factor_views)]
        mesh = jax.sharding.get_abstract_mesh()
        return stack_axes, axes_that_divide(mesh, row_axes + column_axes, math.gcd(*row_counts)), ()

    def fold(self, stored: _Stored) -> _Folded:
        mu, nu, left_factor, right_factor, left_basis, right_basis = stored
        factors = self._fold_sides(left_factor, right_factor)
        bases = self._fold_sides(left_basis, right_basis)
        return _Folded(self.leaf.fold(mu), self.leaf.fold(nu), factors, bases)

    def unfold(self, folded: _Folded) -> _Stored:
        factors = self._unfold_sides(folded.factors, folded.mu.dtype)
        bases = self._unfold_sides(folded.bases, folded.mu.dtype)
        return [self.leaf.unfold(folded.mu), self.leaf.unfold(folded.nu), *factors, *bases]

    def _fold_sides(self, left: jax.Array, right: jax.Array) -> Sides:
        arrays = {LEFT: left, RIGHT: right}
        return {side: self.sides[side].fold(arrays[side]) for side in self.rotated_sides}

    def _unfold_sides(self, arrays: Sides, dtype: jnp.dtype) -> list[jax.Array]:
        """Returns the left and the right array, with zeros as the placeholder for a side that is not rotated."""
        return [
            view.unfold(arrays[side]) if side in arrays else jnp.zeros(view.shape, dtype)
            for side, view in enumerate(self.sides)
        ]


def _layout_of(view: MatrixView, max_factor_size: int) -> _Layout:
    """Decides which sides of a leaf are rotated, and returns the views of its arrays."""
    _, rows, columns = view.sizes
    is_empty = 0 in view.sizes
    sides = []
    for size in (rows, columns):
        is_rotated = size <= max_factor_size and not is_empty
        sides.append(view.factor_view(size if is_rotated else None))

    # A matrix must meet its own factors, so all arrays are folded in one order: that of the first rotated side.
    leader = next((side for side in sides if side.rows), view)
    sides = [side if side is leader else side.stacked_like(leader) for side in sides]
    return _Layout(view.stacked_like(leader), tuple(sides))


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
    """Returns SOAP with decoupled weight decay, with the matrices spread over the devices.

    Args:
        learning_rate: the factor on the update.
        b1: the decay of Adam's first moment.
        b2: the decay of Adam's second moment.
        factor_decay: the decay of the running G Gᵀ and Gᵀ G.
        eps: is added to the root of the second moment.
        weight_decay: the strength of the weight decay.
        weight_decay_mask: picks the leaves that decay. With None, all do.
        precondition_period: the number of steps between refreshes of the bases.
        max_factor_size: a side of a matrix that is longer than this is not rotated.
        muon_weight_dimension_numbers: the axes of each leaf's rows and columns. Only the plan reads it.
        stack_axis: the axis that numbers a leaf's matrices. Only the plan reads it.
        split: the blocks of fused leaves. Only the plan reads it.
        _view: how to read each leaf as matrices. The plan makes it from the three arguments above.
    """

    def layouts_of(tree: optax.Params) -> list[_Layout]:
        return [_layout_of(view, max_factor_size) for view in views_of(tree, _view)]

    def init(params: optax.Params) -> SoapState:
        leaves, structure = jax.tree.flatten(params)
        stored = [_initial_arrays(layout, param) for layout, param in zip(layouts_of(params), leaves, strict=True)]
        return _to_state(jnp.zeros((), jnp.int32), structure, stored)

    def adam(old: _Folded, rotated_grad: jax.Array, grams: Sides, count: jax.Array) -> tuple[jax.Array, _Folded]:
        """Returns Adam's update in the bases, and the leaf's arrays with new moments and factors."""
        # The first gradient only gives the bases, and Adam starts a step later. In its own bases that gradient is
        # diagonal, and Adam would amplify the rounding errors off the diagonal.
        adam_count = count if old.bases else optax.safe_increment(count)
        rotated_grad = jnp.where(adam_count > 0, rotated_grad, 0)
        adam_count = jnp.maximum(adam_count, 1)  # at 0, the bias correction would divide by 0

        mu = b1 * old.mu + (1 - b1) * rotated_grad
        nu = b2 * old.nu + (1 - b2) * rotated_grad**2
        mean = optax.tree.bias_correction(mu, b1, adam_count)
        mean_square = optax.tree.bias_correction(nu, b2, adam_count)
        factors = optax.tree.update_moment(grams, old.factors, factor_decay, 1)
        rotated_update = jnp.where(mean == 0, 0, mean / (jnp.sqrt(mean_square) + eps))  # no 0 / 0 if `eps` is 0
        return rotated_update, _Folded(mu, nu, factors, old.bases)

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, SoapState]:
        grad_leaves, structure = jax.tree.flatten(grads)
        layouts = layouts_of(grads)
        old_leaves = _fold_all(layouts, _from_state(state))

        grads_and_bases = []
        for layout, grad, old in zip(layouts, grad_leaves, old_leaves, strict=True):
            grads_and_bases.append((layout.leaf.fold(grad), old.bases))
        rotated_grads_and_grams = _map_matrices(_rotate_and_take_grams, layouts, grads_and_bases)

        new_leaves = []
        rotated_updates_and_bases = []
        for old, (rotated_grad, grams) in zip(old_leaves, rotated_grads_and_grams, strict=True):
            rotated_update, new = adam(old, rotated_grad, grams, state.count)
            new_leaves.append(new)
            rotated_updates_and_bases.append((rotated_update, new.bases))

        rotated_back = _map_matrices(_rotate_pair_back, layouts, rotated_updates_and_bases)
        updates = [layout.leaf.unfold(stack) for layout, (stack, _) in zip(layouts, rotated_back, strict=True)]

        stored = _refresh_bases(layouts, _unfold_all(layouts, new_leaves), state.count, precondition_period)
        return jax.tree.unflatten(structure, updates), _to_state(optax.safe_increment(state.count), structure, stored)

    return optax.chain(
        _by_block(optax.GradientTransformation(init, update), _view),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _by_block(tx: optax.GradientTransformation, viewer: Viewer) -> optax.GradientTransformation:
    """Wraps SOAP so that each block of a fused leaf has factors of its own.

    The moments are stored joined, so that they keep the leaf's shape, and thus its sharding.
    """

    def join_moments(state: Any, like: optax.Params) -> Any:
        return state._replace(mu=join_blocks(state.mu, like, viewer), nu=join_blocks(state.nu, like, viewer))

    def init(params: optax.Params) -> Any:
        state = tx.init(cut_into_blocks(params, viewer))
        return join_moments(state, params)

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, Any]:
        state = state._replace(mu=cut_into_blocks(state.mu, viewer), nu=cut_into_blocks(state.nu, viewer))
        updates, state = tx.update(cut_into_blocks(grads, viewer), state)
        return join_blocks(updates, grads, viewer), join_moments(state, grads)

    return optax.GradientTransformation(init, update)


def _initial_arrays(layout: _Layout, param: jax.Array) -> _Stored:
    """Returns zeros for a leaf's moments and factors, and the identity for its bases."""
    zeros = jnp.zeros(layout.leaf.sizes, param.dtype)
    factors = {side: jnp.zeros(layout.sides[side].sizes, param.dtype) for side in layout.rotated_sides}
    bases = {}
    for side, factor in factors.items():
        identity = jnp.eye(factor.shape[1], dtype=factor.dtype)
        bases[side] = jnp.broadcast_to(identity, factor.shape)
    return layout.unfold(_Folded(zeros, zeros, factors, bases))


def _from_state(state: SoapState) -> list[_Stored]:
    """Regroups the state's arrays by leaf."""
    arrays_by_field = [jax.tree.leaves(tree) for tree in state[1:]]
    return list(zip(*arrays_by_field, strict=True))


def _to_state(count: jax.Array, structure: jax.tree_util.PyTreeDef, stored: list[_Stored]) -> SoapState:
    """Regroups the leaves' arrays by field. It is the reverse of `_from_state`."""
    trees = []
    for field_index in range(len(SoapState._fields) - 1):
        trees.append(jax.tree.unflatten(structure, [arrays[field_index] for arrays in stored]))
    return SoapState(count, *trees)


def _fold_all(layouts: list[_Layout], stored: list[_Stored]) -> list[_Folded]:
    return [layout.fold(arrays) for layout, arrays in zip(layouts, stored, strict=True)]


def _unfold_all(layouts: list[_Layout], leaves: list[_Folded]) -> list[_Stored]:
    return [layout.unfold(leaf) for layout, leaf in zip(layouts, leaves, strict=True)]


def _map_matrices(function: Callable[[Any], Any], layouts: list[_Layout], operands: list[Any]) -> list[Any]:
    """Applies a function to each matrix of each leaf's operand. The operand of a leaf without a basis is kept as it is.

    The work is always spread, since the compiler, left to itself, would gather all bases on every device. Where the
    function returns None, the result has the operand's array, which then need not be sent back.
    """
    indices = [index for index, layout in enumerate(layouts) if layout.rotated_sides]
    stacks = [operands[index] for index in indices]
    specs = [layouts[index].spec for index in indices]
    results = list(operands)
    for index, result in zip(indices, spread(function, stacks, specs, always=True), strict=True):
        results[index] = result
    return results


def _rotate(matrix: jax.Array, bases: Sides) -> jax.Array:
    """Expresses a matrix in the bases."""
    if LEFT in bases:
        matrix = matmul(bases[LEFT].T, matrix)
    if RIGHT in bases:
        matrix = matmul(matrix, bases[RIGHT])
    return matrix


def _rotate_back(matrix: jax.Array, bases: Sides) -> jax.Array:
    return _rotate(matrix, jax.tree.map(jnp.transpose, bases))


def _rotate_and_take_grams(pair: tuple[jax.Array, Sides]) -> tuple[jax.Array, Sides]:
    """Returns the gradient G in its bases, and G Gᵀ or Gᵀ G for each rotated side."""
    grad, bases = pair
    rotated_grad = _rotate(grad, bases)
    grams = {side: matmul(grad, grad.T) if side == LEFT else matmul(grad.T, grad) for side in bases}
    return rotated_grad, grams


def _rotate_pair(pair: tuple[jax.Array, Sides]) -> tuple[jax.Array, None]:
    matrix, bases = pair
    return _rotate(matrix, bases), None


def _rotate_pair_back(pair: tuple[jax.Array, Sides]) -> tuple[jax.Array, None]:
    matrix, bases = pair
    return _rotate_back(matrix, bases), None


def _refresh_bases(layouts: list[_Layout], stored: list[_Stored], count: jax.Array, period: int) -> list[_Stored]:
    """Computes exact eigenvectors on the first step, and then does one power iteration in each period.

    The arrays are folded only inside the branches, so that the other steps do no work.
    """

    def keep_bases(stored: list[_Stored]) -> list[_Stored]:
        return stored

    def first_bases(stored: list[_Stored]) -> list[_Stored]:
        leaves = _with_bases_from(_eigenvectors_largest_first, layouts, _fold_all(layouts, stored))
        return _unfold_all(layouts, leaves)

    def next_bases(stored: list[_Stored]) -> list[_Stored]:
        leaves = _power_iteration(layouts, _fold_all(layouts, stored))
        return _unfold_all(layouts, leaves)

    is_first = count == 0
    is_due = count % period == 0
    branch_index = jnp.where(is_first, 1, 2 * is_due)  # after the first step: 2 if it is due, and else 0
    refreshed: list[_Stored] = lax.switch(branch_index, (keep_bases, first_bases, next_bases), stored)
    return refreshed


def _eigenvectors_largest_first(factor: jax.Array) -> jax.Array:
    _, vectors = decompositions.eigh(factor)
    return vectors[:, ::-1]


def _power_iteration(layouts: list[_Layout], leaves: list[_Folded]) -> list[_Folded]:
    """Replaces each basis by the Q of `factor @ basis`, and carries the first moment over into the new bases."""
    prepared = _map_matrices(_prepare_for_qr, layouts, leaves)
    rebased = _with_bases_from(decompositions.orthonormalize, layouts, prepared)
    rotated_means = _map_matrices(_rotate_pair, layouts, [(leaf.mu, leaf.bases) for leaf in rebased])

    results = []
    for old, new, (mu, _) in zip(leaves, rebased, rotated_means, strict=True):
        results.append(_Folded(mu, new.nu, old.factors, new.bases))
    return results


def _prepare_for_qr(leaf: _Folded) -> _Folded:
    """Rotates one matrix's first moment out of its bases, and replaces each factor by its product with the basis.

    As in the authors' code, the products' columns and the second moment are sorted by the estimated eigenvalues.
    Otherwise QR could hand a direction to a column whose second moment is 0.
    """
    products = {}
    nu = leaf.nu
    for side, factor in leaf.factors.items():
        basis = leaf.bases[side]
        product = matmul(factor / decompositions.largest_magnitude(factor), basis)
        eigenvalue_estimates = jnp.sum(basis * product, axis=0)
        largest_first = jnp.argsort(-eigenvalue_estimates)
        products[side] = product[:, largest_first]
        nu = jnp.take(nu, largest_first, axis=side)

    # Rotating the first moment leaves rounding errors in every direction, also where the second moment is exactly 0.
    # Adam would turn those into huge steps, so the second moment is raised to their square.
    squared_error = jnp.sum((jnp.finfo(nu.dtype).eps * leaf.mu) ** 2)
    mu = _rotate_back(leaf.mu, leaf.bases)
    return _Folded(mu, jnp.maximum(nu, squared_error), products, bases=None)  # type: ignore[arg-type]


def _with_bases_from(
    decompose: Callable[[jax.Array], jax.Array], layouts: list[_Layout], leaves: list[_Folded]
) -> list[_Folded]:
    """Replaces each basis by `decompose(factor)`."""
    factors, structure = jax.tree.flatten([leaf.factors for leaf in leaves])
    specs = [layout.spec for layout in layouts for _ in layout.rotated_sides]
    bases_by_leaf = jax.tree.unflatten(structure, spread_in_one_loop(decompose, factors, specs))

    def new_if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
        # Should a solver fail all the same, a stale basis is better than NaN weights.
        is_finite = jnp.all(jnp.isfinite(new), axis=(1, 2), keepdims=True)
        return jnp.where(is_finite, new, old)

    return [
        leaf._replace(bases=jax.tree.map(new_if_finite, bases, leaf.bases))
        for leaf, bases in zip(leaves, bases_by_leaf, strict=True)
    ]
