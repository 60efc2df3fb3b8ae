"""Runs work under a traced condition, in the form that costs least on each platform.

There are three forms:

- A select: do the work in any case, and then pick the new or the old values. An accelerator fuses the selects into the
  work, whereas at a branch it stops until its host has read the condition. So this is the form for cheap work there.
- A loop that runs once or not at all. It skips needless work, and XLA runs it in place. This is the form for costly
  work, and for all work on a CPU, which computes one result at a time and would copy arrays to select from them.
- A `lax.cond`. XLA may copy every array that passes through it, but it allows side effects and has a derivative.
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
"""`work(closure, operand)`: a function that takes the arrays which it had closed over as its first argument."""

_LARGE_BYTES = 2**24  # a few passes over this much take an accelerator about as long as one wait for its host


def is_large(tree: PyTree) -> bool:
    """Returns whether these arrays are so large that skipping work on them is worth a branch."""
    total_bytes = sum(np.size(array) * jnp.result_type(array).itemsize for array in jax.tree.leaves(tree))
    return total_bytes > _LARGE_BYTES


def when(condition: Condition, function: Callable[[T], T], operand: T, *, is_costly: bool = False) -> T:
    """Returns `function(operand) if condition else operand`, for a condition that may be traced.

    On an accelerator the function runs either way and its result is selected, unless it `is_costly`, has side effects,
    or its operand has offloaded arrays.
    """
    if isinstance(condition, bool):
        return function(operand) if condition else operand

    (function,), operand = _match_varying_axes(condition, [function], operand)
    # The closure becomes an argument, so that the loop and the derivative rule below can get at its arrays.
    work, closure, has_effects = analysis.convert_closure(jax.jit(function), operand)
    if has_effects:
        return branch(condition, functools.partial(work, closure), operand)

    as_loop = functools.partial(_as_loop, work)
    as_select = functools.partial(_as_select, work)
    is_costly = is_costly or any(placing.is_offloaded(array) for array in jax.tree.leaves(operand))
    on_accelerator = as_loop if is_costly else as_select

    # Neither form has a usable derivative, so gradients stop here and `_with_derivative` supplies them.
    arguments = jax.lax.stop_gradient((condition, closure, operand))
    result: T = jax.lax.platform_dependent(*arguments, cpu=as_loop, default=on_accelerator)
    return _with_derivative(work, result, condition, closure, operand)


def branch(condition: Condition, function: Callable[[T], T], operand: T) -> T:
    """Returns what `when` returns, but uses a `lax.cond` on every platform.

    Use it for collectives and callbacks, and for costly work that does not update its operand in place.
    """
    if isinstance(condition, bool):
        return function(operand) if condition else operand
    (if_true, if_false), operand = _match_varying_axes(condition, [function, lambda unchanged: unchanged], operand)
    result: T = jax.lax.cond(condition, if_true, if_false, operand)
    return result


def wait_for(condition: Condition, tree: T) -> T:
    """Returns the same arrays, tied to the condition so that no work on them starts until it has been computed."""

    def tie(array: jax.Array) -> jax.Array:
        array, _ = jax.lax.optimization_barrier((array, condition))
        return array

    result: T = jax.tree.map(tie, tree)
    return result


def _as_select(work: _Work, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
    """Does the work in any case, and keeps its result only if the condition holds."""
    updated = work(closure, operand)
    result: T = jax.tree.map(lambda new, old: jnp.where(condition, new, old), updated, operand)
    return result


def _as_loop(work: _Work, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
    """Does the work in a loop that runs once if the condition holds, and otherwise not at all."""

    def keep_in_loop(new: jax.Array, old: jax.Array) -> jax.Array:
        # An array that the work only hands on would bypass the loop, and its readers would not wait for the loop.
        return jax.lax.optimization_barrier(new) if new is old else new

    def should_run(carry: tuple[jax.Array, T]) -> jax.Array:
        is_due, _ = carry
        return is_due

    def run_once(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        is_due, operand = carry
        # XLA would hoist work that reads only the closure out of the loop, where it would always run.
        tied_closure = wait_for(is_due, closure)
        updated = work(tied_closure, operand)
        return ~is_due, jax.tree.map(keep_in_loop, updated, operand)

    _, result = jax.lax.while_loop(should_run, run_once, (condition, operand))
    return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(work: _Work, result: T, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
    """Returns `result` as it is. Under `grad`, the rule below computes it anew from the other arguments."""
    return result


@_with_derivative.defjvp
def _differentiate_as_branch(work: _Work, primals: Any, tangents: Any) -> Any:
    """Differentiates the work as a `lax.cond`.

    A loop has no reverse mode, and the derivative of a select lets a NaN through from the side that it drops.
    """

    def as_branch(result: T, condition: jax.Array, closure: list[jax.Array], operand: T) -> T:
        return branch(condition, functools.partial(work, closure), operand)

    return jax.jvp(as_branch, primals, tangents)


def _match_varying_axes(
    condition: jax.Array, functions: list[Callable[[T], T]], operand: T
) -> tuple[list[Callable[[T], T]], T]:
    """Retypes the functions and their operand, so that all results vary along the same mesh axes as the operand.

    Under `shard_map`, a branch or a loop demands that. Anywhere else, nothing is changed.
    """
    if not varying.is_tracked():
        return functions, operand

    def call_and_match(function: Callable[[T], T], operand: T) -> T:
        return varying.like(function(operand), operand)

    # With `jit`, finding a function's types and running it share one trace.
    jitted_functions = [jax.jit(function) for function in functions]
    operand = varying.along(operand, varying.axes_of(condition))
    for function in jitted_functions:
        operand = varying.as_loop_carry(function, operand)
    return [functools.partial(call_and_match, function) for function in jitted_functions], operand
