"""Compiles a step for a TPU slice or for GPUs, and reports whether the step fits into their memory."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from learners.config.load import ConfigLike
from learners.core.plan import Plan, PyTree
from learners.core.planning import state_spec
from learners.errors import ConfigError
from learners.jobs.axes import USUAL_AXES
from learners.jobs.job import Job, Task, axes_of_task
from learners.jobs.meshes import make_mesh, parse_mesh, sharded_shapes
from learners.learner import CompositeLearner
from learners.reports import render
from learners.reports.explain import Explanation, ReplicatedState, explain
from learners.reports.render import Document, Table, size
from learners.sizing import compiler, costs
from learners.sizing.compiler import Collectives
from learners.sizing.memory_savings import Saving, propose_savings
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables
from learners.variables.learner_state import LearnerState, assemble

_DEFAULT_MEM_FRACTION = 0.75  # of a GPU's memory, which is all that JAX takes unless it is told otherwise


@dataclasses.dataclass(frozen=True, repr=False)
class FitReport(render.Report):
    """The result of `fit`: the compiler's figures for one chip, which is a TPU of a slice or a GPU.

    It prints as tables and shows as HTML in a notebook. Its fields, or `to_dict`, give exact numbers.

    Attributes:
        config: the name of the config.
        tpu: the TPU slice that was compiled for, or None.
        gpu: the GPUs that were compiled for, or None.
        chips: the number of chips, over all slices.
        mesh: the size of each mesh axis.
        capacity_bytes: the memory that one chip has.
        compiled: "train step" for a task, and "update" for variables alone.
        parameters: the number of the model's parameters.
        bytes: the memory that one chip needs, by what takes it.
        total_bytes: the sum of `bytes`.
        fits: whether the program compiles, and `total_bytes` is within `capacity_bytes`.
        collectives: the count and the largest result of each kind of collective. Like the six fields that follow, it
            is None if the program is too large to compile.
        cycles: the TPU compiler's estimate of a step's cycles. None for GPUs.
        peak_bytes: the device memory that a step needs. This field and the next four are None for TPUs.
        memory_traffic_bytes: what the kernels of a step read from device memory and write to it.
        network_traffic_bytes: what the collectives of a step move. An all-reduce counts twice.
        kernels: how many kernels a step launches.
        waits: the branches of a step, and its loops of unknown length. At each, the host waits for the device.
        offloaded_bytes: the state that one chip keeps in its host's memory.
        replicated: the state of which every chip holds the whole, largest first.
        savings: if the step does not fit, changes to the config that free memory, with the largest saving first.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> layer = {"kernel": jax.ShapeDtypeStruct((64, 64), jnp.float32)}
        >>> report = learners.fit("default", {"params": {"body": layer, "head": layer}}, tpu="v5e:2x4")
        >>> report.chips, report.mesh, report.compiled
        (8, {'fsdp': 8}, 'update')
    """

    config: str
    tpu: str | None
    gpu: str | None
    chips: int
    mesh: dict[str, int]
    capacity_bytes: int
    compiled: Literal["train step", "update"]
    parameters: int
    bytes: dict[str, int]
    total_bytes: int
    fits: bool
    collectives: dict[str, Collectives] | None
    cycles: int | None
    peak_bytes: int | None
    memory_traffic_bytes: int | None
    network_traffic_bytes: int | None
    kernels: int | None
    waits: int | None
    offloaded_bytes: int
    replicated: list[ReplicatedState]
    savings: list[Saving]

    @property
    def _chip(self) -> str:
        return "GPU" if self.gpu else "chip"

    def _document(self) -> Document:
        document: Document = [
            f"{self.config}: the {self.compiled} for {self.parameters:,} parameters, "
            f"compiled for {self.tpu or self.gpu} ({render.mesh(self.mesh)}). "
            "These are the compiler's figures; nothing was run.",
            self._memory_table(),
        ]
        if self.peak_bytes is not None:
            document.append(self._costs_table())
        if self.collectives:
            document.append(_collectives_table(self.collectives))
        verdict = "It fits" if self.fits else "It does not fit"
        document.append(f"\n{verdict}: {size(self.total_bytes)} of {size(self.capacity_bytes)}.")
        if self.gpu and self.fits and self.total_bytes > _DEFAULT_MEM_FRACTION * self.capacity_bytes:
            document.append(
                f"By default JAX takes only {_DEFAULT_MEM_FRACTION:.0%} of a GPU's memory, and this needs "
                f"{self.total_bytes / self.capacity_bytes:.1%}. Raise XLA_PYTHON_CLIENT_MEM_FRACTION."
            )
        if self.savings:
            document.append(self._savings_table())
        return document

    def _memory_table(self) -> Table:
        rows = [[name, size(count)] for name, count in self.bytes.items()]
        if self.offloaded_bytes:
            rows.append(["offloaded to its host", size(self.offloaded_bytes)])
        return Table(f"Memory per {self._chip}", ["what", "size"], rows)

    def _costs_table(self) -> Table:
        rows = [
            ["peak memory", size(self.peak_bytes or 0)],
            ["memory traffic", size(self.memory_traffic_bytes or 0)],
            ["network traffic", size(self.network_traffic_bytes or 0)],
            ["kernels", f"{self.kernels:,}"],
            ["waits (branches and open loops)", f"{self.waits:,}"],
        ]
        return Table(f"One step, per {self._chip}", ["what", "amount"], rows)

    def _savings_table(self) -> Table:
        rows = [[saving.change, size(saving.bytes)] for saving in self.savings]
        return Table("What saves most (estimates; run `fit` again to check)", ["change", f"per {self._chip}"], rows)


def _collectives_table(collectives: Mapping[str, Collectives]) -> Table:
    rows = [[kind, group.count, size(group.largest_bytes)] for kind, group in collectives.items()]
    return Table("Collectives", ["kind", "count", "largest result"], rows)


def fit(
    config: ConfigLike,
    target: Task | PyTree,
    *,
    tpu: str | None = None,
    gpu: str | None = None,
    mesh: str | Mapping[str, int] | None = None,
    slices: int = 1,
) -> FitReport:
    """Compiles for a TPU slice or GPUs, without them and without allocating the model, and reports a chip's memory.

    For GPUs it also reports the memory traffic, the network traffic, the kernels and the waits of one step.

    Args:
        config: a `Config`, a dict, the path of a config file, or the name of a recipe.
        target: a `Task`, to compile its whole train step; or variables, to compile the update alone. The variables may
            be abstract, which saves their memory.
        tpu: the generation and the topology, such as `v5e:16x16`. Give either this or `gpu`.
        gpu: the card and the count, such as `h100:8`. The cards are `a100`, `h100` and `h200`, in nodes of up to 8.
        mesh: the sizes of the mesh's axes, such as `{"fsdp": 64, "model": 4}` or "fsdp=64,model=4". By default, `fsdp`
            spans a slice's chips and `data` spans the slices. A task's `batch_axes` take the place of these names.
        slices: how many such slices there are, or such groups of GPUs. With `h100:8`, it is the number of nodes.

    Returns:
        A `FitReport`. The call needs the `tpu` or the `gpu` extra, and `JAX_PLATFORMS=cpu` in the environment.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> layer = {"kernel": jax.ShapeDtypeStruct((64, 64), jnp.float32)}
        >>> report = learners.fit("default", {"params": {"body": layer, "head": layer}}, tpu="v5e:2x4")
        >>> report.fits
        True
    """
    learner = CompositeLearner(config)
    chips, capacity = _hardware(tpu, gpu, slices)
    axes = axes_of_task(target) if isinstance(target, Task) else USUAL_AXES
    default_sizes = axes.default_sizes(data=slices, fsdp=len(chips) // slices)
    sizes = parse_mesh(mesh) if isinstance(mesh, str) else dict(mesh or default_sizes)
    device_count = math.prod(sizes.values())
    if device_count != len(chips):
        one_slice = tpu or gpu
        hardware = f"{slices} times {one_slice}" if slices > 1 else one_slice
        raise ConfigError(f"The mesh has {device_count} devices, but {hardware} has {len(chips)} chips.")
    device_mesh = make_mesh(sizes, chips, axes, by_process=gpu is not None)

    is_train_step = isinstance(target, Task)
    step = _train_step(learner, target, device_mesh) if is_train_step else _update_step(learner, target, device_mesh)
    with axes.rules_in_force():
        plan = bind(learner.config, step.variables).plan
        state = _with_host_memory(learner.init(step.variables), plan)
    explanation = explain(plan)
    argument_bytes = _argument_bytes(explanation, step)
    program = _compile(step.function.lower(step.variables, state, step.inputs), argument_bytes)

    total_bytes = sum(program.bytes.values())
    fits = program.compiled is not None and total_bytes <= capacity
    hlo = program.compiled.as_text() if program.compiled else None
    step_costs = costs.count(program.compiled) if gpu and program.compiled else None
    return FitReport(
        config=explanation.config,
        tpu=tpu,
        gpu=gpu,
        chips=len(chips),
        mesh=sizes,
        capacity_bytes=capacity,
        compiled="train step" if is_train_step else "update",
        parameters=explanation.parameters,
        bytes=program.bytes,
        total_bytes=total_bytes,
        fits=fits,
        collectives=compiler.collectives(hlo) if hlo else None,
        cycles=compiler.estimated_cycles(hlo) if tpu and hlo else None,
        peak_bytes=step_costs.peak_bytes if step_costs else None,
        memory_traffic_bytes=step_costs.memory_traffic_bytes if step_costs else None,
        network_traffic_bytes=step_costs.network_traffic_bytes if step_costs else None,
        kernels=step_costs.kernels if step_costs else None,
        waits=step_costs.waits if step_costs else None,
        offloaded_bytes=explanation.offloaded_bytes_per_device,
        replicated=explanation.replicated,
        savings=[] if fits else propose_savings(plan, program.bytes, is_train_step),
    )


def _hardware(tpu: str | None, gpu: str | None, slices: int) -> tuple[Sequence[jax.Device], int]:
    """Returns the devices to compile for, and the bytes of memory that each has."""
    if slices < 1:
        raise ConfigError(f"`slices` must be 1 or more, not {slices}.")
    if tpu is not None and gpu is not None:
        raise ConfigError("Give either `tpu` or `gpu`, not both.")
    if tpu is not None:
        generation = tpu.split(":")[0]
        return compiler.devices(tpu, slices), compiler.HBM_BYTES[generation]
    if gpu is not None:
        return compiler.gpus(gpu, slices), compiler.card_of(gpu).device_memory_size
    raise ConfigError('Say what to compile for: --gpu h100:8 or --tpu v5e:16x16. In Python, gpu="h100:8" or tpu=.')


class _AbstractStep(NamedTuple):
    """A jitted `function(variables, state, inputs)`, with abstract arguments to compile it for."""

    function: jax.stages.Wrapped
    variables: PyTree
    inputs: PyTree
    inputs_name: str
    """What the report calls the inputs."""


def _train_step(learner: CompositeLearner, task: Task, mesh: Mesh) -> _AbstractStep:
    job = Job(task, learner, mesh)
    return _AbstractStep(job.step(seed=0), job.shapes, job.batch_shapes, "batch")


def _update_step(learner: CompositeLearner, variables: PyTree, mesh: Mesh) -> _AbstractStep:
    """Returns the update alone. Its inputs are the gradients, which are sharded like their variables, and the loss."""
    shapes = sharded_shapes(learner, variables, mesh)
    shapes_by_key = Variables(shapes).leaves
    plan = bind(learner.config, shapes).plan
    grads = {}
    for leaves in plan.owned.values():
        for leaf in leaves:
            grads[leaf.variable.path] = shapes_by_key[leaf.variable.key]

    def update(variables: PyTree, state: LearnerState, inputs: tuple[PyTree, jax.Array]) -> PyTree:
        grads, loss = inputs
        return learner.update(variables, state, grads, value=loss)

    return _AbstractStep(jax.jit(update, donate_argnums=(0, 1)), shapes, (grads, 0.0), "gradients")


def _with_host_memory(state: LearnerState, plan: Plan) -> LearnerState:
    """Puts the offloaded arrays of an abstract state in host memory.

    Compile-only GPUs list no memories, so a sharding on them silently drops its `memory_kind`, and the state would
    count as device memory. A sharding on the abstract mesh keeps the `memory_kind`.
    """
    arrays = jax.tree.leaves(state)
    for index, array_spec in enumerate(state_spec.of(plan).entries):
        sharding = arrays[index].sharding
        if array_spec.offloaded and sharding.memory_kind is None:
            on_host = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind="pinned_host")
            arrays[index] = jax.ShapeDtypeStruct(array_spec.shape, array_spec.dtype, sharding=on_host)
    return assemble(plan, arrays)


def _argument_bytes(explanation: Explanation, step: _AbstractStep) -> dict[str, int]:
    """Returns the memory that the step's arguments take on one chip, by what takes it. Shapes alone tell this."""
    argument_bytes = {"variables": explanation.variable_bytes_per_device}
    for name, learner in explanation.learners.items():
        argument_bytes[f"learner {name}"] = learner.state_bytes_per_device
    for name, average in explanation.averages.items():
        argument_bytes[f"average {name}"] = average.state_bytes_per_device
    argument_bytes[step.inputs_name] = sum(_shard_bytes(array) for array in jax.tree.leaves(step.inputs))
    return argument_bytes


def _shard_bytes(array: Value) -> int:
    if not hasattr(array, "shape"):  # the loss, which is a Python number
        return 0
    shard_shape = array.sharding.shard_shape(array.shape)
    return math.prod(shard_shape) * array.dtype.itemsize


class _Program(NamedTuple):
    bytes: dict[str, int]
    """The memory that the program needs on one chip, by what takes it."""
    compiled: jax.stages.Compiled | None
    """None if the program is too large to compile."""


def _compile(lowered: jax.stages.Lowered, argument_bytes: dict[str, int]) -> _Program:
    """Compiles a program, and adds to `argument_bytes` the memory that only the compiler knows of."""
    known_bytes = sum(argument_bytes.values())
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        temporaries = _temporaries_from_error(str(error), known_bytes)
        return _Program(argument_bytes | {"temporaries": temporaries}, compiled=None)
    memory: Any = compiled.memory_analysis()
    buffer_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    padding = max(buffer_bytes - known_bytes, 0)
    compiler_bytes = {
        "temporaries": memory.temp_size_in_bytes,
        "padding and code": padding + memory.generated_code_size_in_bytes,
    }
    return _Program(argument_bytes | compiler_bytes, compiled)


def _temporaries_from_error(message: str, known_bytes: int) -> int:
    """Reads the size of the temporaries from the compiler's out-of-memory error, or returns 0 if it gives no size.

    A program that is too large has no memory analysis. The error gives either the temporaries or all memory used.
    """
    match = re.search(r"(?:Used|temporaries \()\s*([\d.]+)G", message)
    if match is None:
        return 0
    reported_bytes = int(float(match[1]) * 2**30)
    if "temporaries" in match[0]:
        return reported_bytes
    return max(reported_bytes - known_bytes, 0)
