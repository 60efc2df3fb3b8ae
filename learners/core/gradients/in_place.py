"""A backward pass that adds its gradients to arrays that exist.

The compiler fuses a plain gradient with its addition. But a `scan` first stacks the gradients of all its layers, in a
second array. Given a ref to the sum, it adds each layer's there.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas

from learners.core.jaxprs import analysis
from learners.core.plan import PyTree

T = TypeVar("T")


def add_gradients(sums: T, pullback: Any, cotangent: jax.Array) -> T:
    """Returns `sums + pullback(cotangent)`, for a pullback from `jax.vjp`."""
    is_scanned = analysis.can_add_to_refs(pullback, cotangent)
    if not any(is_scanned):
        return _add_afterwards(sums, pullback, cotangent)
    with_refs = functools.partial(_add_through_refs, is_scanned)
    return _unless_transformed(with_refs, _add_afterwards, sums, pullback, cotangent)


def _add_afterwards(sums: T, pullback: Any, cotangent: jax.Array) -> T:
    added: T = jax.tree.map(jnp.add, sums, pullback(cotangent))
    return added


def _add_through_refs(is_scanned: list[bool], sums: T, pullback: Any, cotangent: jax.Array) -> T:
    """Hands the pullback a ref to each sum whose gradient a `scan` makes, and adds the others afterwards."""
    structure: Any
    arrays, structure = jax.tree.flatten(sums)
    by_value = jax.ad.GradValue()  # type: ignore[attr-defined]

    def add_to(refs: list[jax.Ref]) -> None:
        targets = [ref if by_ref else by_value for ref, by_ref in zip(refs, is_scanned, strict=True)]
        grads = pullback.with_refs(*jax.tree.unflatten(structure, targets))(cotangent)
        for ref, grad, by_ref in zip(refs, structure.flatten_up_to(grads), is_scanned, strict=True):
            if not by_ref:
                ref[...] += grad

    # `jax.new_ref` is not allowed under custom rules.
    added: T = jax.tree.unflatten(structure, pallas.run_state(add_to)(arrays))
    return added


def _unless_transformed(function: Callable[..., T], fallback: Callable[..., T], *args: PyTree) -> T:
    """Calls `function`, but `fallback` under `vmap` and `grad`, which cannot pass through refs in a `scan`."""
    arrays, structure = jax.tree.flatten(args)

    def flat_fallback(*arrays: jax.Array) -> T:
        return fallback(*jax.tree.unflatten(structure, arrays))

    batchable = jax.custom_batching.custom_vmap(lambda *arrays: function(*jax.tree.unflatten(structure, arrays)))

    @batchable.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: jax.Array) -> tuple[T, PyTree]:
        in_axes = [0 if has_batch_axis else None for has_batch_axis in is_batched]
        results = jax.vmap(flat_fallback, in_axes)(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))
    differentiable.defjvp(functools.partial(jax.jvp, flat_fallback))
    result: T = differentiable(*arrays)
    return result
