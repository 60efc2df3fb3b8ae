"""K-FAC as a part: finds a learner's layers, reads its schedules, and joins each kernel with its bias.

The mathematics is in `optimizers/kronecker.py`. It sees each layer as one matrix, whose last row is the bias, and the
layers of a span along a first axis.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from learners.config import schema
from learners.config.calls import Clock, value_at
from learners.core.arrays import codec, placing
from learners.core.arrays.numerics import upcast_dtype
from learners.core.jaxprs import taps
from learners.core.parts.base import Metric, Observer, Update, by_key
from learners.core.plan import PARAMS, Flat, LeafKey, LeafSpec
from learners.optimizers import kronecker
from learners.optimizers.kronecker import KfacState, Moments, Sizes

T = TypeVar("T")
ByKernel = dict[str, Moments]
"""The moments of each layer, by the path of its kernel."""


class Kfac(Observer):
    """Preconditions the gradients of one learner's Dense and Conv layers, ahead of its optimizer."""

    name = "kfac"
    title = "K-FAC"
    roles = {
        **dict.fromkeys(("matrix", "vectors", "values"), "factor"),
        **dict.fromkeys(("seen", "factor_age", "inverse_age"), "counter"),
    }
    not_in_optax = "kfac: optax never sees the layers' inputs"

    @staticmethod
    def is_enabled(config: schema.Config, options: schema.Learner) -> bool:
        return options.kfac is not None

    @property
    def settings(self) -> schema.Kfac:
        assert self.options.kfac is not None
        return self.options.kfac

    @functools.cached_property
    def layers(self) -> dict[LeafSpec, LeafSpec | None]:
        """The kernels to precondition, each with the variable that holds its bias, if it has one."""
        kernels = [leaf for leaf in self.leaves if _is_kernel(leaf)]
        return {kernel: _sibling(self.plan.variables, kernel.variable, "bias") for kernel in kernels}

    @functools.cached_property
    def factor_sizes(self) -> dict[str, Sizes]:
        return {kernel.path: _sizes(kernel, bias) for kernel, bias in self.layers.items()}

    def problems(self) -> Iterator[str]:
        for problem in self._layer_problems():
            yield f"learners.{self.learner}.kfac: {problem}"

    def _layer_problems(self) -> Iterator[str]:
        twin = self.plan.unrolled
        leaves = twin.owned[self.learner]
        biases = {leaf: _sibling(twin.by_key, leaf, "bias") for leaf in leaves if _is_kernel(leaf)}

        served = {*biases.keys(), *biases.values()}
        for leaf in leaves:
            if leaf not in served:
                yield _why_not_served(twin.by_key, leaf)

        for kernel, bias in biases.items():
            yield from self._kernel_problems(kernel, bias)

        for kernel, bias in self.layers.items():
            if bias is None:
                continue
            is_kernel_stacked = kernel.position is not None
            is_bias_stacked = self.plan.leaves_by_variable[bias.key][0].position is not None
            if is_kernel_stacked != is_bias_stacked:
                yield f"`stacks` names only one of {kernel.variable.path} and {bias.path}. Name both."

    def _kernel_problems(self, kernel: LeafSpec, bias: LeafSpec | None) -> Iterator[str]:
        if bias and bias.learner != self.learner:
            yield f"{kernel.path} is parted from its bias {bias.path}. Route both to the same learner."
        elif bias and bias.shape != kernel.shape[-1:]:
            yield (
                f"{kernel.path} has several output axes, or stacks layers. "
                "Name a stack in `stacks`, or route the layer to another learner."
            )
        sizes = _sizes(kernel, bias)
        factor_size = max(sizes.inputs, sizes.outputs)
        if factor_size > self.settings.max_factor_size:
            yield (
                f"{kernel.path} needs a factor of {factor_size} rows, above `max_factor_size` "
                f"({self.settings.max_factor_size}). Raise that, or route the layer to another learner."
            )

    def why_gradients_are_not_enough(self) -> str:
        return f"K-FAC needs the inputs of layers such as {self.leaves[-1].path}, and gradients alone do not hold them"

    def init(self, weights: Flat) -> KfacState:
        return self._as_stored(kronecker.init(self.factor_sizes))

    @staticmethod
    def slot_name(fields: tuple[str, ...]) -> str:
        return ".".join(fields).removeprefix("layers.")

    def probe(self) -> ByKernel:
        return {path: kronecker.no_moments(sizes) for path, sizes in self.factor_sizes.items()}

    def due(self, state: KfacState, clock: Clock) -> jax.Array:
        return kronecker.is_due(state.factor_age, self._settings_at(clock).factor_period)

    def watch(self, loss: Callable[[Flat], T], weights: Flat, probe: ByKernel, due: jax.Array) -> T:
        kernels: dict[str, jax.Array] = {}
        layer_axes: dict[str, int | None] = {}
        probes: dict[str, taps.Probe] = {}
        for kernel in self.layers:
            path = kernel.variable.path
            kernels[path] = weights[kernel.variable.key]
            layer_axes[path] = kernel.layer_axis
            padded_probe = _pad_to_stack(kernel, taps.Probe(probe[kernel.path], due))
            if path in probes:  # several spans of one stack fill different layers of its probe
                padded_probe = jax.tree.map(jnp.add, probes[path], padded_probe)
            probes[path] = padded_probe

        def loss_of_kernels(kernels: dict[str, jax.Array]) -> T:
            return loss(weights | by_key(kernels))

        return taps.tapped(loss_of_kernels, kernels, layer_axes, probes)

    # G, the factor of the outputs, is quadratic in each microbatch's share of the loss, and linear in the rows of all
    # microbatches that count.
    def weigh(self, statistics: ByKernel, weight: jax.Array) -> ByKernel:
        return _scale_outputs(statistics, weight**2)

    def normalize(self, total: ByKernel, weights: jax.Array) -> ByKernel:
        counted_microbatches = jnp.sum(weights != 0)
        return _scale_outputs(total, counted_microbatches / jnp.sum(weights) ** 2)

    def apply(self, state: KfacState, update: Update) -> tuple[KfacState, Update]:
        settings = self._settings_at(update.clock)
        moments = update.step.statistics[self.learner, self.name]
        state = kronecker.refresh(self._layers_first(state), moments, settings)

        learning_rate = value_at(self.options.optimizer.rate or 0.0, update.clock)
        matrices = kronecker.precondition(state, self._to_matrices(update.updates), settings, learning_rate)
        natural_grads = self._from_matrices(matrices)
        return self._as_stored(state), update.with_updates(
            placing.constrain_to_state_sharding(self.plan, natural_grads)
        )

    def _to_matrices(self, grads: Flat) -> dict[str, jax.Array]:
        """Returns for each kernel a matrix, or a stack of them, with the bias as the last row."""
        # A stack's biases may be cut into other spans than its kernels, so they are put together first.
        bias_grads = {key: grads[key] for key in self._bias_keys}
        biases = codec.put(self.plan, self._zero_biases(), bias_grads)

        matrices = {}
        for kernel, bias in self.layers.items():
            sizes = self.factor_sizes[kernel.path]
            layers_first = jnp.moveaxis(grads[kernel.key], kernel.layer_axis or 0, 0)
            matrix = layers_first.reshape(*sizes.stack, -1, sizes.outputs)
            if bias:
                all_bias_rows = jnp.moveaxis(biases[bias.key], self._layer_axis(bias), 0)
                bias_row = all_bias_rows[_layer_slice(kernel)]
                matrix = jnp.concatenate([matrix, bias_row[..., None, :]], axis=-2)
            matrices[kernel.path] = matrix
        return matrices

    def _from_matrices(self, matrices: dict[str, jax.Array]) -> Flat:
        """Returns the kernels and the biases in the matrices. It is the reverse of `_to_matrices`."""
        kernels = {}
        biases = self._zero_biases()
        for kernel, bias in self.layers.items():
            matrix = matrices[kernel.path]
            if bias:
                bias_row = matrix[..., -1, :]
                matrix = matrix[..., :-1, :]
                all_bias_rows = jnp.moveaxis(biases[bias.key], self._layer_axis(bias), 0)
                all_bias_rows = all_bias_rows.at[_layer_slice(kernel)].set(bias_row)
                biases[bias.key] = jnp.moveaxis(all_bias_rows, 0, self._layer_axis(bias))
            layers_first = matrix.reshape(self.factor_sizes[kernel.path].stack + kernel.layer_shape)
            kernels[kernel.key] = jnp.moveaxis(layers_first, 0, kernel.layer_axis or 0)
        return kernels | codec.take(self.plan, biases, self._bias_keys)

    @property
    def _bias_keys(self) -> list[LeafKey]:
        return [leaf.key for leaf in self.leaves if leaf not in self.layers]

    def _zero_biases(self) -> Flat:
        """Returns zeros for each variable that holds biases."""
        return {bias.key: jnp.zeros(bias.shape, upcast_dtype(bias.dtype)) for bias in self.layers.values() if bias}

    def _layer_axis(self, variable: LeafSpec) -> int:
        return self.plan.leaves_by_variable[variable.key][0].layer_axis or 0

    def _layers_first(self, state: KfacState) -> KfacState:
        """Returns a stored state with the layers of each span along the first axis, where `kronecker` wants them."""
        return self._map_spans(lambda span, array: jnp.moveaxis(array, span.axis_in(array.shape), 0), state)

    def _as_stored(self, state: KfacState) -> KfacState:
        """Returns the state with the layers back on the axis on which they are stored."""
        return self._map_spans(lambda span, array: jnp.moveaxis(array, 0, span.axis_for(array.shape[1:])), state)

    def _map_spans(self, function: Callable[[LeafSpec, jax.Array], jax.Array], state: KfacState) -> KfacState:
        """Returns the state with `function(span, array)` in the place of each array that belongs to a span."""
        layer_states = dict(state.layers)
        for kernel in self.layers:
            if kernel.layers:
                layer_states[kernel.path] = jax.tree.map(functools.partial(function, kernel), state.layers[kernel.path])
        return state._replace(layers=layer_states)

    def metrics(self) -> dict[str, Metric]:
        return {
            "damping": lambda _, clock: jnp.asarray(self._settings_at(clock).damping, self.plan.real),
            "factor_period": lambda _, clock: self._settings_at(clock).factor_period,
            "inverse_period": lambda _, clock: self._settings_at(clock).inverse_period,
        }

    def _settings_at(self, clock: Clock) -> kronecker.Settings:
        settings = self.settings
        return kronecker.Settings(
            damping=value_at(settings.damping, clock),
            factor_decay=value_at(settings.factor_decay, clock),
            factor_period=_whole_period(value_at(settings.factor_period, clock)),
            inverse_period=_whole_period(value_at(settings.inverse_period, clock)),
            kl_clip=None if settings.kl_clip is None else value_at(settings.kl_clip, clock),
        )


def _whole_period(period: ArrayLike) -> jax.Array:
    # 100 * 0.1 may come out as 9.999999 in float32, which should not be truncated to 9.
    return jnp.maximum(jnp.int32(period * (1 + 4e-7)), 1)


def _is_kernel(leaf: LeafSpec) -> bool:
    return leaf.name == "kernel" and len(leaf.layer_shape) >= 2


def _sibling(leaves: Mapping[LeafKey, LeafSpec], leaf: LeafSpec, name: str) -> LeafSpec | None:
    """Returns the parameter of this name in the same module as the leaf, if there is one."""
    return leaves.get((PARAMS, leaf.path.removesuffix(leaf.name) + name))


def _why_not_served(leaves: Mapping[LeafKey, LeafSpec], leaf: LeafSpec) -> str:
    kernel = _sibling(leaves, leaf, "kernel") if leaf.name == "bias" else None
    if kernel:
        return f"{leaf.path} is parted from its kernel {kernel.path}. Route both to the same learner."
    return f"{leaf.path} is no Dense or Conv layer's kernel or bias. Route it to another learner."


def _sizes(kernel: LeafSpec, bias: LeafSpec | None) -> Sizes:
    *input_shape, outputs = kernel.layer_shape
    inputs = math.prod(input_shape)
    if bias is not None:
        inputs += 1
    stack = (len(kernel.layers),) if kernel.layers else ()
    return Sizes(stack, inputs, outputs)


def _layer_slice(kernel: LeafSpec) -> slice:
    """Returns the slice of a span's layers in its stack. For any other leaf, the slice takes everything."""
    if not kernel.layers:
        return slice(None)
    return slice(kernel.start, kernel.start + len(kernel.layers))


def _pad_to_stack(kernel: LeafSpec, probe: taps.Probe) -> taps.Probe:
    """Returns a span's probe with an entry for each layer of the whole stack. The other layers are never due."""
    if not kernel.layers:
        return probe
    depth = kernel.variable.shape[kernel.axis]
    layers_before = kernel.start
    layers_after = depth - layers_before - len(kernel.layers)
    padding = (layers_before, layers_after)

    def pad_first_axis(array: jax.Array) -> jax.Array:
        return jnp.pad(array, [padding] + [(0, 0)] * (array.ndim - 1))

    is_in_span = np.pad(np.ones(len(kernel.layers), bool), padding)
    return taps.Probe(jax.tree.map(pad_first_axis, probe.moments), probe.due & is_in_span)


def _scale_outputs(statistics: ByKernel, factor: jax.Array) -> ByKernel:
    return {path: moments._replace(outputs=factor * moments.outputs) for path, moments in statistics.items()}
