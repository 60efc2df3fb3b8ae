"""K-FAC as a part: finds a learner's layers, reads its schedules, and joins each kernel with its bias."""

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
"""By the kernel's path."""


class Kfac(Observer):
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
        """The kernels that it preconditions, each with the variable that holds its bias."""
        biases = {kernel: _sibling(self.plan.variables, kernel.variable, "bias") for kernel in self.leaves}
        return {kernel: bias for kernel, bias in biases.items() if _is_kernel(kernel)}

    @functools.cached_property
    def factor_sizes(self) -> dict[str, Sizes]:
        return {kernel.path: _sizes(kernel, bias) for kernel, bias in self.layers.items()}

    def problems(self) -> Iterator[str]:
        where, twin = f"learners.{self.learner}.kfac", self.plan.unrolled
        leaves = twin.owned[self.learner]
        layers = {kernel: _sibling(twin.by_key, kernel, "bias") for kernel in leaves if _is_kernel(kernel)}
        served = {*layers, *layers.values()}
        for leaf in leaves:
            if leaf in served:
                continue
            kernel = _sibling(twin.by_key, leaf, "kernel") if leaf.name == "bias" else None
            if kernel:
                yield f"{where}: {leaf.path} is parted from its kernel {kernel.path}. Route both to the same learner."
            else:
                yield f"{where}: {leaf.path} is no Dense or Conv layer's kernel or bias. Route it to another learner."
        for kernel, bias in layers.items():
            if bias and bias.learner != self.learner:
                yield f"{where}: {kernel.path} is parted from its bias {bias.path}. Route both to the same learner."
            elif bias and bias.shape != kernel.shape[-1:]:
                yield (
                    f"{where}: {kernel.path} has several output axes, or stacks layers. "
                    "Name a stack in `stacks`, or route the layer to another learner."
                )
            _, *rows = _sizes(kernel, bias)
            if max(rows) > self.settings.max_factor_size:
                yield (
                    f"{where}: {kernel.path} needs a factor of {max(rows)} rows, above `max_factor_size` "
                    f"({self.settings.max_factor_size}). Raise that, or route the layer to another learner."
                )
        for kernel, bias in self.layers.items():
            if bias and (kernel.position is None) != (self.plan.within[bias.key][0].position is None):
                yield f"{where}: `stacks` names only one of {kernel.variable.path} and {bias.path}. Name both."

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
        probes: dict[str, taps.Probe] = {}
        for kernel in self.layers:
            path = kernel.variable.path
            kernels[path] = weights[kernel.variable.key]
            own = _in_its_stack(kernel, taps.Probe(probe[kernel.path], due))
            # Several spans of one stack fill different layers of its probe.
            probes[path] = jax.tree.map(jnp.add, probes[path], own) if path in probes else own
        axes = {kernel.variable.path: kernel.layer_axis for kernel in self.layers}
        return taps.tapped(lambda kernels: loss(weights | by_key(kernels)), kernels, axes, probes)

    # G is quadratic in each microbatch's share of the loss, and linear in the rows of all that count.
    def weigh(self, statistics: ByKernel, weight: jax.Array) -> ByKernel:
        return _scale_outputs(statistics, weight**2)

    def normalize(self, total: ByKernel, weights: jax.Array) -> ByKernel:
        return _scale_outputs(total, jnp.sum(weights != 0) / jnp.sum(weights) ** 2)

    def apply(self, state: KfacState, update: Update) -> tuple[KfacState, Update]:
        clock, now = update.clock, self._settings_at(update.clock)
        state = kronecker.refresh(self._layers_first(state), update.step.statistics[self.learner, self.name], now)
        rate = value_at(self.options.optimizer.rate or 0.0, clock)
        natural = self._parted(kronecker.precondition(state, self._joined(update.updates), now, rate))
        return self._as_stored(state), update.with_updates(placing.constrain_to_state_sharding(self.plan, natural))

    def _joined(self, grads: Flat) -> dict[str, jax.Array]:
        """For each kernel a matrix, or a stack of them, with the bias as the last row."""
        # A stack's biases may be cut into other spans than its kernels, so they are put together first.
        biases = codec.put(self.plan, self._zero_biases(), {key: grads[key] for key in self._bias_leaves})
        joined = {}
        for kernel, bias in self.layers.items():
            stack, _, outputs = self.factor_sizes[kernel.path]
            matrix = jnp.moveaxis(grads[kernel.key], kernel.layer_axis or 0, 0).reshape(*stack, -1, outputs)
            if bias:
                row = jnp.moveaxis(biases[bias.key], self._layer_axis(bias), 0)[_layers_of(kernel)]
                matrix = jnp.concatenate([matrix, row[..., None, :]], axis=-2)
            joined[kernel.path] = matrix
        return joined

    def _parted(self, joined: dict[str, jax.Array]) -> Flat:
        """The reverse of `_joined`."""
        kernels, biases = {}, self._zero_biases()
        for kernel, bias in self.layers.items():
            matrix, stack = joined[kernel.path], self.factor_sizes[kernel.path].stack
            if bias:
                rows = jnp.moveaxis(biases[bias.key], self._layer_axis(bias), 0)
                matrix, rows = matrix[..., :-1, :], rows.at[_layers_of(kernel)].set(matrix[..., -1, :])
                biases[bias.key] = jnp.moveaxis(rows, 0, self._layer_axis(bias))
            kernels[kernel.key] = jnp.moveaxis(matrix.reshape(stack + kernel.layer_shape), 0, kernel.layer_axis or 0)
        return kernels | codec.take(self.plan, biases, self._bias_leaves)

    @property
    def _bias_leaves(self) -> list[LeafKey]:
        return [leaf.key for leaf in self.leaves if leaf not in self.layers]

    def _zero_biases(self) -> Flat:
        return {bias.key: jnp.zeros(bias.shape, upcast_dtype(bias.dtype)) for bias in self.layers.values() if bias}

    def _layer_axis(self, variable: LeafSpec) -> int:
        return self.plan.within[variable.key][0].layer_axis or 0

    def _layers_first(self, state: KfacState) -> KfacState:
        return self._map_spans(lambda span, x: jnp.moveaxis(x, span.axis_in(x.shape), 0), state)

    def _as_stored(self, state: KfacState) -> KfacState:
        return self._map_spans(lambda span, x: jnp.moveaxis(x, 0, span.axis_for(x.shape[1:])), state)

    def _map_spans(self, function: Callable[[LeafSpec, jax.Array], jax.Array], state: KfacState) -> KfacState:
        stacked = (kernel for kernel in self.layers if kernel.layers)
        moved = {
            span.path: jax.tree.map(functools.partial(function, span), state.layers[span.path]) for span in stacked
        }
        return state._replace(layers=state.layers | moved)

    def metrics(self) -> dict[str, Metric]:
        return {
            "damping": lambda _, clock: jnp.asarray(self._settings_at(clock).damping, self.plan.real),
            "factor_period": lambda _, clock: self._settings_at(clock).factor_period,
            "inverse_period": lambda _, clock: self._settings_at(clock).inverse_period,
        }

    def _settings_at(self, clock: Clock) -> kronecker.Settings:
        def period(value: ArrayLike) -> jax.Array:
            # 100 * 0.1 may come out as 9.999999 in float32, which should not be truncated to 9.
            return jnp.maximum(jnp.int32(value * (1 + 4e-7)), 1)

        settings = self.settings
        return kronecker.Settings(
            damping=value_at(settings.damping, clock),
            factor_decay=value_at(settings.factor_decay, clock),
            factor_period=period(value_at(settings.factor_period, clock)),
            inverse_period=period(value_at(settings.inverse_period, clock)),
            kl_clip=None if settings.kl_clip is None else value_at(settings.kl_clip, clock),
        )


def _is_kernel(leaf: LeafSpec) -> bool:
    return leaf.name == "kernel" and len(leaf.layer_shape) >= 2


def _sibling(leaves: Mapping[LeafKey, LeafSpec], leaf: LeafSpec, name: str) -> LeafSpec | None:
    return leaves.get((PARAMS, leaf.path.removesuffix(leaf.name) + name))


def _sizes(kernel: LeafSpec, bias: LeafSpec | None) -> Sizes:
    *inputs, outputs = kernel.layer_shape
    return Sizes((len(kernel.layers),) if kernel.layers else (), math.prod(inputs) + (bias is not None), outputs)


def _layers_of(kernel: LeafSpec) -> slice:
    return slice(kernel.start, kernel.start + len(kernel.layers)) if kernel.layers else slice(None)


def _in_its_stack(kernel: LeafSpec, probe: taps.Probe) -> taps.Probe:
    """A span's probe with an entry for each layer of the whole stack. The other layers are never due."""
    if not kernel.layers:
        return probe
    around = kernel.start, kernel.variable.shape[kernel.axis] - kernel.start - len(kernel.layers)
    moments = jax.tree.map(lambda x: jnp.pad(x, [around, *[(0, 0)] * (x.ndim - 1)]), probe.moments)
    return taps.Probe(moments, probe.due & np.pad(np.ones(len(kernel.layers), bool), around))


def _scale_outputs(statistics: ByKernel, factor: jax.Array) -> ByKernel:
    return {path: moments._replace(outputs=factor * moments.outputs) for path, moments in statistics.items()}
