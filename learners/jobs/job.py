"""Defines `Task`, a model with its loss and its data, and `Job`, which runs a task with a learner on a mesh."""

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
    """An iterator whose position can be saved and restored, as that of a Grain iterator can."""

    def __next__(self) -> PyTree: ...
    def get_state(self) -> Any: ...
    def set_state(self, state: Any, /) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A model with its loss and its data, for `train` and `fit`. The data comes from either `batch` or `stream`.

    Args:
        init: a function from a PRNG key to Linen variables or an NNX model. It runs under `jit`.
        loss: `loss(variables, batch, rng)` for Linen, or `loss(model, batch)` for NNX. It returns a scalar or a `Loss`.
        batch_size: the number of rows in one step's batch, over all hosts.
        batch: `batch(step, rows)` returns the slice `rows` of that step's batch, as NumPy arrays. It must depend on
            nothing else. That makes a resumed run exact, and lets each host load only its own rows.
        stream: a Grain iterator, or any iterator with `get_state` and `set_state`. It gives this host's share of each
            batch: `batch_size / jax.process_count()` rows. Its state is saved with each checkpoint.
        evaluate: `evaluate(variables or model, batch)` returns a dict of mean metrics. An NNX model is passed in
            evaluation mode.
        held_out: the batches to evaluate on.
        on_log: `on_log(step, metrics)` is called on process 0 with each line of metrics that goes to
            `metrics.jsonl`. Use it to feed an experiment tracker.
        after_update: the hook of `CompositeLearner.step`. For NNX, its variables are the model's `nnx.State`.
        batch_axes: the mesh axis that splits the batch, or several. By default, all but `model` and `tensor`.
        axis_rules: Flax's logical axis rules, such as `[("embed", "fsdp"), ("mlp", "tp")]`. They are in force wherever
            the model is built or run. A mesh must have every axis that they or `batch_axes` name.
        name: a name for the task. A run stores it, and tells you if it is resumed with a task of another name.
            `--task` sets it.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> from flax import nnx
        >>> task = learners.Task(
        ...     init=lambda rng: nnx.Linear(4, 4, rngs=nnx.Rngs(rng)),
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
        axes_of_task(self)  # raises if `batch_axes` or `axis_rules` is malformed
        if self.stream is None and self.batch is None:
            raise ConfigError("A Task needs data: give `batch` or `stream`.")
        if self.stream is not None and self.batch is not None:
            raise ConfigError("A Task takes either `batch` or `stream`, not both.")
        if self.stream is not None:
            _check_stream(self.stream)


def _check_stream(stream: object) -> None:
    for method in ("__next__", "get_state", "set_state"):
        if not hasattr(stream, method):
            raise ConfigError(
                "A Task's `stream` must be an iterator with `get_state` and `set_state`, so that a run can resume; "
                f"a {type(stream).__name__} has no `{method}`. For a Grain dataset, pass `iter(dataset)`."
            )


def axes_of_task(task: Task) -> TaskAxes:
    return TaskAxes.read(task.batch_axes, task.axis_rules)


class Job:
    """A task and a learner on a mesh. It offers the same pure functions of variables for Linen and for NNX.

    Without a mesh, the job runs on one device and ignores the config's sharding.

    Attributes:
        shapes: the model's variables as abstract arrays, with their shardings on the mesh.
        loss: the task's loss in Linen's form, `loss(variables, batch, rng)`.
    """

    def __init__(
        self,
        task: Task,
        learner: CompositeLearner,
        mesh: Mesh | AbstractMesh | None,
        inputs: Inputs = None,
    ) -> None:
        self.task = task
        self.learner = learner
        self.inputs = inputs or {}
        self.axes = axes_of_task(task)
        self._mesh = mesh
        self._batch_axes: tuple[str, ...] = ()
        self._batch_shards = 1
        if mesh is not None:
            self.axes.check(mesh.shape)
            self._batch_axes = self.axes.splitting_batch(mesh.axis_names)
            self._batch_shards = math.prod(mesh.shape[axis] for axis in self._batch_axes)

        with self.context(), naming_missing_rules():
            model = nnx.eval_shape(lambda: task.init(jax.random.key(0)), graph=True)
        with self.axes.rules_in_force():
            self._nnx_view = ModelView(model) if isinstance(model, nnx.Module) else None
            variables = self._nnx_view.described() if self._nnx_view else model
            self.shapes = sharded_shapes(learner, variables, mesh, self.axes)
            self.binding = bind(learner.config, self.shapes)
        self.plan = self.binding.plan
        self.loss: LossFunction = self._nnx_view.functional(task.loss, self.plan) if self._nnx_view else task.loss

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

    def _row_sharding(self, is_split: bool = True) -> Sharding:
        """Returns the sharding that splits an array's rows over the batch axes, or else replicates the array."""
        if self._mesh is None:
            return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return NamedSharding(self._mesh, PartitionSpec(self._batch_axes if is_split else None))

    def create(self, seed: int) -> PyTree:
        """Initialises all variables, directly in their shards."""
        variables = self.binding.variables
        return variables.rebuild(self.first_values(seed, variables.leaves))

    def first_values(self, seed: int, keys: Collection[LeafKey]) -> Flat:
        """Initialises only the variables with these keys, directly in their shards."""

        def build() -> PyTree:
            with self.context():
                return self.task.init(jax.random.key(seed))

        return deferred.values(build, keys, self.binding.variable_shardings())

    @functools.cached_property
    def local_devices(self) -> list[jax.Device]:
        """The devices of this host that the job runs on."""
        return list(self._row_sharding().addressable_devices)

    def step(self, seed: int) -> jax.stages.Wrapped:
        """Returns the jitted train step, `(variables, state, batch) -> (variables, state, metrics)`."""
        learner_step = functools.partial(self.learner.step, self.loss)
        train_step = functools.partial(self.apply, learner_step, seed)
        return jax.jit(train_step, donate_argnums=(0, 1))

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
            rng = jax.random.fold_in(jax.random.key(seed), 1)
            variables, new_state, metrics = learner_step(
                variables, state, batch, key=rng, inputs=self.inputs, after_update=self.task.after_update
            )
        metrics.pop("aux", None)
        return variables, with_arrays(state, arrays_of(new_state)), metrics

    @functools.cached_property
    def _batch_sharding(self) -> Sharding:
        """The sharding of a training batch. Raises a ConfigError if the batch does not divide evenly."""
        batch_size = self.task.batch_size
        microbatches, group_size = self.learner.config.parts_of_a_batch
        divisor = self._batch_shards * microbatches * group_size
        if batch_size % divisor:
            along = f" along {listing(self._batch_axes)}" if self._batch_axes else ""
            of_groups = f" of groups of {group_size}" if group_size > 1 else ""
            raise ConfigError(
                f"A batch of {batch_size} does not divide over {self._batch_shards} devices{along} times "
                f"{microbatches} microbatches{of_groups}. Make the batch size a multiple of {divisor}."
            )
        return self._row_sharding()

    @functools.cached_property
    def batch_shapes(self) -> PyTree:
        """One step's batch as abstract arrays, worked out from a sample of the task's data."""
        sharding = self._batch_sharding
        stream = self.task.stream
        sample = self.rows(step=0, start=0, stop=1) if stream is None else _peek(stream)

        def batch_shape(array: np.ndarray) -> jax.ShapeDtypeStruct:
            if stream is None and np.shape(array)[:1] != (1,):
                raise ConfigError(
                    f"Asked for one row, the task's `batch` gave the shape {np.shape(array)}. Apply `rows`."
                )
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            shape = (self.task.batch_size, *array.shape[1:])
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        return jax.tree.map(batch_shape, sample)

    def rows(self, step: int, start: int, stop: int) -> PyTree:
        """Loads some rows of a step's batch from the task's `batch` function."""
        assert self.task.batch is not None
        return _copy_numpy_arrays(self.task.batch(step, slice(start, stop)))

    def batch(self, step: int) -> PyTree:
        """Returns one step's batch, of which this host loads only the rows that its devices need."""
        batch_shapes = self.batch_shapes  # checks the task's rows, once
        if self._mesh is None:
            return self.rows(step, 0, self.task.batch_size)  # `jit` moves arrays to one device faster than we could

        @functools.cache  # one call to the task gives these rows of every array
        def load_rows(start: int, stop: int) -> list[np.ndarray]:
            return jax.tree.leaves(self.rows(step, start, stop))

        def load_shard(leaf_index: int, shard_index: Any) -> np.ndarray:
            start, stop, _ = shard_index[0].indices(self.task.batch_size)
            return load_rows(start, stop)[leaf_index]

        leaves, structure = jax.tree.flatten(batch_shapes)
        arrays = [
            jax.make_array_from_callback(leaf.shape, leaf.sharding, functools.partial(load_shard, leaf_index))
            for leaf_index, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, arrays)

    def placed(self, share: PyTree) -> PyTree:
        """Returns the global batch that this host's share of rows makes together with the other hosts' shares."""
        sharding = self._batch_sharding
        batch_size = self.task.batch_size
        host_count = jax.process_count()
        _check_share(share, batch_size, host_count)
        if self._mesh is None:
            return share
        if host_count == 1:
            return jax.device_put(share, sharding)
        if host_count * _count_local_rows(sharding, batch_size) == batch_size:
            return jax.make_array_from_process_local_data(sharding, share)

        # A model axis spans hosts, so several hosts need the same rows.
        def to_global_array(array: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        whole_batch = multihost_utils.process_allgather(share, tiled=True)
        return jax.tree.map(to_global_array, whole_batch)

    def evaluate(self, variables: PyTree) -> dict[str, float]:
        """Returns the mean of each metric over the held-out batches, which are weighted by their sizes."""
        sizes = [len(jax.tree.leaves(batch)[0]) for batch in self.task.held_out]
        scores = []
        for batch, size in zip(self.task.held_out, sizes, strict=True):
            sharding = self._row_sharding(is_split=size % self._batch_shards == 0)
            scores.append(self._evaluate(variables, jax.device_put(_copy_numpy_arrays(batch), sharding)))

        def weighted_mean(*values: np.ndarray) -> float:
            return float(np.average(values, weights=sizes))

        return dict(jax.tree.map(weighted_mean, *jax.device_get(scores)))

    def evaluated_names(self) -> list[str]:
        """Returns the names of the metrics that the task's `evaluate` gives, and checks that they are scalars."""
        scores = jax.eval_shape(self._evaluate, self.shapes, self.task.held_out[0])
        if not isinstance(scores, Mapping) or any(getattr(score, "shape", None) != () for score in scores.values()):
            raise ConfigError("A Task's `evaluate` must return a dict of scalars, such as {'loss': losses.mean()}.")
        return list(scores)

    @functools.cached_property
    def _evaluate(self) -> jax.stages.Wrapped:
        def evaluate(variables: PyTree, batch: PyTree) -> PyTree:
            assert self.task.evaluate is not None
            with self.context():
                if self._nnx_view is None:
                    return self.task.evaluate(variables, batch)
                model = self._nnx_view.merge(variables)
                model.eval()
                return self.task.evaluate(model, batch)

        return jax.jit(evaluate)


def _copy_numpy_arrays(batch: PyTree) -> PyTree:
    """Copies a task's NumPy arrays. JAX may still be reading one when the task fills it with the next batch."""
    return jax.tree.map(lambda array: np.array(array) if isinstance(array, np.ndarray) else array, batch)


def _peek(stream: Stream) -> PyTree:
    """Returns a stream's next batch, and puts the stream back to where it was."""
    state = copy.deepcopy(stream.get_state())
    batch = next(stream)
    stream.set_state(state)
    return batch


def _check_share(share: PyTree, batch_size: int, host_count: int) -> None:
    """Checks that each array from this host's stream holds numbers, in the right number of rows."""
    for array in jax.tree.leaves(share):
        is_text_or_object = array.dtype.kind in "OSU"
        if is_text_or_object or array.ndim == 0 or len(array) * host_count != batch_size:
            raise ConfigError(
                f"The task's stream gave an array of {array.dtype}{list(array.shape)}, but each of {host_count} hosts "
                f"must give numbers in {batch_size / host_count:g} rows. Batch it with `drop_remainder=True`."
            )


def _count_local_rows(sharding: Sharding, batch_size: int) -> int:
    """Returns how many different rows of a batch lie on this host's devices."""
    shard_indices: Mapping[jax.Device, Any] = sharding.addressable_devices_indices_map((batch_size,))
    row_ranges = {range(*index[0].indices(batch_size)) for index in shard_indices.values()}
    return sum(len(rows) for rows in row_ranges)
