"""Collects K-FAC's moments from an unedited model, in the same forward and backward pass as the gradient.

The loss is traced to a jaxpr and run again, with a *tap* behind every product that one of the kernels enters.
A tap is the identity. It takes a dummy argument, the *probe*, and its backward rule returns the layer's moments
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
from learners.core.plan import Shape
from learners.errors import ConfigError
from learners.optimizers.decompositions import matmul
from learners.optimizers.kronecker import Moments

T = TypeVar("T")
_ToRows = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array, int]]
"""Reshapes a layer's inputs and its output gradients to matrices of rows. It also gives the N of the loss's mean."""

# A kernel that has passed through one of these is still that kernel.
_TRANSPARENT = {"convert_element_type", "sharding_constraint", "reshard", "copy", "name", "device_put"}
_FIX = "Route the layer to a learner without `kfac`."


class Probe(NamedTuple):
    """The dummy argument of one kernel's taps."""

    moments: Moments
    """Zeros, to differentiate by."""
    due: jax.Array
    """Whether this step wants the moments."""


class _Kernel(NamedTuple):
    """The tag on a value of the jaxpr that is known to be a kernel."""

    path: str
    layer_axis: int | None
    """The axis of the layers in a stack, or None if the value is one layer's kernel."""


_Tags = list[_Kernel | None]
"""For each of some values, the kernel that it is, or None. A list of results' tags may be empty if all are None."""
_Tagged = tuple[list[jax.Array], _Tags]


def tapped(
    function: Callable[[dict[str, jax.Array]], T],
    kernels: dict[str, jax.Array],
    layer_axes: Mapping[str, int | None],
    probes: Mapping[str, Probe],
) -> T:
    """Returns `function(kernels)`, computed so that its gradient by each kernel's probe is that layer's moments.

    All three mappings go by the kernel's path. `layer_axes` has the axis of a stack's layers, and None for one layer.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(kernels)
    paths = sorted(kernels)  # the order of the jaxpr's inputs
    args = [kernels[path] for path in paths]
    tags: _Tags = [_Kernel(path, layer_axes[path]) for path in paths]

    interpreter = _Interpreter(probes, used_paths=set(), tapped_paths=set())
    outputs, _ = interpreter.eval_jaxpr(traced, args, tags)

    untapped_paths = interpreter.used_paths - interpreter.tapped_paths
    if untapped_paths:
        raise ConfigError(
            f"K-FAC cannot serve {min(untapped_paths)}: the loss uses it, but never as the kernel of a plain Dense or "
            f"Conv layer. It may be masked, normalised, reshaped or sliced first. {_FIX}"
        )
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return result


class _Interpreter(NamedTuple):
    """Evaluates a jaxpr, keeps track of which values are kernels, and taps their layers."""

    probes: Mapping[str, Probe]
    used_paths: set[str]
    """The kernels that something has been computed from so far."""
    tapped_paths: set[str]
    """The kernels that have got a tap so far."""

    def eval_jaxpr(self, maybe_closed: Any, args: Sequence[jax.Array], tags: _Tags) -> _Tagged:
        jaxpr = _open(maybe_closed)
        consts = getattr(maybe_closed, "consts", ())
        value_of = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        tag_of = dict(zip(jaxpr.invars, tags, strict=True))

        def read(atoms: Sequence[Any]) -> _Tagged:
            return (
                [atom.val if isinstance(atom, core.Literal) else value_of[atom] for atom in atoms],
                [None if isinstance(atom, core.Literal) else tag_of.get(atom) for atom in atoms],
            )

        for equation in jaxpr.eqns:
            operands, operand_tags = read(equation.invars)
            outputs, output_tags = self._eval_equation(equation, operands, operand_tags)
            value_of.update(zip(equation.outvars, outputs, strict=True))
            tag_of.update(zip(equation.outvars, output_tags, strict=False))
        return read(jaxpr.outvars)

    def _eval_equation(self, equation: core.JaxprEqn, args: list[jax.Array], tags: _Tags) -> _Tagged:
        name = equation.primitive.name
        params = equation.params
        kernels = _kernels_among(tags)
        if not kernels or name == "stop_gradient":
            return _bind(equation, args), []
        if name == "jit":
            return self.eval_jaxpr(params["jaxpr"], args, tags)
        if name in ("checkpoint", "remat2"):
            return self._eval_checkpoint(params, args, tags)
        if name == "scan":
            return self._eval_scan(equation, args, tags)

        kernel = kernels[0]
        outputs = _bind(equation, args)
        if name in _TRANSPARENT:
            return outputs, tags
        if name == "transpose" and _moves_only(kernel.layer_axis, params["permutation"]):
            layer_axis = params["permutation"].index(kernel.layer_axis)
            return outputs, [_Kernel(kernel.path, layer_axis)]

        self.used_paths.add(kernel.path)
        has_body = bool(list(core.jaxprs_in_params(params)))
        if name == "transpose" or has_body:
            raise ConfigError(
                f"K-FAC cannot serve {kernel.path}: it enters a `{name}`, which K-FAC cannot see into. {_FIX}"
            )
        if name in ("dot_general", "conv_general_dilated"):
            return [self._tap_product(equation, args, tags, outputs[0])], []
        return outputs, []  # such as a weight penalty in the loss

    def _tap_product(self, equation: core.JaxprEqn, args: list[jax.Array], tags: _Tags, output: jax.Array) -> jax.Array:
        """Returns the output of a product or a convolution with a tap behind it, or raises if it is no plain layer."""
        inputs, kernel_value = args
        kernel = _kernels_among(tags)[0]
        path = kernel.path

        is_left_operand = tags[0] is not None
        if is_left_operand or kernel.layer_axis is not None:
            to_rows = None
        elif equation.primitive.name == "dot_general":
            to_rows = _dense_to_rows(equation.params, kernel_value.shape)
        else:
            to_rows = _conv_to_rows(equation.params, inputs.shape, kernel_value.shape)

        if to_rows is None and "transpose(jvp" in str(equation.source_info.name_stack):
            raise ConfigError(
                f"K-FAC cannot serve {path}: the loss holds a derivative of its layer, as by the input. {_FIX}"
            )
        if to_rows is None:
            raise ConfigError(f"K-FAC cannot serve {path}: its layer is grouped, stacked or transposed. {_FIX}")
        probe = self.probes[path]
        if varying.axes_of(output) - varying.axes_of(probe.moments):
            raise ConfigError(f"K-FAC has to average the statistics of {path} over the replicas. Pass `axis_name`.")
        self.tapped_paths.add(path)
        return _tap(to_rows, output, inputs, probe.moments, probe.due)

    def _eval_checkpoint(self, params: dict[str, Any], args: list[jax.Array], tags: _Tags) -> _Tagged:
        output_tags: _Tags = []

        def body(*args: jax.Array) -> list[jax.Array]:
            nonlocal output_tags  # tags are no arrays, so a traced function cannot return them
            outputs, output_tags = self.eval_jaxpr(params["jaxpr"], args, tags)
            return outputs

        outputs = jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])(*args)
        return outputs, output_tags

    def _eval_scan(self, equation: core.JaxprEqn, args: list[jax.Array], tags: _Tags) -> _Tagged:
        params = equation.params
        body = _open(params["jaxpr"])
        # The arguments are constants, the carry, and what is scanned over. JAX's releases count them in different ways.
        carry_count = _count_unscanned(equation.outvars, body.outvars)
        first_scanned = _count_unscanned(equation.invars, body.invars)
        first_carried = first_scanned - carry_count

        stacks = _kernels_among(tags[first_scanned:])
        _check_scanned_kernels(carried=_kernels_among(tags[first_carried:first_scanned]), stacks=stacks)
        layer_tags = [_Kernel(tag.path, layer_axis=None) if tag else None for tag in tags[first_scanned:]]
        body_tags = tags[:first_scanned] + layer_tags
        body_output_tags: _Tags = []

        def step(carry: list[jax.Array], scanned: tuple[list[jax.Array], dict[str, Probe]]) -> Any:
            nonlocal body_output_tags
            slices, layer_probes = scanned
            interpreter = self._replace(probes={**self.probes, **layer_probes})
            body_args = [*args[:first_carried], *carry, *slices]
            outputs, body_output_tags = interpreter.eval_jaxpr(params["jaxpr"], body_args, body_tags)
            return outputs[:carry_count], outputs[carry_count:]

        stack_probes = {stack.path: self.probes[stack.path] for stack in stacks}
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(
            step, args[first_carried:first_scanned], (args[first_scanned:], stack_probes), **options
        )

        # NNX hands the layers back as results of the scan, and the next call reads those.
        output_tags: _Tags = [None] * carry_count
        for tag in body_output_tags[carry_count:]:
            if tag and tag.path in stack_probes:
                output_tags.append(_Kernel(tag.path, layer_axis=0))
            else:
                output_tags.append(None)
        return [*carry, *stacked], output_tags


def _open(maybe_closed: Any) -> core.Jaxpr:
    jaxpr: core.Jaxpr = getattr(maybe_closed, "jaxpr", maybe_closed)
    return jaxpr


def _bind(equation: core.JaxprEqn, args: list[jax.Array]) -> list[jax.Array]:
    """Returns the results of an equation that is evaluated as it is."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def _kernels_among(tags: _Tags) -> list[_Kernel]:
    return [tag for tag in tags if tag is not None]


def _count_unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """Returns how many values a `scan` shares whole with its body. The others have one axis fewer in the body."""
    return sum(outside.aval.ndim == inside.aval.ndim for outside, inside in zip(outer, inner, strict=True))


def _check_scanned_kernels(carried: list[_Kernel], stacks: list[_Kernel]) -> None:
    if carried:
        raise ConfigError(f"K-FAC cannot serve {carried[0].path}: a `scan` changes it from step to step. {_FIX}")
    for stack in stacks:
        if stack.layer_axis != 0:
            raise ConfigError(f"K-FAC cannot serve {stack.path}: a `scan` runs over it. Name that axis in `stacks`.")


def _moves_only(layer_axis: int | None, permutation: Sequence[int]) -> bool:
    """Returns whether a transposition moves only the axis of a stack's layers, and keeps the others in their order."""
    other_axes = [axis for axis in permutation if axis != layer_axis]
    return layer_axis is not None and other_axes == sorted(other_axes)


def _dense_to_rows(params: dict[str, Any], kernel_shape: Shape) -> _ToRows | None:
    """Returns how to make rows for a `dot_general`, or None unless it sums over all but the kernel's last axis."""
    (input_summed_axes, kernel_summed_axes), (batch_axes, _) = params["dimension_numbers"]
    if batch_axes or tuple(kernel_summed_axes) != tuple(range(len(kernel_shape) - 1)):
        return None

    def to_rows(inputs: jax.Array, output_grads: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        last_axes = range(-len(input_summed_axes), 0)
        input_rows = jnp.moveaxis(inputs, input_summed_axes, last_axes).reshape(-1, math.prod(kernel_shape[:-1]))
        grad_rows = output_grads.reshape(-1, kernel_shape[-1])
        return input_rows, grad_rows, len(input_rows)

    return to_rows


def _conv_to_rows(params: dict[str, Any], input_shape: Shape, kernel_shape: Shape) -> _ToRows | None:
    """Returns how to make rows for a convolution, or None if it has groups or its kernel is not (*window, in, out)."""
    numbers = params["dimension_numbers"]
    ndim = len(kernel_shape)
    window_shape = kernel_shape[:-2]
    has_plain_layout = tuple(numbers.rhs_spec) == (ndim - 1, ndim - 2, *range(len(window_shape)))
    is_grouped = params["feature_group_count"] != 1 or params["batch_group_count"] != 1
    if is_grouped or not has_plain_layout:
        return None

    def to_rows(inputs: jax.Array, output_grads: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        in_channels, out_channels = kernel_shape[-2:]
        geometry = {key: params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
        patches = lax.conv_general_dilated_patches(
            inputs, window_shape, dimension_numbers=numbers, precision=lax.Precision.HIGHEST, **geometry
        )
        channel_axis = numbers.out_spec[1]
        patches = jnp.moveaxis(patches, channel_axis, -1)
        output_grads = jnp.moveaxis(output_grads, channel_axis, -1)
        # Patches come channel by channel, while the kernel's rows go position by position.
        patches = patches.reshape(-1, in_channels, math.prod(window_shape)).swapaxes(1, 2)
        # Grosse and Martens (2016): the loss is a mean over images, and the positions within one add up.
        image_count = input_shape[numbers.lhs_spec[0]]
        return patches.reshape(len(patches), -1), output_grads.reshape(-1, out_channels), image_count

    return to_rows


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(to_rows: _ToRows, output: jax.Array, inputs: jax.Array, zeros: Moments, due: jax.Array) -> jax.Array:
    """Returns a layer's `output` as it is. The gradient by `zeros` is the layer's moments if they are `due`."""
    return output


def _tap_forward(
    to_rows: _ToRows, output: jax.Array, inputs: jax.Array, zeros: Moments, due: jax.Array
) -> tuple[jax.Array, Any]:
    return output, (inputs, zeros, due)


def _tap_backward(to_rows: _ToRows, residuals: Any, output_grads: jax.Array) -> tuple[jax.Array, None, Moments, None]:
    inputs, zeros, due = residuals

    def compute_moments(inputs: jax.Array, output_grads: jax.Array) -> Moments:
        input_rows, grad_rows, count = to_rows(inputs.astype(jnp.float32), output_grads.astype(jnp.float32))
        bias_columns = len(zeros.inputs) - input_rows.shape[1]  # one if the layer has a bias, whose input is always 1
        input_rows = jnp.pad(input_rows, ((0, 0), (0, bias_columns)), constant_values=1)
        return Moments(
            inputs=matmul(input_rows.T, input_rows),
            outputs=count * matmul(grad_rows.T, grad_rows),
            rows=jnp.float32(len(input_rows)),
        )

    mesh = jax.typeof(output_grads).sharding.mesh
    if mesh.explicit_axes:  # the products sum over a split batch
        compute_moments = jax.sharding.auto_axes(compute_moments, out_sharding=NamedSharding(mesh, PartitionSpec()))
    moments = control.branch(due, lambda _: compute_moments(inputs, output_grads), zeros)
    return output_grads, None, moments, None


_tap.defvjp(_tap_forward, _tap_backward)
