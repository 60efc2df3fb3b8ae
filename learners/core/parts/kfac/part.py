"""K-FAC as a part: finds a learner's layers, reads its schedules, and joins each kernel with its bias."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config import schema
from learners.config.calls import Clock, value_at
from learners.core.parts.base import Metric, Observer, Update, by_key
from learners.core.parts.kfac import factors, taps
from learners.core.parts.kfac.factors import KfacState, Moments
from learners.core.placing import arrays
from learners.core.plan import PARAMS, Flat, Leaf
from learners.core.slots import Slot
from learners.optimizers.roles import Role

T = TypeVar("T")
Statistics = dict[str, Moments]
"""By the kernel's path."""


class Kfac(Observer):
    name = "kfac"
    title = "K-FAC"
    roles: ClassVar[Mapping[str, Role]] = {
        **dict.fromkeys(("matrix", "vectors", "values"), "factor"),
        **dict.fromkeys(("seen", "factor_age", "inverse_age"), "counter"),
    }
    not_in_optax = "kfac: optax never sees the layers' inputs"

    @staticmethod
    def wanted(config: schema.Config, options: schema.Learner) -> bool:
        return options.kfac is not None

    @property
    def settings(self) -> schema.Kfac:
        assert self.options.kfac is not None
        return self.options.kfac

    @functools.cached_property
    def layers(self) -> dict[Leaf, Leaf | None]:
        """The kernels that it preconditions, each with its bias."""
        kernels = (leaf for leaf in self.leaves if leaf.name == "kernel" and len(leaf.shape) >= 2)
        return {kernel: self._sibling(kernel, "bias") for kernel in kernels}

    @functools.cached_property
    def factor_sizes(self) -> dict[str, tuple[int, int]]:
        """For each kernel, the rows of A and of G."""
        return {
            kernel.path: (math.prod(kernel.shape[:-1]) + (bias is not None), kernel.shape[-1])
            for kernel, bias in self.layers.items()
        }

    def _sibling(self, leaf: Leaf, name: str) -> Leaf | None:
        return self.plan.by_key.get((PARAMS, leaf.path.removesuffix(leaf.name) + name))

    def problems(self) -> Iterator[str]:
        where, served = f"learners.{self.learner}.kfac", {*self.layers, *self.layers.values()}
        for path in sorted({leaf.position.stack.path for leaf in self.leaves if leaf.position}):
            yield f"{where}: {path} stacks layers, which K-FAC cannot see into. Route it to another learner."
        for leaf in self.leaves:
            if leaf in served:
                continue
            kernel = self._sibling(leaf, "kernel") if leaf.name == "bias" else None
            if kernel:
                yield f"{where}: {leaf.path} is parted from its kernel {kernel.path}. Route both to the same learner."
            else:
                yield f"{where}: {leaf.path} is no Dense or Conv layer's kernel or bias. Route it to another learner."
        for kernel, bias in self.layers.items():
            if bias and bias.learner != self.learner:
                yield f"{where}: {kernel.path} is parted from its bias {bias.path}. Route both to the same learner."
            elif bias and bias.shape != kernel.shape[-1:]:
                yield f"{where}: {kernel.path} has several output axes, or stacks layers. Route it to another learner."
            rows = max(self.factor_sizes[kernel.path])
            if rows > self.settings.max_factor_size:
                yield (
                    f"{where}: {kernel.path} needs a factor of {rows} rows, above `max_factor_size` "
                    f"({self.settings.max_factor_size}). Raise that, or route the layer to another learner."
                )

    def why_gradients_are_not_enough(self) -> str:
        return f"K-FAC needs the inputs of layers such as {self.leaves[-1].path}, and gradients alone do not hold them"

    def init(self, weights: Flat) -> KfacState:
        return factors.init(self.factor_sizes)

    def describe(self, state: KfacState) -> Iterator[tuple[Slot, Role | None]]:
        for slot, role in super().describe(state):
            yield slot._replace(name=slot.name.removeprefix("layers.")), role

    def probe(self) -> Statistics:
        return {path: factors.no_moments(*sizes) for path, sizes in self.factor_sizes.items()}

    def due(self, state: KfacState, clock: Clock) -> jax.Array:
        return factors.is_due(state.factor_age, self._settings_at(clock).factor_period)

    def watch(self, loss: Callable[[Flat], T], weights: Flat, probe: Statistics, due: jax.Array) -> T:
        kernels = {kernel.path: weights[kernel.key] for kernel in self.layers}
        probes = {path: taps.Probe(moments, due) for path, moments in probe.items()}
        return taps.tapped(lambda kernels: loss(weights | by_key(kernels)), kernels, probes)

    # G is quadratic in each microbatch's share of the loss, and linear in the rows of all that count.
    def weigh(self, statistics: Statistics, weight: jax.Array) -> Statistics:
        return _scale_outputs(statistics, weight**2)

    def normalize(self, total: Statistics, weights: jax.Array) -> Statistics:
        return _scale_outputs(total, jnp.sum(weights != 0) / jnp.sum(weights) ** 2)

    def apply(self, state: KfacState, update: Update) -> tuple[KfacState, Update]:
        grads, clock = update.direction, update.context.clock
        joined = {}
        for kernel, bias in self.layers.items():
            matrix = grads[kernel.key].reshape(-1, kernel.shape[-1])
            joined[kernel.path] = jnp.concatenate([matrix, grads[bias.key][None]]) if bias else matrix

        now = self._settings_at(clock)
        state = factors.refresh(state, update.context.statistics[self.name], now)
        joined = factors.precondition(state, joined, now, value_at(self.options.optimizer.rate or 0.0, clock))

        natural = {}
        for kernel, bias in self.layers.items():
            matrix = joined[kernel.path]
            if bias:
                matrix, natural[bias.key] = matrix[:-1], matrix[-1]
            natural[kernel.key] = matrix.reshape(kernel.shape)
        return state, update.along(arrays.like_state(self.plan, natural))

    def metrics(self) -> dict[str, Metric]:
        return {
            "damping": lambda _, clock: jnp.float32(self._settings_at(clock).damping),
            "factor_period": lambda _, clock: self._settings_at(clock).factor_period,
            "inverse_period": lambda _, clock: self._settings_at(clock).inverse_period,
        }

    def _settings_at(self, clock: Clock) -> factors.Settings:
        def period(value: ArrayLike) -> jax.Array:
            # 100 * 0.1 may come out as 9.999999 in float32, which should not be truncated to 9.
            return jnp.maximum(jnp.int32(value * (1 + 4e-7)), 1)

        settings = self.settings
        return factors.Settings(
            damping=value_at(settings.damping, clock),
            factor_decay=value_at(settings.factor_decay, clock),
            factor_period=period(value_at(settings.factor_period, clock)),
            inverse_period=period(value_at(settings.inverse_period, clock)),
            kl_clip=None if settings.kl_clip is None else value_at(settings.kl_clip, clock),
        )


def _scale_outputs(statistics: Statistics, factor: jax.Array) -> Statistics:
    return {path: moments._replace(outputs=factor * moments.outputs) for path, moments in statistics.items()}
