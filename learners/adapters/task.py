"""A model with its loss and data, as `learners train`, `explain` and `fit` take it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from learners.adapters.nnx import ModelView
from learners.core import sharding
from learners.core.plan import PARAMS, Leaf
from learners.errors import ConfigError
from learners.learner import CompositeLearner, LossFunction
from learners.variables.binding import bind
from learners.variables.containers import Variables

_MODEL_AXES = ("model", "tensor")
"""Every other mesh axis splits the batch."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What there is to train.

    Attributes:
        init: from a PRNG key to Linen variables or an NNX model. It runs under `jit`.
        loss: `loss(variables, batch, key)` for Linen, `loss(model, batch)` for NNX; a scalar or a `Loss`.
        batch_size: the rows of one step's batch, over all hosts.
        batch: `batch(step, rows)` gives that slice of the step's batch as NumPy arrays. It depends on nothing else,
            which is what makes a resumed run exact, and lets each host load its own rows.
        evaluate: `evaluate(variables or model, batch)` gives mean metrics. An NNX model comes in evaluation mode.
        held_out: the batches to evaluate on.
    """

    init: Callable[[jax.Array], Any]
    loss: Callable[..., Any]
    batch_size: int
    batch: Callable[[int, slice], Any]
    evaluate: Callable[[Any, Any], Mapping[str, Any]] | None = None
    held_out: Sequence[Any] = ()


def parse_mesh(text: str) -> dict[str, int]:
    pairs = [[word.strip() for word in part.split("=")] for part in text.split(",")]
    sizes = {p[0]: int(p[1]) for p in pairs if len(p) == 2 and p[0].isidentifier() and p[1].isdecimal() and int(p[1])}
    if len(sizes) < len(pairs):
        raise ConfigError(f"Cannot read the mesh '{text}'. Give each axis once, with its size: data=2,model=4.")
    return sizes


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), devices=devices)


def sharded_shapes(learner: CompositeLearner, variables: Any, mesh: Mesh | AbstractMesh | None) -> Any:
    """The variables as shapes with their shardings on a mesh.

    Unless the model or the config shards something, parameters are split along the mesh axes `model` and `fsdp`.
    """
    if mesh is None:
        return variables
    view = Variables(variables)

    def shapes(specs: Mapping[Any, PartitionSpec]) -> Any:
        def shape(key: Any, x: Any) -> jax.ShapeDtypeStruct:
            own = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(key, own)))

        return view.rebuild({key: shape(key, value) for key, value in view.leaves.items()})

    plan = bind(learner.config, shapes({})).plan
    if learner.config.sharding.rules or any(any(spec or ()) for spec in plan.specs.values()):
        return shapes(plan.specs)  # type: ignore[arg-type]
    return shapes({leaf.key: _default_spec(leaf, mesh) for leaf in plan.leaves if leaf.collection == PARAMS})


def _default_spec(leaf: Leaf, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    split: list[tuple[str, ...]] = [()] * len(leaf.shape)
    for axis in _MODEL_AXES:
        if axis in mesh.shape and len(split) > 1 and not split[-1] and leaf.shape[-1] % mesh.shape[axis] == 0:
            split[-1] = (axis,)
    return sharding.split_over(mesh.abstract_mesh, sharding.to_spec(split), leaf.shape, {"fsdp"} & {*mesh.axis_names})


class Job:
    """A task on a mesh, with Linen and NNX reduced to the same pure functions of variables."""

    def __init__(self, task: Task, learner: CompositeLearner, mesh: Any) -> None:
        """With no mesh it runs on one device, and the config's sharding is left aside."""
        self.task, self.learner, self._mesh = task, learner, mesh
        with self.context():
            made = nnx.eval_shape(lambda: task.init(jax.random.key(0)))
        self._view = ModelView(made) if isinstance(made, nnx.Module) else None
        self.shapes = sharded_shapes(learner, self._view.variables if self._view else made, mesh)
        self.plan = bind(learner.config, self.shapes).plan
        self.loss: LossFunction = self._view.functional(task.loss, self.plan) if self._view else task.loss
        self._axes = tuple(axis for axis in mesh.axis_names if axis not in _MODEL_AXES) if mesh else ()
        self._ways = math.prod(mesh.shape[axis] for axis in self._axes)

    def context(self) -> Any:
        """Lets a model use its sharding annotations, or ignore them if there is no mesh."""
        return jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh) if self._mesh else nnx.use_eager_sharding(False)

    def _rows_split(self, split: bool = True) -> Sharding:
        if self._mesh is None:
            return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return NamedSharding(self._mesh, PartitionSpec(self._axes if split else None))

    def create(self, seed: int) -> Any:
        """The first variables, made in their shards."""

        def make() -> Any:
            with self.context():
                made = self.task.init(jax.random.key(seed))
            return Variables(ModelView(made).variables if self._view else made).leaves

        binding = bind(self.learner.config, self.shapes)
        return binding.variables.rebuild(jax.jit(make, out_shardings=binding.variable_shardings())())

    def step(self, seed: int) -> Any:
        """The jitted `(variables, state, batch) -> (variables, state, metrics)`."""

        def step(variables: Any, state: Any, batch: Any) -> Any:
            with self.context():
                key = jax.random.fold_in(jax.random.key(seed), 1)
                return self.learner.step(self.loss, variables, state, batch, key=key)

        return jax.jit(step, donate_argnums=(0, 1))

    @functools.cached_property
    def batch_shapes(self) -> Any:
        size, parts = self.task.batch_size, self._ways * self.learner.config.microbatches
        if size % parts:
            raise ConfigError(
                f"A batch of {size} does not divide over {self._ways} devices times "
                f"{self.learner.config.microbatches} microbatches. Make the batch size a multiple of {parts}."
            )
        split = self._rows_split()

        def shape(row: Any) -> jax.ShapeDtypeStruct:
            if np.shape(row)[:1] != (1,):
                raise ConfigError(
                    f"Asked for one row, the task's `batch` gave the shape {np.shape(row)}. Apply `rows`."
                )
            return jax.ShapeDtypeStruct(
                (size, *row.shape[1:]), jax.dtypes.canonicalize_dtype(row.dtype), sharding=split
            )

        return jax.tree.map(shape, self.task.batch(0, slice(0, 1)))

    def batch(self, step: int) -> Any:
        """One step's batch, of which this host loads only the rows that its devices need."""
        shapes, structure = jax.tree.flatten(self.batch_shapes)
        rows = functools.cache(lambda start, stop: jax.tree.leaves(self.task.batch(step, slice(start, stop))))

        def assemble(index: int, shape: Any) -> jax.Array:
            return jax.make_array_from_callback(
                shape.shape,
                shape.sharding,
                lambda at: rows(*at[0].indices(shape.shape[0])[:2])[index],  # type: ignore[index]
            )

        return jax.tree.unflatten(structure, [assemble(index, shape) for index, shape in enumerate(shapes)])

    def evaluate(self, variables: Any) -> dict[str, float]:
        """Means over the held-out batches."""
        results, sizes = [], [len(jax.tree.leaves(batch)[0]) for batch in self.task.held_out]
        for batch, size in zip(self.task.held_out, sizes, strict=True):
            results.append(self._evaluate(variables, jax.device_put(batch, self._rows_split(size % self._ways == 0))))
        return dict(jax.tree.map(lambda *values: float(np.average(values, weights=sizes)), *jax.device_get(results)))

    @functools.cached_property
    def _evaluate(self) -> Any:
        def evaluate(variables: Any, batch: Any) -> Any:
            assert self.task.evaluate is not None
            if self._view:
                variables = self._view.merge(variables)
                variables.eval()
            with self.context():
                return self.task.evaluate(variables, batch)

        return jax.jit(evaluate)
