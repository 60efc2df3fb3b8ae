"""A task on a mesh."""

import contextlib
import functools
import math

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from learners.adapters.nnx import ModelView
from learners.core.plan import PyTree
from learners.core.updating.metrics import Metrics, take_aux
from learners.errors import ConfigError
from learners.jobs.meshes import MODEL_AXES, sharded_shapes
from learners.jobs.task import Task
from learners.learner import CompositeLearner, Inputs, LossFunction
from learners.variables.binding import bind
from learners.variables.containers import Variables
from learners.variables.state import LearnerState


class Job:
    """A task on a mesh, with Linen and NNX reduced to the same pure functions of variables."""

    def __init__(self, task: Task, learner: CompositeLearner, mesh: Mesh | AbstractMesh | None) -> None:
        """With no mesh it runs on one device, and the config's sharding is left aside."""
        self.task, self.learner, self._mesh = task, learner, mesh
        with self.context():
            made = nnx.eval_shape(lambda: task.init(jax.random.key(0)))
        self._view = ModelView(made) if isinstance(made, nnx.Module) else None
        self.shapes = sharded_shapes(learner, self._view.variables if self._view else made, mesh)
        self.plan = bind(learner.config, self.shapes).plan
        self.loss: LossFunction = self._view.functional(task.loss, self.plan) if self._view else task.loss
        self._axes = tuple(axis for axis in mesh.axis_names if axis not in MODEL_AXES) if mesh else ()
        self._ways = math.prod(mesh.shape[axis] for axis in self._axes) if mesh else 1

    def context(self) -> contextlib.AbstractContextManager[object]:
        """Lets a model use its sharding annotations, or ignore them if there is no mesh."""
        return jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh) if self._mesh else nnx.use_eager_sharding(False)

    def _rows_split(self, split: bool = True) -> Sharding:
        if self._mesh is None:
            return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return NamedSharding(self._mesh, PartitionSpec(self._axes if split else None))

    def create(self, seed: int) -> PyTree:
        """The first variables, made in their shards."""

        def make() -> PyTree:
            with self.context():
                made = self.task.init(jax.random.key(seed))
            return Variables(ModelView(made).variables if self._view else made).leaves

        binding = bind(self.learner.config, self.shapes)
        return binding.variables.rebuild(jax.jit(make, out_shardings=binding.variable_shardings())())

    def step(self, seed: int, inputs: Inputs = None) -> jax.stages.Wrapped:
        """The jitted `(variables, state, batch) -> (variables, state, metrics)`."""

        def step(variables: PyTree, state: LearnerState, batch: PyTree) -> tuple[PyTree, LearnerState, Metrics]:
            with self.context():
                key = jax.random.fold_in(jax.random.key(seed), 1)
                variables, state, metrics = self.learner.step(
                    self.loss, variables, state, batch, key=key, inputs=inputs or None
                )
            take_aux(metrics)
            return variables, state, metrics

        return jax.jit(step, donate_argnums=(0, 1))

    @functools.cached_property
    def batch_shapes(self) -> PyTree:
        size, parts = self.task.batch_size, self._ways * self.learner.config.microbatches
        if size % parts:
            raise ConfigError(
                f"A batch of {size} does not divide over {self._ways} devices times "
                f"{self.learner.config.microbatches} microbatches. Make the batch size a multiple of {parts}."
            )
        split = self._rows_split()

        def shape(row: np.ndarray) -> jax.ShapeDtypeStruct:
            if np.shape(row)[:1] != (1,):
                raise ConfigError(
                    f"Asked for one row, the task's `batch` gave the shape {np.shape(row)}. Apply `rows`."
                )
            return jax.ShapeDtypeStruct(
                (size, *row.shape[1:]), jax.dtypes.canonicalize_dtype(row.dtype), sharding=split
            )

        return jax.tree.map(shape, self.task.batch(0, slice(0, 1)))

    def batch(self, step: int) -> PyTree:
        """One step's batch, of which this host loads only the rows that its devices need."""
        shapes, structure = jax.tree.flatten(self.batch_shapes)
        rows = functools.cache(lambda start, stop: jax.tree.leaves(self.task.batch(step, slice(start, stop))))

        def assemble(index: int, shape: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.make_array_from_callback(
                shape.shape,
                shape.sharding,
                lambda at: rows(*at[0].indices(shape.shape[0])[:2])[index],  # type: ignore[index]
            )

        return jax.tree.unflatten(structure, [assemble(index, shape) for index, shape in enumerate(shapes)])

    def evaluate(self, variables: PyTree) -> dict[str, float]:
        """Means over the held-out batches."""
        results, sizes = [], [len(jax.tree.leaves(batch)[0]) for batch in self.task.held_out]
        for batch, size in zip(self.task.held_out, sizes, strict=True):
            results.append(self._evaluate(variables, jax.device_put(batch, self._rows_split(size % self._ways == 0))))
        return dict(jax.tree.map(lambda *values: float(np.average(values, weights=sizes)), *jax.device_get(results)))

    def evaluated_names(self) -> list[str]:
        """The keys of `evaluate`'s result."""
        return list(jax.eval_shape(self._evaluate, self.shapes, self.task.held_out[0]))

    @functools.cached_property
    def _evaluate(self) -> jax.stages.Wrapped:
        def evaluate(variables: PyTree, batch: PyTree) -> PyTree:
            assert self.task.evaluate is not None
            if self._view:
                variables = self._view.merge(variables)
                variables.eval()
            with self.context():
                return self.task.evaluate(variables, batch)

        return jax.jit(evaluate)
