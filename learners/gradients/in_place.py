"""A backward pass that adds its gradients to arrays that exist.

The compiler fuses a plain gradient with its addition. But a `scan` first stacks the gradients of all its layers, in a
second array. Given a ref to the sum, it adds each layer's there.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from learners.arrays.numerics import has_short_range
from learners.plan import PyTree, Shape

T = TypeVar("T")

_OF_SLICES = {"pad", "dynamic_update_slice", "scatter-add"}
"""What makes the gradient of a slice or a gather. Adding that to a ref fails, or wraps an index that was clamped."""


def add_gradients(sums: T, pullback: Any, cotangent: jax.Array) -> T:
    """`sums + pullback(cotangent)`, for a pullback from `jax.vjp`."""
    backward = jax.make_jaxpr(pullback)(cotangent).jaxpr
    is_scanned = ["scan" in names and names.isdisjoint(_OF_SLICES) for names in _made_by(backward)]
    may_have_collectives = bool(backward.effects)  # a custom rule for `vmap` could not name their axis
    if may_have_collectives or not any(is_scanned):
        return _add_afterwards(sums, pullback, cotangent)
    with_refs = functools.partial(_add_through_refs, is_scanned)
    return _unless_transformed(with_refs, _add_afterwards, sums, pullback, cotangent)


def is_linear(function: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> bool:
    """Whether a larger cotangent is sure to give gradients that are larger by just as much.

    A custom rule may clip or quantize them, and a type of short range may overflow.
    """
    for equation in _all_equations(jax.make_jaxpr(function)(*arguments).jaxpr):
        if equation.primitive.name.startswith(("custom_vjp", "call_hi_primitive")):
            return False
        if any(has_short_range(getattr(result.aval, "dtype", bool)) for result in equation.outvars):
            return False
    return True


def _all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _all_equations(inner)


def _made_by(jaxpr: Jaxpr) -> list[set[str]]:
    """For each result, the primitives that it has passed through since it got its shape."""
    made_by: dict[int, set[str]] = defaultdict(set)
    for equation in jaxpr.eqns:
        bodies = [_made_by(x) for x in jaxprs_in_params(equation.params) if len(x.outvars) == len(equation.outvars)]
        for index, result in enumerate(equation.outvars):
            sources = [body[index] for body in bodies]
            if not bodies and equation.primitive.name != "dot_general":
                sources = [made_by[id(x)] for x in equation.invars if _shape(x) == _shape(result)]
            made_by[id(result)] = {equation.primitive.name}.union(*sources)
    return [made_by[id(result)] for result in jaxpr.outvars]


def _shape(variable: Any) -> Shape | None:
    return getattr(variable.aval, "shape", None)


def _add_afterwards(sums: T, pullback: Any, cotangent: jax.Array) -> T:
    added: T = jax.tree.map(jnp.add, sums, pullback(cotangent))
    return added


def _add_through_refs(is_scanned: list[bool], sums: T, pullback: Any, cotangent: jax.Array) -> T:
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
    """`function(*args)`, or `fallback(*args)` under `vmap` and `grad`, which cannot pass through refs in a `scan`."""
    arrays, structure = jax.tree.flatten(args)

    def flat_fallback(*arrays: jax.Array) -> T:
        return fallback(*jax.tree.unflatten(structure, arrays))

    batchable = jax.custom_batching.custom_vmap(lambda *arrays: function(*jax.tree.unflatten(structure, arrays)))

    @batchable.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: jax.Array) -> tuple[T, PyTree]:
        results = jax.vmap(flat_fallback, [0 if each else None for each in is_batched])(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))
    differentiable.defjvp(functools.partial(jax.jvp, flat_fallback))
    result: T = differentiable(*arrays)
    return result
