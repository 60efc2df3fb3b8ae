"""Collects K-FAC's moments from an unedited model, in the same forward and backward pass as the gradient.

The loss is traced to a jaxpr and run again, with a tap behind every product that one of the kernels enters.
A tap is the identity. It takes a dummy argument, the probe, and its backward rule returns the layer's moments
as the probe's gradient. Working on the jaxpr serves Linen and NNX alike, and shows every use of a kernel.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from learners.core import varying
from learners.core.numerics import when
from learners.core.parts.kfac.factors import Moments, matmul
from learners.errors import ConfigError

T = TypeVar("T")
Rows = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array, int]]
"""From a layer's input and output gradient to both as matrices of rows, and the N of the loss's mean."""

_TRANSPARENT = {"convert_element_type", "sharding_constraint", "reshard", "copy", "name", "device_put"}
_EXACT = lax.Precision.HIGHEST
_FIX = "Route the layer to a learner without `kfac`."


class Probe(NamedTuple):
    moments: Moments
    """Zeros, to differentiate by."""
    due: jax.Array
    """Whether this step wants the moments."""


def tapped(
    function: Callable[[dict[str, jax.Array]], T], kernels: dict[str, jax.Array], probes: Mapping[str, Probe]
) -> T:
    """`function(kernels)`, whose gradient by each kernel's probe is that layer's moments."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(kernels)
    paths = sorted(kernels)
    run = _Run(probes)
    outputs, _ = run.jaxpr(traced.jaxpr, traced.consts, [kernels[path] for path in paths], paths)
    unseen = sorted(run.used - run.tapped)
    if unseen:
        raise ConfigError(
            f"K-FAC cannot serve {unseen[0]}: the loss uses it, but never as the kernel of a plain Dense or Conv "
            f"layer. It may be masked, normalised, reshaped or sliced first. {_FIX}"
        )
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return result


class _Run:
    """Evaluates a jaxpr, and keeps track of which values are kernels."""

    def __init__(self, probes: Mapping[str, Probe]) -> None:
        self.probes = probes
        self.used: set[str] = set()
        self.tapped: set[str] = set()

    def jaxpr(
        self, jaxpr: core.Jaxpr, consts: Sequence[jax.Array], args: Sequence[jax.Array], paths: Sequence[str | None]
    ) -> tuple[list[jax.Array], list[str | None]]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        kernels = dict(zip(jaxpr.invars, paths, strict=True))

        def read(atoms: Sequence[Any]) -> tuple[list[jax.Array], list[str | None]]:
            return (
                [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms],
                [None if isinstance(atom, core.Literal) else kernels.get(atom) for atom in atoms],
            )

        for equation in jaxpr.eqns:
            outputs, tags = self._equation(equation, *read(equation.invars))
            values.update(zip(equation.outvars, outputs, strict=True))
            kernels.update(zip(equation.outvars, tags, strict=False))
        return read(jaxpr.outvars)

    def _equation(
        self, equation: core.JaxprEqn, args: list[jax.Array], paths: list[str | None]
    ) -> tuple[list[jax.Array], list[str | None]]:
        name, params = equation.primitive.name, equation.params
        path = next(filter(None, paths), None)
        if path and name in ("jit", "checkpoint", "remat2"):
            return self._nested(name, params, args, paths)

        with equation.ctx.manager:
            result = equation.primitive.bind(*args, **equation.primitive.get_bind_params(params))
        outputs = list(result) if equation.primitive.multiple_results else [result]
        if path is None or name == "stop_gradient":
            return outputs, []
        if name in _TRANSPARENT:
            return outputs, paths
        self.used.add(path)
        if name == "transpose" or any(True for _ in core.jaxprs_in_params(params)):
            raise ConfigError(f"K-FAC cannot serve {path}: it enters a `{name}`, which K-FAC cannot see into. {_FIX}")
        if name not in ("dot_general", "conv_general_dilated"):
            return outputs, []  # such as a weight penalty in the loss
        layer = _dense if name == "dot_general" else _conv
        rows = None if paths[0] else layer(params, *(array.shape for array in args))
        if rows is None:
            raise ConfigError(f"K-FAC cannot serve {path}: its layer is grouped, stacked or transposed. {_FIX}")
        if varying.axes_of(result) - varying.axes_of(self.probes[path].moments):
            raise ConfigError(f"K-FAC has to average the statistics of {path} over the replicas. Pass `axis_name`.")
        self.tapped.add(path)
        return [_tap(rows, result, args[0], *self.probes[path])], []

    def _nested(
        self, name: str, params: dict[str, Any], args: list[jax.Array], paths: list[str | None]
    ) -> tuple[list[jax.Array], list[str | None]]:
        inner = params["jaxpr"]
        tags: list[str | None] = []

        def call(*args: jax.Array) -> list[jax.Array]:
            outputs, tags[:] = self.jaxpr(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), args, paths)
            return outputs

        if name == "jit":
            return call(*args), tags
        return jax.checkpoint(call, prevent_cse=params["prevent_cse"], policy=params["policy"])(*args), tags


def _dense(params: dict[str, Any], inputs: tuple[int, ...], kernel: tuple[int, ...]) -> Rows | None:
    (summed, kernel_summed), (batched, _) = params["dimension_numbers"]
    if batched or tuple(kernel_summed) != tuple(range(len(kernel) - 1)):
        return None

    def rows(a: jax.Array, d: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        a = jnp.moveaxis(a, summed, range(-len(summed), 0)).reshape(-1, math.prod(kernel[:-1]))
        return a, d.reshape(-1, kernel[-1]), len(a)

    return rows


def _conv(params: dict[str, Any], inputs: tuple[int, ...], kernel: tuple[int, ...]) -> Rows | None:
    numbers, window = params["dimension_numbers"], kernel[:-2]
    plain = tuple(numbers.rhs_spec) == (len(kernel) - 1, len(kernel) - 2, *range(len(window)))
    if not plain or params["feature_group_count"] != 1 or params["batch_group_count"] != 1:
        return None

    def rows(a: jax.Array, d: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        geometry = {key: params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
        patches = lax.conv_general_dilated_patches(a, window, dimension_numbers=numbers, precision=_EXACT, **geometry)
        patches, d = (jnp.moveaxis(x, numbers.out_spec[1], -1) for x in (patches, d))
        # Patches come channel by channel, while the kernel's rows go position by position.
        patches = patches.reshape(-1, kernel[-2], math.prod(window)).swapaxes(1, 2)
        # Grosse and Martens (2016): the loss is a mean over images, and the positions within one add up.
        return patches.reshape(len(patches), -1), d.reshape(-1, kernel[-1]), inputs[numbers.lhs_spec[0]]

    return rows


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(rows: Rows, output: jax.Array, inputs: jax.Array, probe: Moments, due: jax.Array) -> jax.Array:
    return output


def _forward(rows: Rows, output: jax.Array, inputs: jax.Array, probe: Moments, due: jax.Array) -> tuple[jax.Array, Any]:
    return output, (inputs, probe, due)


def _backward(rows: Rows, saved: Any, gradient: jax.Array) -> tuple[jax.Array, None, Moments, None]:
    inputs, zeros, due = saved

    def moments(inputs: jax.Array, gradient: jax.Array) -> Moments:
        a, d, count = rows(inputs.astype(jnp.float32), gradient.astype(jnp.float32))
        a = jnp.pad(a, ((0, 0), (0, len(zeros.inputs) - a.shape[1])), constant_values=1)  # a column for the bias
        return Moments(matmul(a.T, a), count * matmul(d.T, d), jnp.float32(len(a)))

    mesh = jax.typeof(gradient).sharding.mesh
    if mesh.explicit_axes:  # the products sum over a split batch
        moments = jax.sharding.auto_axes(moments, out_sharding=NamedSharding(mesh, PartitionSpec()))
    return gradient, None, when(due, lambda _: moments(inputs, gradient), zeros), None


_tap.defvjp(_forward, _backward)
