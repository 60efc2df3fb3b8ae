"""Whether a config fits a TPU slice or some GPUs, as their compiler sees it."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from learners.config import trial
from learners.config.load import ConfigLike
from learners.config.schema import Learner
from learners.core.arrays import specs
from learners.core.plan import Plan, PyTree
from learners.core.planning import state_spec
from learners.errors import ConfigError
from learners.jobs.axes import USUAL_AXES
from learners.jobs.job import Job, Task, axes_of_task
from learners.jobs.meshes import make_mesh, parse_mesh, sharded_shapes
from learners.learner import CompositeLearner
from learners.reports import render
from learners.reports.explain import ReplicatedState, explain
from learners.reports.render import Document, Table, size
from learners.sizing import compiler, costs
from learners.sizing.compiler import Collectives
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables
from learners.variables.learner_state import LearnerState, assemble

_FOR_AVERAGES: list[Mapping[str, object]] = [{"offload": True}, {"dtype": "bfloat16", "rounding": "stochastic"}]
_DEFAULT_MEM_FRACTION = 0.75  # of a GPU's memory, which is all that JAX takes unless it is told otherwise


@dataclasses.dataclass(frozen=True)
class Saving:
    change: str
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class FitReport(render.Report):
    """The compiler's figures for one chip: a TPU of a slice, or a GPU.

    It prints as tables and shows as HTML in a notebook. Its fields, or `to_dict`, give exact numbers.

    Attributes:
        fits: whether `total_bytes` is within a chip's `capacity_bytes`.
        bytes: one chip's memory, by what takes it.
        compiled: "train step" for a task, and "update" for variables alone.
        peak_bytes: the device memory that a step needs. This and the next four are for GPUs, and else None.
        memory_traffic_bytes: what the kernels of a step read from device memory and write to it.
        network_traffic_bytes: what the collectives of a step move. An all-reduce counts twice.
        kernels: how many a step launches.
        waits: the branches of a step, and its loops of unknown length. At each, the host waits for the device.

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
    """None, like the counts below, if the program is too large to compile."""
    cycles: int | None
    """For TPUs only."""
    peak_bytes: int | None
    memory_traffic_bytes: int | None
    network_traffic_bytes: int | None
    kernels: int | None
    waits: int | None
    offloaded_bytes: int
    replicated: list[ReplicatedState]
    savings: list[Saving]
    """If it does not fit: changes to the config, those first that free the most."""

    def _document(self) -> Document:
        chip = "GPU" if self.gpu else "chip"
        rows: list[list[object]] = [[name, size(count)] for name, count in self.bytes.items()]
        if self.offloaded_bytes:
            rows.append(["offloaded to its host", size(self.offloaded_bytes)])
        document: Document = [
            f"{self.config}: the {self.compiled} for {self.parameters:,} parameters, "
            f"compiled for {self.tpu or self.gpu} ({render.mesh(self.mesh)}). "
            "These are the compiler's figures; nothing was run.",
            Table(f"Memory per {chip}", ["what", "size"], rows),
        ]
        if self.peak_bytes is not None:
            rows = [
                ["peak memory", size(self.peak_bytes)],
                ["memory traffic", size(self.memory_traffic_bytes or 0)],
                ["network traffic", size(self.network_traffic_bytes or 0)],
                ["kernels", f"{self.kernels:,}"],
                ["waits (branches and open loops)", f"{self.waits:,}"],
            ]
            document.append(Table(f"One step, per {chip}", ["what", "amount"], rows))
        if self.collectives:
            rows = [[name, each.count, size(each.largest_bytes)] for name, each in self.collectives.items()]
            document.append(Table("Collectives", ["kind", "count", "largest result"], rows))
        verdict = "It fits" if self.fits else "It does not fit"
        document.append(f"\n{verdict}: {size(self.total_bytes)} of {size(self.capacity_bytes)}.")
        if self.gpu and self.fits and self.total_bytes > _DEFAULT_MEM_FRACTION * self.capacity_bytes:
            document.append(
                f"By default JAX takes only {_DEFAULT_MEM_FRACTION:.0%} of a GPU's memory, and this needs "
                f"{self.total_bytes / self.capacity_bytes:.1%}. Raise XLA_PYTHON_CLIENT_MEM_FRACTION."
            )
        if self.savings:
            rows = [[saving.change, size(saving.bytes)] for saving in self.savings]
            title = "What saves most (estimates; run `fit` again to check)"
            document.append(Table(title, ["change", f"per {chip}"], rows))
        return document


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
        target: a `Task`, to compile its whole train step; or variables, best abstract, to compile the update alone.
        tpu: the generation and the topology, such as `v5e:16x16`. Give either this or `gpu`.
        gpu: the card and the count, such as `h100:8`. The cards are `a100`, `h100` and `h200`, in nodes of up to 8.
        mesh: the sizes of its axes, such as `{"fsdp": 64, "model": 4}`. By default, `fsdp` over a
            slice's chips, and `data` over the slices; or the task's `batch_axes` in their place.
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
    default = axes.default_sizes(data=slices, fsdp=len(chips) // slices)
    sizes = parse_mesh(mesh) if isinstance(mesh, str) else dict(mesh or default)
    if math.prod(sizes.values()) != len(chips):
        hardware = f"{slices} times {tpu or gpu}" if slices > 1 else tpu or gpu
        raise ConfigError(f"The mesh has {math.prod(sizes.values())} devices, but {hardware} has {len(chips)} chips.")
    device_mesh = make_mesh(sizes, chips, axes, by_process=gpu is not None)
    if isinstance(target, Task):
        job = Job(target, learner, device_mesh)
        variables, inputs, function = job.shapes, job.batch_shapes, job.step(seed=0)
    else:
        variables = sharded_shapes(learner, target, device_mesh)
        view, owned = Variables(variables), bind(learner.config, variables).plan.owned
        inputs = {x.variable.path: view.leaves[x.variable.key] for leaves in owned.values() for x in leaves}, 0.0
        function = jax.jit(lambda v, s, x: learner.update(v, s, x[0], value=x[1]), donate_argnums=(0, 1))

    with axes.rules_in_force():
        plan = bind(learner.config, variables).plan
        state = _with_host_memory(learner.init(variables), plan)
    known = explain(plan)
    whole_step = isinstance(target, Task)
    parts = {
        "variables": known.variable_bytes_per_device,
        **{f"learner {name}": each.state_bytes_per_device for name, each in known.learners.items()},
        **{f"average {name}": each.state_bytes_per_device for name, each in known.averages.items()},
        "batch" if whole_step else "gradients": sum(map(_local_bytes, jax.tree.leaves(inputs))),
    }
    program = _compile(function.lower(variables, state, inputs), parts)
    total = sum(program.bytes.values())
    fits = program.compiled is not None and total <= capacity
    hlo = program.compiled.as_text() if program.compiled else None
    step_costs = costs.count(program.compiled) if gpu and program.compiled else None
    return FitReport(
        config=known.config,
        tpu=tpu,
        gpu=gpu,
        chips=len(chips),
        mesh=sizes,
        capacity_bytes=capacity,
        compiled="train step" if whole_step else "update",
        parameters=known.parameters,
        bytes=program.bytes,
        total_bytes=total,
        fits=fits,
        collectives=compiler.collectives(hlo) if hlo else None,
        cycles=compiler.estimated_cycles(hlo) if tpu and hlo else None,
        peak_bytes=step_costs.peak_bytes if step_costs else None,
        memory_traffic_bytes=step_costs.memory_traffic_bytes if step_costs else None,
        network_traffic_bytes=step_costs.network_traffic_bytes if step_costs else None,
        kernels=step_costs.kernels if step_costs else None,
        waits=step_costs.waits if step_costs else None,
        offloaded_bytes=known.offloaded_bytes_per_device,
        replicated=known.replicated,
        savings=[] if fits else _savings(plan, program.bytes, whole_step),
    )


def _hardware(tpu: str | None, gpu: str | None, slices: int) -> tuple[Sequence[jax.Device], int]:
    """The devices to compile for, and the bytes of memory that each has."""
    if slices < 1:
        raise ConfigError(f"`slices` must be 1 or more, not {slices}.")
    if tpu is not None and gpu is not None:
        raise ConfigError("Give either `tpu` or `gpu`, not both.")
    if tpu is not None:
        return compiler.devices(tpu, slices), compiler.HBM_BYTES[tpu.split(":")[0]]
    if gpu is not None:
        return compiler.gpus(gpu, slices), compiler.card_of(gpu).device_memory_size
    raise ConfigError('Say what to compile for: --gpu h100:8 or --tpu v5e:16x16. In Python, gpu="h100:8" or tpu=.')


def _with_host_memory(state: LearnerState, plan: Plan) -> LearnerState:
    """Puts the offloaded arrays of an abstract state in host memory.

    GPUs that are only compiled for list no memories, so a sharding on them silently drops its `memory_kind`, and the
    state would count as device memory. A sharding on the abstract mesh keeps it.
    """
    arrays = jax.tree.leaves(state)
    for index, entry in enumerate(state_spec.of(plan).entries):
        sharding = arrays[index].sharding
        if entry.offloaded and sharding.memory_kind is None:
            on_host = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind="pinned_host")
            arrays[index] = jax.ShapeDtypeStruct(entry.shape, entry.dtype, sharding=on_host)
    return assemble(plan, arrays)


def _local_bytes(array: Value) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize if hasattr(array, "shape") else 0


class _Program(NamedTuple):
    bytes: dict[str, int]
    compiled: jax.stages.Compiled | None
    """None if it is too large to compile."""


def _compile(lowered: jax.stages.Lowered, parts: dict[str, int]) -> _Program:
    """`parts` are the bytes that are known from shapes."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # A program that is too large yields no analysis, only the figure in the compiler's complaint.
        used = re.search(r"(?:Used|temporaries \()\s*([\d.]+)G", str(error))
        figure = int(float(used[1]) * 2**30) if used else 0
        temporaries = figure if used and "temporaries" in used[0] else max(figure - sum(parts.values()), 0)
        return _Program(parts | {"temporaries": temporaries}, None)
    memory: Any = compiled.memory_analysis()
    arguments = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    rest = max(arguments - sum(parts.values()), 0) + memory.generated_code_size_in_bytes
    return _Program(parts | {"temporaries": memory.temp_size_in_bytes, "padding and code": rest}, compiled)


def _savings(plan: Plan, used: dict[str, int], whole_step: bool) -> list[Saving]:
    """Changes to the config, by the bytes of a chip that they free. Worked out from shapes, not compiled."""
    assert plan.layout is not None
    config, mesh = plan.config, plan.layout.mesh

    def resident(plan: Plan) -> int:
        known = explain(plan)
        return known.variable_bytes_per_device + known.state_bytes_per_device

    def with_key(section: str, name: str | None, **change: object) -> Plan:
        old = getattr(config, section)
        new = old.model_copy(update=change) if name is None else old | {name: old[name].model_copy(update=change)}
        return dataclasses.replace(plan, config=config.model_copy(update={section: new}))

    everywhere = [
        specs.split_over(mesh, plan.specs[key] or PartitionSpec(), variable.shape, mesh.axis_names)
        for key, variable in plan.variables.items()
    ]
    options = {
        f"sharding.state_axes=[{','.join(mesh.axis_names)}]": with_key("sharding", None, state_axes=mesh.axis_names),
        "split the variables over every mesh axis, with sharding.rules or an `fsdp` axis": dataclasses.replace(
            plan, layout=plan.layout._replace(specs=tuple(everywhere))
        ),
    }
    for name in plan.owned:
        options[f"learners.{name}.offload=true"] = with_key("learners", name, offload=True)
        for change in _fewer_bytes(config.learners[name]):
            options[_overrides(f"learners.{name}", change)] = with_key("learners", name, **change)
    for name in plan.averaged:
        for change in _FOR_AVERAGES:
            options[_overrides(f"averages.{name}", change)] = with_key("averages", name, **change)
    now = resident(plan)
    saved = {change: now - resident(option) for change, option in options.items()}
    if whole_step:  # a guess: halves the activations, and may add an accumulator
        count, group_size = config.parts_of_a_batch
        accumulator = used["variables"] if count == 1 else 0
        saved[f"microbatches{'.count' if group_size > 1 else ''}={2 * count}"] = used["temporaries"] // 2 - accumulator
    return [Saving(change, size) for change, size in sorted(saved.items(), key=lambda item: -item[1]) if size > 0]


def _fewer_bytes(learner: Learner) -> Iterator[Mapping[str, object]]:
    """Only changes that are safe for its optimizer. Rounded to the nearest, slow moments and weights would stall."""
    if not trial.why_not_narrowed(learner.optimizer):
        yield from ({"state_dtype": dtype, "rounding": "stochastic"} for dtype in ("int8", "bfloat16"))
    if learner.master_weights and _bears_rounded_weights(learner):
        yield {"master_weights": False, "rounding": "stochastic"}


def _bears_rounded_weights(learner: Learner) -> bool:
    """One that steers by the weights, or measures how far they have come, would take the noise for a signal."""
    traits = [link.traits for link in learner.optimizer.walk() if link.has_state]
    return all(each.tracks_weights is False and each.couples_leaves is False for each in traits)


def _overrides(section: str, change: Mapping[str, object]) -> str:
    return " ".join(f"{section}.{key}={str(value).lower()}" for key, value in change.items())
