"""Collects K-FAC's moments from an unedited model, in the same forward and backward pass as the gradient.

The loss is traced to a jaxpr and run again, with a tap behind every product that one of the kernels enters.
A tap is the identity. It takes a dummy argument, the probe, and its backward rule returns the layer's moments
as the probe's gradient. Working on the jaxpr serves Linen and NNX alike, and shows every use of a kernel.
A stack has a probe for each layer, and a `scan` over the stack scans over those too.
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

from learners.core.arrays import control, varying
from learners.errors import ConfigError
from learners.optimizers.decompositions import matmul
from learners.optimizers.kronecker import Moments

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


class _Kernel(NamedTuple):
    """What a value of the jaxpr is known to be."""

    path: str
    layer_axis: int | None
    """None if it is one layer's kernel."""


_Tags = list[_Kernel | None]
_Tagged = tuple[list[jax.Array], _Tags]


def tapped(
    function: Callable[[dict[str, jax.Array]], T],
    kernels: dict[str, jax.Array],
    layer_axes: Mapping[str, int | None],
    probes: Mapping[str, Probe],
) -> T:
    """`function(kernels)`, whose gradient by each kernel's probe is that layer's moments."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(kernels)
    paths, interpreter = sorted(kernels), _Interpreter(probes, used=set(), tapped=set())
    outputs, _ = interpreter.jaxpr(
        traced, [kernels[path] for path in paths], [_Kernel(x, layer_axes[x]) for x in paths]
    )
    unseen = sorted(interpreter.used - interpreter.tapped)
    if unseen:
        raise ConfigError(
            f"K-FAC cannot serve {unseen[0]}: the loss uses it, but never as the kernel of a plain Dense or Conv "
            f"layer. It may be masked, normalised, reshaped or sliced first. {_FIX}"
        )
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return result


class _Interpreter(NamedTuple):
    """Evaluates a jaxpr, and keeps track of which values are kernels."""

    probes: Mapping[str, Probe]
    used: set[str]
    tapped: set[str]

    def jaxpr(self, closed: Any, args: Sequence[jax.Array], tags: _Tags) -> _Tagged:
        jaxpr, consts = _open(closed), getattr(closed, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        kernels = dict(zip(jaxpr.invars, tags, strict=True))

        def read(atoms: Sequence[Any]) -> _Tagged:
            return (
                [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms],
                [None if isinstance(atom, core.Literal) else kernels.get(atom) for atom in atoms],
            )

        for equation in jaxpr.eqns:
            outputs, found = self._equation(equation, *read(equation.invars))
            values.update(zip(equation.outvars, outputs, strict=True))
            kernels.update(zip(equation.outvars, found, strict=False))
        return read(jaxpr.outvars)

    def _equation(self, equation: core.JaxprEqn, args: list[jax.Array], tags: _Tags) -> _Tagged:
        name, params = equation.primitive.name, equation.params
        kernel = next(filter(None, tags), None)
        if kernel and name in ("jit", "checkpoint", "remat2"):
            return self._nested(name, params, args, tags)
        if kernel and name == "scan":
            return self._scan(equation, args, tags)

        with equation.ctx.manager:
            result = equation.primitive.bind(*args, **equation.primitive.get_bind_params(params))
        outputs = list(result) if equation.primitive.multiple_results else [result]
        if kernel is None or name == "stop_gradient":
            return outputs, []
        if name in _TRANSPARENT:
            return outputs, tags
        path = kernel.path
        if name == "transpose" and _moves_only(kernel.layer_axis, params["permutation"]):
            return outputs, [_Kernel(path, params["permutation"].index(kernel.layer_axis))]
        self.used.add(path)
        if name == "transpose" or any(True for _ in core.jaxprs_in_params(params)):
            raise ConfigError(f"K-FAC cannot serve {path}: it enters a `{name}`, which K-FAC cannot see into. {_FIX}")
        if name not in ("dot_general", "conv_general_dilated"):
            return outputs, []  # such as a weight penalty in the loss
        layer = _dense if name == "dot_general" else _conv
        rows = None if tags[0] or kernel.layer_axis is not None else layer(params, *(array.shape for array in args))
        if rows is None and "transpose(jvp" in str(equation.source_info.name_stack):
            raise ConfigError(
                f"K-FAC cannot serve {path}: the loss holds a derivative of its layer, as by the input. {_FIX}"
            )
        if rows is None:
            raise ConfigError(f"K-FAC cannot serve {path}: its layer is grouped, stacked or transposed. {_FIX}")
        if varying.axes_of(result) - varying.axes_of(self.probes[path].moments):
            raise ConfigError(f"K-FAC has to average the statistics of {path} over the replicas. Pass `axis_name`.")
        self.tapped.add(path)
        return [_tap(rows, result, args[0], *self.probes[path])], []

    def _nested(self, name: str, params: dict[str, Any], args: list[jax.Array], tags: _Tags) -> _Tagged:
        found: _Tags = []

        def call(*args: jax.Array) -> list[jax.Array]:
            outputs, found[:] = self.jaxpr(params["jaxpr"], args, tags)
            return outputs

        if name == "jit":
            return call(*args), found
        return jax.checkpoint(call, prevent_cse=params["prevent_cse"], policy=params["policy"])(*args), found

    def _scan(self, equation: core.JaxprEqn, args: list[jax.Array], tags: _Tags) -> _Tagged:
        params, body = equation.params, _open(equation.params["jaxpr"])
        # The arguments are constants, the carry, and what is scanned over. JAX's releases count them in different ways.
        first_scanned, carried = _whole(equation.invars, body.invars), _whole(equation.outvars, body.outvars)
        first_carried = first_scanned - carried
        changed = next(filter(None, tags[first_carried:first_scanned]), None)
        if changed:
            raise ConfigError(f"K-FAC cannot serve {changed.path}: a `scan` changes it from step to step. {_FIX}")
        stacks = list(filter(None, tags[first_scanned:]))
        unnamed = [tag.path for tag in stacks if tag.layer_axis != 0]
        if unnamed:
            raise ConfigError(f"K-FAC cannot serve {unnamed[0]}: a `scan` runs over it. Name that axis in `stacks`.")
        inner_tags = tags[:first_scanned] + [tag and _Kernel(tag.path, None) for tag in tags[first_scanned:]]
        found: _Tags = []

        def step(carry: list[jax.Array], scanned: tuple[list[jax.Array], dict[str, Probe]]) -> Any:
            slices, probes = scanned
            interpreter = self._replace(probes={**self.probes, **probes})
            outputs, found[:] = interpreter.jaxpr(params["jaxpr"], [*args[:first_carried], *carry, *slices], inner_tags)
            return outputs[:carried], outputs[carried:]

        scanned = args[first_scanned:], {tag.path: self.probes[tag.path] for tag in stacks}
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(step, args[first_carried:first_scanned], scanned, **options)
        # NNX hands the layers back, and the next call reads those.
        handed_back = [_Kernel(tag.path, 0) if tag and tag.path in scanned[1] else None for tag in found[carried:]]
        return [*carry, *stacked], [None] * carried + handed_back


def _open(jaxpr: Any) -> core.Jaxpr:
    opened: core.Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return opened


def _whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many values a `scan` shares whole with its body. The others have one axis fewer in there."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _moves_only(axis: int | None, permutation: Sequence[int]) -> bool:
    others = [each for each in permutation if each != axis]
    return axis is not None and others == sorted(others)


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
    return gradient, None, control.branch(due, lambda _: moments(inputs, gradient), zeros), None


_tap.defvjp(_forward, _backward)
