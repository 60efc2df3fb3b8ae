"""Work that depends on a condition, in the form that costs least where it runs.

An accelerator fuses selects into the work, but stops at a branch until its host has read the condition. So cheap work
is always done there, and then selected. A CPU computes one result at a time, and would copy arrays to select from them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from learners.core.arrays import placing, varying
from learners.core.arrays.numerics import Condition
from learners.core.jaxprs import analysis
from learners.core.plan import PyTree

T = TypeVar("T")
_Work = Callable[[list[jax.Array], Any], Any]
"""A function of the arrays that it had closed over, and of its operand."""

_LARGE_BYTES = 2**24  # a few passes over these take an accelerator about as long as a wait for its host


def is_large(tree: PyTree) -> bool:
    """Whether work on these arrays is worth a branch."""
    return sum(np.size(array) * jnp.result_type(array).itemsize for array in jax.tree.leaves(tree)) > _LARGE_BYTES


def when(condition: Condition, function: Callable[[T], T], operand: T, *, is_costly: bool = False) -> T:
    """`function(operand) if condition else operand`.

    On an accelerator the function runs either way, unless it `is_costly`, has effects or takes offloaded arrays.
    """
    if isinstance(condition, bool):
        return function(operand) if condition else operand
    (function,), operand = _typed_alike(condition, [function], operand)
    work, closure, has_effects = analysis.convert_closure(jax.jit(function), operand)
    if has_effects:
        return branch(condition, functools.partial(work, closure), operand)
    is_costly = is_costly or any(map(placing.is_offloaded, jax.tree.leaves(operand)))

    arguments = jax.lax.stop_gradient((condition, closure, operand))
    skipping = functools.partial(_skip_unless, work)
    selecting = functools.partial(_select, work)
    result: T = jax.lax.platform_dependent(*arguments, cpu=skipping, default=skipping if is_costly else selecting)
    return _with_derivative(work, result, condition, closure, operand)


def branch(condition: Condition, function: Callable[[T], T], operand: T) -> T:
    """`when`, in the form of a `lax.cond` on every platform.

    It is for collectives and callbacks, and for costly work that does not update its operand in place.
    """
    if isinstance(condition, bool):
        return function(operand) if condition else operand
    sides, operand = _typed_alike(condition, [function, lambda same: same], operand)
    result: T = jax.lax.cond(condition, *sides, operand)
    return result


def after(condition: Condition, tree: T) -> T:
    """The same arrays, on which the compiler starts no work until the condition is known."""
    result: T = jax.tree.map(lambda array: jax.lax.optimization_barrier((array, condition))[0], tree)
    return result


def _select(work: _Work, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
    result: T = jax.tree.map(functools.partial(jnp.where, condition), work(closure, operand), operand)
    return result


def _skip_unless(work: _Work, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
    """A loop of one turn or none. XLA runs it in place, where it may copy all that passes through a `lax.cond`."""

    def through_the_loop(new: jax.Array, old: jax.Array) -> jax.Array:
        """Even an array that is only handed on is a result, for which its readers wait."""
        return jax.lax.optimization_barrier(new) if new is old else new

    def turn(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        is_due, operand = carry
        result = work(after(is_due, closure), operand)  # or else XLA would move work out of the loop
        return ~is_due, jax.tree.map(through_the_loop, result, operand)

    return jax.lax.while_loop(lambda carry: carry[0], turn, (condition, operand))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(work: _Work, result: T, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
    """`result` as it is. Under `grad`, the rule below computes it anew from the other arguments."""
    return result


@_with_derivative.defjvp
def _derivative_of_a_branch(work: _Work, primals: Any, tangents: Any) -> Any:
    """A loop has no reverse mode, and a select lets a NaN through from the side that it drops."""

    def as_branch(result: T, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
        return branch(condition, functools.partial(work, closure), operand)

    return jax.jvp(as_branch, primals, tangents)


def _typed_alike(
    condition: jax.Array, functions: list[Callable[[T], T]], operand: T
) -> tuple[list[Callable[[T], T]], T]:
    """The functions and their operand, such that under `shard_map` their results vary as the operand does."""
    if not varying.is_tracked():
        return functions, operand

    def like_operand(function: Callable[[T], T], operand: T) -> T:
        return varying.like(function(operand), operand)

    jitted = [jax.jit(function) for function in functions]  # so that finding types and running share one trace
    operand = varying.along(operand, varying.axes_of(condition))
    for function in jitted:
        operand = varying.as_loop_carry(function, operand)
    return [functools.partial(like_operand, function) for function in jitted], operand
