"""Orthogonalises a matrix by Newton-Schulz iterations, which need only matrix products.

The matrix X is first scaled so that no singular value exceeds 1. Each iteration then replaces X by
(a + b XXᵀ + c (XXᵀ)²) X, which keeps the singular vectors and moves the singular values towards 1. A `table` has one
row of coefficients (a, b, c) for each iteration.

The iteration has three forms: a plain one, one on the small Gram matrix XXᵀ, and one for bfloat16.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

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
"""Polar Express's room for rounding: a singular value just past a polynomial's range would grow without bound."""


def coefficients(ns_coeffs: Coefficients, steps: int) -> np.ndarray:
    """Returns the table for a name, for one row (a, b, c) that is repeated `steps` times, or for a list of rows."""
    if ns_coeffs == "polar_express":
        return _polar_express(steps)
    if isinstance(ns_coeffs, str):
        if ns_coeffs not in _NAMED:
            names = ", ".join(_NAMED)
            raise ValueError(f"`ns_coeffs` is a list or one of {names} and polar_express, not '{ns_coeffs}'")
        ns_coeffs = _NAMED[ns_coeffs]

    table = np.array(ns_coeffs, float)
    if table.ndim not in (1, 2) or table.shape[-1] != 3:
        raise ValueError(f"`ns_coeffs` takes three numbers, or three for each iteration, not the shape {table.shape}")
    if table.ndim == 1:
        return np.tile(table, (steps, 1))
    if len(table) > steps:
        raise ValueError(f"`ns_coeffs` lists {len(table)} iterations. Set `ns_steps` to that")
    return table


def _polar_express(steps: int) -> np.ndarray:
    """Returns the first rows of Polar Express, followed by the classic polynomial if more steps are asked for."""
    # Dividing a, b and c by these powers evaluates the polynomial at X / margin.
    margin_powers = _MARGIN ** np.array([1, 3, 5])
    table = np.array(_POLAR_EXPRESS) / margin_powers
    table[0] /= margin_powers  # once more, for rounding in the norm by which the matrix was scaled
    rows = list(table) + [_CLASSIC] * steps
    return np.array(rows[:steps])


def orthogonalize(
    matrix: jax.Array, table: np.ndarray, preconditioning: Preconditioning, eps: float, gram: bool | None
) -> jax.Array:
    """Orthogonalises one matrix in its own type.

    `gram` says whether an oblong matrix takes the Gram form. With None, it does where products keep all of float32's
    digits.
    """
    matrix = _normalize(matrix, preconditioning, eps)
    table = table.astype(matrix.dtype)

    def plain_form(matrix: jax.Array) -> jax.Array:
        return _plain_form(matrix, table)

    def gram_form(matrix: jax.Array) -> jax.Array:
        return _apply_to_wide(lambda wide: _gram_form(wide, table), matrix)

    is_nearly_square = max(matrix.shape) <= 1.5 * min(matrix.shape)  # then the Gram form takes more operations
    if gram is False or is_nearly_square:
        return plain_form(matrix)

    # Accelerators round the factors of a product to 8 or 11 bits, unless they are told not to.
    precision = jax.config.values["jax_default_matmul_precision"]
    has_exact_products = matrix.dtype == jnp.float64 or precision in ("highest", "float32")
    if gram or has_exact_products:
        return gram_form(matrix)
    result: jax.Array = lax.platform_dependent(matrix, cpu=gram_form, default=plain_form)
    return result


def orthogonalize_in_bfloat16(
    stacks: list[jax.Array], specs: list[StackSpec], table: np.ndarray, preconditioning: Preconditioning, eps: float
) -> list[jax.Array]:
    """Orthogonalises each matrix in bfloat16, spread over the devices. The results keep the stacks' types."""
    normalize = functools.partial(_normalize, preconditioning=preconditioning, eps=eps)
    iterate = functools.partial(_bfloat16_form, table=table)
    if preconditioning != "frobenius":
        # The other norms multiply whole matrices, which must arrive on their device with all their digits.
        return spread(lambda matrix: iterate(normalize(matrix)), stacks, specs)

    # The Frobenius norm can be taken where a matrix lies. So it is rounded first, and travels in half the bytes.
    rounded = [jax.vmap(normalize)(stack).astype(jnp.bfloat16) for stack in stacks]
    results = spread(iterate, rounded, specs)
    return [result.astype(stack.dtype) for result, stack in zip(results, stacks, strict=True)]


def _apply_to_wide(function: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> jax.Array:
    """Applies a function to a matrix, transposed if it is tall, so that XXᵀ is the smaller of its two Gram matrices."""
    rows, columns = matrix.shape
    return function(matrix.T).T if rows > columns else function(matrix)


def _normalize(matrix: jax.Array, preconditioning: Preconditioning, eps: float) -> jax.Array:
    """Scales a matrix so that no singular value exceeds 1."""

    def normalize_wide(wide: jax.Array) -> jax.Array:
        match preconditioning:
            case "frobenius":
                return wide / (jnp.linalg.norm(wide, "fro") + eps)
            case "spectral":
                return wide / (jnp.linalg.norm(wide, 2) + eps)
            case "aol":
                row_sums = jnp.abs(wide @ wide.T).sum(axis=1, keepdims=True)
                return wide * lax.rsqrt(jnp.maximum(row_sums, 1e-8))
            case "schatten":
                return wide * lax.rsqrt(jnp.maximum(jnp.linalg.norm(wide @ wide.T), 1e-8))
        names = ", ".join(get_args(Preconditioning))
        raise ValueError(f"`preconditioning` is one of {names}, not '{preconditioning}'")

    return _apply_to_wide(normalize_wide, matrix)


def _plain_form(matrix: jax.Array, table: np.ndarray) -> jax.Array:
    """Iterates on the matrix itself."""
    # A tall matrix is multiplied from the right, and not transposed. If the loop carried a transpose, a GPU's compiler
    # would keep transposed copies of the weights and the momentum.
    is_tall = matrix.shape[0] > matrix.shape[1]

    def iteration(matrix: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        a, b, c = row
        gram = matrix.T @ matrix if is_tall else _times_transpose(matrix, matrix)
        factor = b * gram + c * _times_transpose(gram, gram)
        product = matrix @ factor if is_tall else factor @ matrix
        return a * matrix + product, None

    result, _ = lax.scan(iteration, matrix, jnp.asarray(table))
    return result


def _gram_form(matrix: jax.Array, table: np.ndarray) -> jax.Array:
    """Iterates on the small matrix XXᵀ of a wide X, and multiplies X by the result (Zhang, Amsel, Chen and Dao 2026).

    Rounding gives XXᵀ small negative eigenvalues, which each iteration enlarges. So XXᵀ is computed anew from X after
    two iterations, and then after every three.
    """

    def polynomial(row: np.ndarray, gram: jax.Array) -> jax.Array:
        a, b, c = row.tolist()
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        result: jax.Array = a * identity + b * gram + c * _times_transpose(gram, gram)
        return result

    # `gram`, `factor` and `total_factor` are all symmetric, so the transposes in their products change nothing.
    restarts = range(2, len(table), 3)
    for rows in np.split(table, restarts):
        gram = _times_transpose(matrix, matrix)
        factor = polynomial(rows[0], gram)
        total_factor = factor
        for row in rows[1:]:
            gram = _times_transpose(_times_transpose(factor, gram), factor)  # that of `total_factor @ matrix`
            factor = polynomial(row, gram)
            total_factor = _times_transpose(factor, total_factor)
        matrix = total_factor @ matrix
    return matrix


def _bfloat16_form(matrix: jax.Array, table: np.ndarray) -> jax.Array:
    """Iterates on matrices that are computed in float32, and then rounded once to bfloat16.

    X becomes a (I + b/a XXᵀ + c/a (XXᵀ)²) X, which saves the pass over X that a sum would take. With `a` outside, the
    diagonal lies just below 1, where rounding is finest. With `a` inside, its error can make Polar Express diverge.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def iterate(matrix: jax.Array, storage_dtype: DTypeLike) -> jax.Array:
        def rounded(array: jax.Array) -> jax.Array:
            # XLA may skip a mere conversion for one of two uses, and the errors of the terms would then not cancel.
            return lax.reduce_precision(array.astype(storage_dtype), exponent_bits=8, mantissa_bits=7)

        identity = jnp.eye(min(matrix.shape), dtype=jnp.float32)
        matrix = rounded(matrix)
        # Not a `scan`: a product cannot overwrite its operand, so a loop would have to copy X.
        for a, b, c in table.tolist():
            gram = rounded(matmul(matrix.T, matrix) if is_tall else matmul(matrix, matrix.T))
            factor = rounded(identity + b / a * gram.astype(jnp.float32) + c / a * matmul(gram, gram.T))
            product = matmul(matrix, factor) if is_tall else matmul(factor, matrix)
            matrix = rounded(a * product)
        return matrix.astype(jnp.bfloat16)

    # For some layouts, XLA's CPU runtime has no float32 product of bfloat16 factors. So a CPU keeps the rounded
    # numbers in float32.
    in_float32 = functools.partial(iterate, storage_dtype=jnp.float32)
    in_bfloat16 = functools.partial(iterate, storage_dtype=jnp.bfloat16)
    result: jax.Array = lax.platform_dependent(matrix, cpu=in_float32, default=in_bfloat16)
    return result


def _times_transpose(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left @ right.T`, in a form that a CPU computes faster than a product with a transposed copy."""
    return jnp.einsum("ik,jk->ij", left, right)
