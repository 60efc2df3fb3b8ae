"""Muon (Jordan et al. 2024) and NorMuon (Li et al. 2025): momentum, orthogonalised by Newton-Schulz iterations.

Each iteration moves the singular values towards 1: X becomes (a + b XXᵀ + c (XXᵀ)²) X. The plan turns the arguments
`muon_weight_dimension_numbers`, `stack_axis` and `split` into `_view`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from learners.optimizers.matrix_view import MatrixView, Viewer, cut, join, plain_matrix, views_of
from learners.optimizers.spread import StackSpec, spread

Coefficients = str | Sequence[float] | Sequence[Sequence[float]]
Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]

_NAMED: dict[str, Coefficients] = {
    "standard": (3.4445, -4.775, 2.0315),  # Jordan et al. 2024
    "dion": (  # as in optax
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
# Amsel, Persson, Musco and Gower 2025 (arXiv 2505.16932), for singular values from 0.001 to 1.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_CLASSIC = (1.875, -1.25, 0.375)
_MARGIN = 1.01
"""The authors' room for rounding: a singular value just past a polynomial's range would grow without bound."""


def coefficients(given: Coefficients, steps: int) -> np.ndarray:
    """One row (a, b, c) for each iteration."""
    if given == "polar_express":
        with_margin = np.array(_POLAR_EXPRESS) / _MARGIN ** np.array([1, 3, 5])
        with_margin[0] /= _MARGIN ** np.array([1, 3, 5])  # and once more for the matrix's norm
        return np.array([*with_margin, *[_CLASSIC] * steps][:steps])
    if isinstance(given, str) and given not in _NAMED:
        raise ValueError(f"`ns_coeffs` is a list or one of {', '.join(_NAMED)} and polar_express, not '{given}'")
    table = np.array(_NAMED[given] if isinstance(given, str) else given, float)
    if table.ndim not in (1, 2) or table.shape[-1] != 3:
        raise ValueError(f"`ns_coeffs` takes three numbers, or three for each iteration, not the shape {table.shape}")
    if table.ndim == 2 and len(table) > steps:
        raise ValueError(f"`ns_coeffs` lists {len(table)} iterations. Set `ns_steps` to that")
    return np.tile(table, (steps, 1)) if table.ndim == 1 else table


def orthogonalize(
    matrix: jax.Array, table: np.ndarray, preconditioning: Preconditioning, eps: float, gram: bool | None
) -> jax.Array:
    """With `gram=None`, the Gram form is used where products keep all of float32's digits."""
    x, table = (
        _as_wide(functools.partial(_scaled, preconditioning=preconditioning, eps=eps), matrix),
        table.astype(matrix.dtype),
    )
    plain = functools.partial(_plain_form, table=table)
    on_gram = functools.partial(_as_wide, functools.partial(_gram_form, table=table))
    # Accelerators round the factors of a product to 8 or 11 bits, unless they are told not to.
    is_exact = x.dtype == jnp.float64 or jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    if gram is False or max(x.shape) <= 1.5 * min(x.shape):  # up to there, the Gram form takes more operations
        return plain(x)
    return on_gram(x) if gram or is_exact else lax.platform_dependent(x, cpu=on_gram, default=plain)


def _as_wide(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return function(x.T).T if x.shape[0] > x.shape[1] else function(x)


def _scaled(x: jax.Array, preconditioning: Preconditioning, eps: float) -> jax.Array:
    """So that no singular value exceeds 1."""
    match preconditioning:
        case "frobenius" | "spectral":
            return x / (jnp.linalg.norm(x, "fro" if preconditioning == "frobenius" else 2) + eps)
        case "aol":
            return x * lax.rsqrt(jnp.maximum(jnp.abs(x @ x.T).sum(axis=1, keepdims=True), 1e-8))
        case "schatten":
            return x * lax.rsqrt(jnp.maximum(jnp.linalg.norm(x @ x.T), 1e-8))
    raise ValueError(f"`preconditioning` is one of {', '.join(get_args(Preconditioning))}, not '{preconditioning}'")


def _plain_form(x: jax.Array, table: np.ndarray) -> jax.Array:
    # Were the loop to carry a transpose, a GPU's compiler would keep transposed copies of the weights and the momentum.
    is_tall = x.shape[0] > x.shape[1]

    def iteration(x: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        a, b, c = row
        square = x.T @ x if is_tall else _product(x, x)
        factor = b * square + c * _product(square, square)
        return a * x + (x @ factor if is_tall else factor @ x), None

    return lax.scan(iteration, x, jnp.asarray(table))[0]


def _gram_form(x: jax.Array, table: np.ndarray) -> jax.Array:
    """Iterates on the small matrix XXᵀ, and multiplies X by the result (Zhang, Amsel, Chen and Dao 2026).

    Rounding gives XXᵀ small negative eigenvalues, which each iteration enlarges. So it is computed anew from X after
    two iterations, and then after every three.
    """

    def polynomial(row: np.ndarray, square: jax.Array) -> jax.Array:
        a, b, c = row.tolist()
        result: jax.Array = a * jnp.eye(len(x), dtype=x.dtype) + b * square + c * _product(square, square)
        return result

    for rows in np.split(table, range(2, len(table), 3)):
        square = _product(x, x)
        total = factor = polynomial(rows[0], square)
        for row in rows[1:]:
            square = _product(_product(factor, square), factor)
            factor = polynomial(row, square)
            total = _product(factor, total)
        x = total @ x
    return x


def _bfloat16_form(x: jax.Array, table: np.ndarray) -> jax.Array:
    """Iterates on matrices that are computed in float32, and then rounded once to bfloat16.

    X becomes a (I + b/a XXᵀ + c/a (XXᵀ)²) X, which saves the pass over X that a sum would take. With `a` outside, the
    diagonal lies just below 1, where rounding is finest. With `a` inside, its error can make Polar Express diverge.
    """
    is_tall = x.shape[0] > x.shape[1]
    matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def iterate(x: jax.Array, storage: DTypeLike) -> jax.Array:
        def rounded(matrix: jax.Array) -> jax.Array:
            # XLA may skip a conversion for one of two uses, and the errors of the terms would then not cancel.
            return lax.reduce_precision(matrix.astype(storage), exponent_bits=8, mantissa_bits=7)

        identity = jnp.eye(min(x.shape), dtype=jnp.float32)
        x = rounded(x)
        # Not a `scan`: a product cannot overwrite its operand, so a loop would have to copy X.
        for a, b, c in table.tolist():
            square = rounded(matmul(x.T, x) if is_tall else matmul(x, x.T))
            factor = rounded(identity + b / a * square.astype(jnp.float32) + c / a * matmul(square, square.T))
            product = matmul(x, factor) if is_tall else matmul(factor, x)
            x = rounded(a * product)
        return x.astype(jnp.bfloat16)

    # For some layouts, XLA's CPU runtime has no float32 product of bfloat16 factors.
    in_float32 = functools.partial(iterate, storage=jnp.float32)
    in_bfloat16 = functools.partial(iterate, storage=jnp.bfloat16)
    result: jax.Array = lax.platform_dependent(x, cpu=in_float32, default=in_bfloat16)
    return result


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """a bᵀ, which a CPU computes faster than a product with a transposed copy."""
    return jnp.einsum("ik,jk->ij", a, b)


def _orthogonalize_in_bfloat16(
    stacks: list[jax.Array], specs: list[StackSpec], table: np.ndarray, preconditioning: Preconditioning, eps: float
) -> list[jax.Array]:
    """Orthogonalises each matrix of these stacks. The results have the stacks' types."""
    scale = functools.partial(_as_wide, functools.partial(_scaled, preconditioning=preconditioning, eps=eps))
    iterate = functools.partial(_bfloat16_form, table=table)
    if preconditioning != "frobenius":  # these multiply whole matrices, which must arrive with all their digits
        return spread(lambda matrix: iterate(scale(matrix)), stacks, specs)

    # Scaled where they lie, the matrices can be rounded before they travel.
    rounded = [jax.vmap(scale)(stack).astype(jnp.bfloat16) for stack in stacks]
    results = spread(iterate, rounded, specs)
    return [result.astype(stack.dtype) for result, stack in zip(results, stacks, strict=True)]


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
    ns_dtype: DTypeLike = "float32",
    muon_weight_dimension_numbers: Any = None,
    stack_axis: int | None = None,
    split: Any = None,
    _view: Viewer = plain_matrix,
) -> optax.GradientTransformation:
    """`optax.contrib.muon` on exactly the leaves it is given, with the matrices spread over the devices.

    `ns_dtype` is the type of the iteration: bfloat16, or float32, under which float64 weights iterate in float64.
    """
    table = coefficients(ns_coeffs, ns_steps)
    in_bfloat16 = jnp.dtype(ns_dtype) == jnp.bfloat16
    if in_bfloat16 and gram:
        raise ValueError("the Gram form can be wholly wrong in bfloat16. Leave out `gram` or `ns_dtype`")
    if in_bfloat16 and not table[:, 0].all():
        raise ValueError("in bfloat16, no iteration's first coefficient may be 0. Change `ns_coeffs` or `ns_dtype`")

    def rescale(matrix: jax.Array, result: jax.Array) -> jax.Array:
        if adaptive:
            result *= jnp.sum(matrix * result)
        rows, columns = matrix.shape
        if consistent_rms is None:
            return math.sqrt(max(1, columns / rows)) * result
        return consistent_rms * math.sqrt(max(rows, columns)) * result

    def direction_of(matrix: jax.Array) -> jax.Array:
        return rescale(matrix, orthogonalize(matrix, table, preconditioning, eps, gram))

    def directions_of(stacks: list[jax.Array], specs: list[StackSpec]) -> list[jax.Array]:
        if not in_bfloat16:
            return spread(direction_of, stacks, specs)
        # Rescaled only once they are back, the results travel in bfloat16 and are not rounded again.
        results = _orthogonalize_in_bfloat16(stacks, specs, table, preconditioning, eps)
        return list(map(jax.vmap(rescale), stacks, results))

    def init(params: optax.Params) -> MuonState:
        views_of(params, _view)  # refuses a leaf that is no matrix
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params, dtype=mu_dtype))

    def update(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[optax.Updates, MuonState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta, 1)
        direction = optax.tree.bias_correction(mu, beta, optax.safe_increment(count) if nesterov else count)
        if nesterov:
            direction = optax.tree.update_moment(optax.tree.bias_correction(grads, beta, count), direction, beta, 1)

        blocks = cut(direction, _view)
        (leaves, structure), views = jax.tree.flatten(blocks), views_of(blocks, _view)
        stacks = directions_of(list(map(MatrixView.fold, views, leaves)), [view.spec for view in views])
        updates = join(jax.tree.unflatten(structure, map(MatrixView.unfold, views, stacks)), grads, _view)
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
    """Muon with a second moment for each output neuron (arXiv 2510.05491).

    A matrix's update keeps the norm of Muon's. With `consistent_rms` it has that root mean square, as in the paper.
    """

    def init(params: optax.Params) -> NeuronState:
        def zeros(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            return jnp.zeros(_view(path, leaf).of_columns().shape, leaf.dtype)

        return NeuronState(jax.tree.map_with_path(zeros, cut(params, _view)))

    def normalize(view: MatrixView, update: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
        update, neurons = view.matrices(update), view.of_columns()
        squares = jnp.mean(update**2, axis=-2, keepdims=True)
        nu = b2 * neurons.matrices(nu) + (1 - b2) * squares
        factors = 1 / (jnp.sqrt(nu) + eps)
        wanted = jnp.mean(squares, axis=-1, keepdims=True) if consistent_rms is None else consistent_rms**2
        found = jnp.mean(squares * factors * factors, axis=-1, keepdims=True)
        update = update * factors * jnp.sqrt(wanted / jnp.maximum(found, 1e-20))
        return view.from_matrices(update), neurons.from_matrices(nu)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, NeuronState]:
        blocks = cut(updates, _view)
        leaves, structure = jax.tree.flatten(blocks)
        pairs = list(map(normalize, views_of(blocks, _view), leaves, jax.tree.leaves(state.nu)))
        blocks, nu = (jax.tree.unflatten(structure, [pair[index] for pair in pairs]) for index in range(2))
        return join(blocks, updates, _view), NeuronState(nu)

    shared: dict[str, Any] = {
        "nesterov": nesterov,
        "preconditioning": preconditioning,
        "gram": gram,
        "ns_dtype": ns_dtype,
        "_view": _view,
    }
    return optax.chain(
        muon(-1.0, ns_coeffs, ns_steps, beta, eps, mu_dtype=mu_dtype, **shared),  # at a rate of -1, the bare direction
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
