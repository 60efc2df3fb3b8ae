"""A task, which is a model with its loss and its data, and a job, which is a task on a mesh."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from learners.core.gradients.loss import Loss
from learners.core.plan import Flat, LeafKey, PyTree
from learners.core.update.metrics import Metrics
from learners.errors import ConfigError, listing
from learners.flax.nnx_variables import ModelView
from learners.jobs.axes import AxisNames, AxisRules, TaskAxes, naming_missing_rules
from learners.jobs.meshes import sharded_shapes
from learners.learner import CompositeLearner, Inputs, LossFunction
from learners.reports.explain import Explanation
from learners.variables import deferred
from learners.variables.binding import bind
from learners.variables.hooks import AfterUpdate
from learners.variables.learner_state import LearnerState, arrays_of, with_arrays


class Stream(Protocol):
    """An iterator that can say where it is, and go back there. Grain's can."""

    def __next__(self) -> PyTree: ...
    def get_state(self) -> Any: ...
    def set_state(self, state: Any, /) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What there is to train. Its data comes from either `batch` or `stream`.

    Attributes:
        init: from a PRNG key to Linen variables or an NNX model. It runs under `jit`.
        loss: `loss(variables, batch, key)` for Linen, `loss(model, batch)` for NNX; a scalar or a `Loss`.
        batch_size: the rows of one step's batch, over all hosts.
        batch: `batch(step, rows)` gives that slice of the step's batch as NumPy arrays. It depends on nothing else,
            which is what makes a resumed run exact, and lets each host load its own rows.
        stream: a Grain iterator, or any iterator with `get_state` and `set_state`. It gives this host's share of each
            batch: `batch_size / jax.process_count()` rows. Its state is saved with each checkpoint.
        evaluate: `evaluate(variables or model, batch)` gives mean metrics. An NNX model comes in evaluation mode.
        held_out: the batches to evaluate on.
        after_update: the hook of `CompositeLearner.step`. For NNX its variables are the model's `nnx.State`.
        on_log: `on_log(step, metrics)` gets each line of `metrics.jsonl`, on process 0. It is for a tracker.
        batch_axes: the mesh axis that splits the batch, or several. By default, all but `model` and `tensor`.
        axis_rules: Flax's logical axis rules, such as `[("embed", "fsdp"), ("mlp", "tp")]`. They are in force wherever
            the model is built or run. A mesh must have every axis that they or `batch_axes` name.
        name: a run stores it, and tells you if it is resumed with a task of another name. `--task` sets it.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> from flax import nnx
        >>> task = learners.Task(
        ...     init=lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)),
        ...     loss=lambda model, x: jnp.mean((model(x) - x) ** 2),
        ...     batch_size=32,
        ...     batch=lambda step, rows: np.random.default_rng(step).standard_normal((32, 4), np.float32)[rows],
        ... )
        >>> task.batch(0, slice(8)).shape
        (8, 4)
    """

    init: Callable[[jax.Array], PyTree]
    loss: Callable[..., Loss | jax.Array]
    batch_size: int
    batch: Callable[[int, slice], PyTree] | None = None
    stream: Stream | None = None
    evaluate: Callable[[PyTree, PyTree], Mapping[str, ArrayLike]] | None = None
    held_out: Sequence[PyTree] = ()
    on_log: Callable[[int, Mapping[str, float]], object] | None = None
    after_update: AfterUpdate | None = None
    batch_axes: AxisNames | None = None
    axis_rules: AxisRules = ()
    name: str | None = None

    def __post_init__(self) -> None:
        axes_of_task(self)  # refuses what it cannot read
        if self.stream is None and self.batch is None:
            raise ConfigError("A Task needs data: give `batch` or `stream`.")
        if self.stream is not None and self.batch is not None:
            raise ConfigError("A Task takes either `batch` or `stream`, not both.")
        lacking = [name for name in ("__next__", "get_state", "set_state") if not hasattr(self.stream, name)]
        if self.stream is not None and lacking:
            raise ConfigError(
                f"A Task's `stream` must be an iterator with `get_state` and `set_state`, so that a run can resume; "
                f"a {type(self.stream).__name__} has no `{lacking[0]}`. For a Grain dataset, pass `iter(dataset)`."
            )


def axes_of_task(task: Task) -> TaskAxes:
    return TaskAxes.read(task.batch_axes, task.axis_rules)


class Job:
    """A task on a mesh, with Linen and NNX reduced to the same pure functions of variables."""

    def __init__(
        self,
        task: Task,
        learner: CompositeLearner,
        mesh: Mesh | AbstractMesh | None,
        inputs: Inputs = None,
    ) -> None:
        """With no mesh it runs on one device, and the config's sharding is left aside."""
        self.task, self.learner, self._mesh, self.inputs = task, learner, mesh, inputs or {}
        self.axes = axes_of_task(task)
        if mesh is not None:
            self.axes.check(mesh.shape)
        with self.context(), naming_missing_rules():
            made = nnx.eval_shape(lambda: task.init(jax.random.key(0)), graph=True)
        with self.axes.rules_in_force():
            self._view = ModelView(made) if isinstance(made, nnx.Module) else None
            self.shapes = sharded_shapes(learner, self._view.described() if self._view else made, mesh, self.axes)
            self.binding = bind(learner.config, self.shapes)
        self.plan = self.binding.plan
        self.loss: LossFunction = self._view.functional(task.loss, self.plan) if self._view else task.loss
        self._batch_axes = self.axes.splitting_batch(mesh.axis_names) if mesh else ()
        self._ways = math.prod(mesh.shape[axis] for axis in self._batch_axes) if mesh else 1

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Lets a model use its sharding annotations, or ignore them if there is no mesh.

        Code that only reads the annotations, such as `learner.init` or a restore, needs `axes.rules_in_force` alone.
        """
        mesh = self._mesh
        on_mesh = jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else nnx.use_eager_sharding(False)
        with on_mesh, self.axes.rules_in_force():
            yield

    def explain(self) -> Explanation:
        with self.axes.rules_in_force():
            return self.learner.explain(self.shapes)

    def _rows_split(self, split: bool = True) -> Sharding:
        if self._mesh is None:
            return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return NamedSharding(self._mesh, PartitionSpec(self._batch_axes if split else None))

    def create(self, seed: int) -> PyTree:
        """The first variables, made in their shards."""
        return self.binding.variables.rebuild(self.first_values(seed, self.binding.variables.leaves))

    def first_values(self, seed: int, keys: Collection[LeafKey]) -> Flat:
        """Those of some variables."""

        def build() -> PyTree:
            with self.context():
                return self.task.init(jax.random.key(seed))

        return deferred.values(build, keys, self.binding.variable_shardings())

    @functools.cached_property
    def local_devices(self) -> list[jax.Device]:
        """Those of this host that the job runs on."""
        return list(self._rows_split().addressable_devices)

    def step(self, seed: int) -> jax.stages.Wrapped:
        """The jitted `(variables, state, batch) -> (variables, state, metrics)`."""
        learner_step = functools.partial(self.learner.step, self.loss)
        return jax.jit(functools.partial(self.apply, learner_step, seed), donate_argnums=(0, 1))

    def apply(
        self, learner_step: Callable[..., Any], seed: int, variables: PyTree, state: LearnerState, batch: PyTree
    ) -> tuple[PyTree, LearnerState, Metrics]:
        """Calls a learner's `step`, to which the loss is bound, on this job's mesh and with its inputs and hook."""
        for array in jax.tree.leaves(batch):
            if array.shape[:1] != (self.task.batch_size,):
                raise ConfigError(
                    f"The task gave an array of shape {array.shape}, but its `batch_size` is {self.task.batch_size}."
                )
        with self.context():
            key = jax.random.fold_in(jax.random.key(seed), 1)
            variables, new_state, metrics = learner_step(
                variables, state, batch, key=key, inputs=self.inputs, after_update=self.task.after_update
            )
        metrics.pop("aux", None)
        return variables, with_arrays(state, arrays_of(new_state)), metrics

    @functools.cached_property
    def _batch_sharding(self) -> Sharding:
        size, (count, group_size) = self.task.batch_size, self.learner.config.parts_of_a_batch
        parts = self._ways * count * group_size
        if size % parts:
            along = f" along {listing(self._batch_axes)}" if self._batch_axes else ""
            raise ConfigError(
                f"A batch of {size} does not divide over {self._ways} devices{along} times "
                f"{count} microbatches{f' of groups of {group_size}' if group_size > 1 else ''}. "
                f"Make the batch size a multiple of {parts}."
            )
        return self._rows_split()

    @functools.cached_property
    def batch_shapes(self) -> PyTree:
        sharding, stream = self._batch_sharding, self.task.stream
        if stream is None:
            rows = self.rows(0, 0, 1)
        else:
            state, rows = copy.deepcopy(stream.get_state()), next(stream)
            stream.set_state(state)

        def shape(row: np.ndarray) -> jax.ShapeDtypeStruct:
            if stream is None and np.shape(row)[:1] != (1,):
                raise ConfigError(
                    f"Asked for one row, the task's `batch` gave the shape {np.shape(row)}. Apply `rows`."
                )
            dtype = jax.dtypes.canonicalize_dtype(row.dtype)
            return jax.ShapeDtypeStruct((self.task.batch_size, *row.shape[1:]), dtype, sharding=sharding)

        return jax.tree.map(shape, rows)

    def rows(self, step: int, start: int, stop: int) -> PyTree:
        assert self.task.batch is not None
        return self.task.batch(step, slice(start, stop))

    def batch(self, step: int) -> PyTree:
        """One step's batch, of which this host loads only the rows that its devices need."""
        batch_shapes = self.batch_shapes  # checks the task's rows, once
        if self._mesh is None:
            return self.rows(step, 0, self.task.batch_size)  # `jit` moves arrays to one device faster than we could
        shapes, structure = jax.tree.flatten(batch_shapes)
        rows = functools.cache(lambda start, stop: jax.tree.leaves(self.rows(step, start, stop)))

        def assemble(index: int, shape: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.make_array_from_callback(
                shape.shape,
                shape.sharding,
                lambda slices: rows(*slices[0].indices(shape.shape[0])[:2])[index],  # type: ignore[index]
            )

        return jax.tree.unflatten(structure, [assemble(index, shape) for index, shape in enumerate(shapes)])

    def placed(self, share: PyTree) -> PyTree:
        """The batch that all hosts' shares make together."""
        sharding, size, count = self._batch_sharding, self.task.batch_size, jax.process_count()
        for array in jax.tree.leaves(share):
            if array.dtype.kind in "OSU" or array.ndim == 0 or len(array) * count != size:
                raise ConfigError(
                    f"The task's stream gave an array of {array.dtype}{list(array.shape)}, but each of {count} hosts "
                    f"must give numbers in {size / count:g} rows. Batch it with `drop_remainder=True`."
                )
        if self._mesh is None:
            return share
        if count == 1:
            return jax.device_put(share, sharding)
        local = {index[0].indices(size) for index in sharding.addressable_devices_indices_map((size,)).values()}  # type: ignore[index]
        if count * sum(len(range(*rows)) for rows in local) == size:
            return jax.make_array_from_process_local_data(sharding, share)
        # A model axis spans hosts, so several need the same rows.
        whole = multihost_utils.process_allgather(share, tiled=True)
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), whole)

    def evaluate(self, variables: PyTree) -> dict[str, float]:
        """Means over the held-out batches."""
        results, sizes = [], [len(jax.tree.leaves(batch)[0]) for batch in self.task.held_out]
        for batch, size in zip(self.task.held_out, sizes, strict=True):
            results.append(self._evaluate(variables, jax.device_put(batch, self._rows_split(size % self._ways == 0))))
        return dict(jax.tree.map(lambda *values: float(np.average(values, weights=sizes)), *jax.device_get(results)))

    def evaluated_names(self) -> list[str]:
        """Returns the keys of `evaluate`'s result, and refuses one that is no dict of scalars."""
        scores = jax.eval_shape(self._evaluate, self.shapes, self.task.held_out[0])
        if not isinstance(scores, Mapping) or any(getattr(score, "shape", None) != () for score in scores.values()):
            raise ConfigError("A Task's `evaluate` must return a dict of scalars, such as {'loss': losses.mean()}.")
        return list(scores)

    @functools.cached_property
    def _evaluate(self) -> jax.stages.Wrapped:
        def evaluate(variables: PyTree, batch: PyTree) -> PyTree:
            assert self.task.evaluate is not None
            with self.context():
                if self._view:
                    variables = self._view.merge(variables)
                    variables.eval()
                return self.task.evaluate(variables, batch)

        return jax.jit(evaluate)
