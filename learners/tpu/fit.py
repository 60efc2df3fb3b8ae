"""Whether a config fits a TPU slice, as the TPU compiler sees it."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax

from learners.adapters.task import Job, Task, make_mesh, parse_mesh, sharded_shapes
from learners.config.load import ConfigLike
from learners.core import sharding
from learners.core.plan import Plan
from learners.errors import ConfigError
from learners.learner import CompositeLearner
from learners.reports import render
from learners.reports.explain import explain
from learners.tpu import compiler
from learners.variables.binding import bind
from learners.variables.containers import Variables


def fit(config: ConfigLike, target: Any, *, tpu: str, mesh: str | Mapping[str, int] | None = None) -> render.Report:
    """Compiles for a TPU slice, with no TPU and without allocating the model, and reports the memory per chip.

    Args:
        target: a `Task`, to compile its whole train step; or variables, best abstract, to compile the update alone.
        tpu: the generation and the topology, such as `v5e:16x16`.
        mesh: the sizes of its axes, such as `{"fsdp": 64, "model": 4}`. By default, `fsdp` over all chips.
    """
    learner, chips = CompositeLearner(config), compiler.devices(tpu)
    sizes = parse_mesh(mesh) if isinstance(mesh, str) else dict(mesh or {"fsdp": len(chips)})
    if math.prod(sizes.values()) != len(chips):
        raise ConfigError(f"The mesh has {math.prod(sizes.values())} devices, but {tpu} has {len(chips)} chips.")
    if isinstance(target, Task):
        job = Job(target, learner, make_mesh(sizes, chips))
        variables, inputs, function = job.shapes, job.batch_shapes, job.step(seed=0)
    else:
        variables = sharded_shapes(learner, target, make_mesh(sizes, chips))
        view, owned = Variables(variables), bind(learner.config, variables).plan.owned
        inputs = {leaf.path: view.leaves[leaf.key] for leaves in owned.values() for leaf in leaves}, 0.0
        function = jax.jit(lambda v, s, x: learner.update(v, s, x[0], value=x[1]), donate_argnums=(0, 1))

    binding, state = bind(learner.config, variables), learner.init(variables)
    known, capacity = explain(binding.plan).to_dict(), compiler.HBM_BYTES[tpu.split(":")[0]]
    parts = {
        "variables": known["variable_bytes_per_device"],
        **{f"learner {name}": x["state_bytes_per_device"] for name, x in known["learners"].items()},
        **{f"average {name}": x["state_bytes_per_device"] for name, x in known["averages"].items()},
        "batch" if isinstance(target, Task) else "gradients": sum(map(_local_bytes, jax.tree.leaves(inputs))),
    }
    facts = {"config": known["config"], "tpu": tpu, "chips": len(chips), "mesh": sizes, "capacity_bytes": capacity}
    facts |= {"compiled": "train step" if isinstance(target, Task) else "update", "parameters": known["parameters"]}
    facts |= _compile(function.lower(variables, state, inputs), parts, capacity)
    facts |= {"offloaded_bytes": known["offloaded_bytes_per_device"], "replicated": known["replicated"]}
    facts["savings"] = [] if facts["fits"] else _savings(binding.plan, facts)
    return render.Report(facts, render.fit(facts))


def _local_bytes(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize if hasattr(array, "shape") else 0


def _compile(lowered: Any, parts: dict[str, int], capacity: int) -> dict[str, Any]:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # A program that is too large yields no analysis, only the figure in the compiler's complaint.
        used = re.search(r"(?:Used|temporaries \()\s*([\d.]+)G", str(error))
        figure = int(float(used[1]) * 2**30) if used else 0
        temporaries = figure if used and "temporaries" in used[0] else max(figure - sum(parts.values()), 0)
        parts = parts | {"temporaries": temporaries}
        return {"bytes": parts, "total_bytes": sum(parts.values()), "fits": False, "collectives": None, "cycles": None}
    memory, hlo = compiled.memory_analysis(), compiled.as_text()
    arguments = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    parts = parts | {"temporaries": memory.temp_size_in_bytes}
    parts["padding and code"] = max(arguments + memory.temp_size_in_bytes - sum(parts.values()), 0)
    parts["padding and code"] += memory.generated_code_size_in_bytes
    total = sum(parts.values())
    found = {"collectives": compiler.collectives(hlo), "cycles": compiler.estimated_cycles(hlo)}
    return {"bytes": parts, "total_bytes": total, "fits": total <= capacity, **found}


def _savings(plan: Plan, facts: dict[str, Any]) -> list[dict[str, Any]]:
    """Changes to the config, by the bytes of a chip that they free. Worked out from shapes, not compiled."""
    assert plan.layout is not None
    config, mesh = plan.config, plan.layout.mesh

    def resident(plan: Plan) -> int:
        known = explain(plan).to_dict()
        return int(known["variable_bytes_per_device"] + known["state_bytes_per_device"])

    def with_key(section: str, name: str | None, **change: Any) -> Plan:
        old = getattr(config, section)
        new = old.model_copy(update=change) if name is None else old | {name: old[name].model_copy(update=change)}
        return dataclasses.replace(plan, config=config.model_copy(update={section: new}))

    everywhere = [sharding.split_over(mesh, plan.specs[x.key], x.shape, mesh.axis_names) for x in plan.leaves]  # type: ignore[arg-type]
    options = {
        f"sharding.state_axes=[{','.join(mesh.axis_names)}]": with_key("sharding", None, state_axes=mesh.axis_names),
        "split the variables over every mesh axis, with sharding.rules or an `fsdp` axis": dataclasses.replace(
            plan, layout=plan.layout._replace(specs=tuple(everywhere))
        ),
    }
    for name in plan.owned:
        options[f"learners.{name}.offload=true"] = with_key("learners", name, offload=True)
        options[f"learners.{name}.state_dtype=bfloat16"] = with_key("learners", name, state_dtype="bfloat16")
    options |= {f"averages.{name}.offload=true": with_key("averages", name, offload=True) for name in plan.averaged}
    now = resident(plan)
    saved = {change: now - resident(option) for change, option in options.items()}
    if facts["compiled"] == "train step":  # a guess: halves the activations, and may add an accumulator
        accumulator = facts["bytes"]["variables"] * (config.microbatches == 1)
        saved[f"microbatches={2 * config.microbatches}"] = facts["bytes"]["temporaries"] // 2 - accumulator
    return [
        {"change": change, "bytes": size} for change, size in sorted(saved.items(), key=lambda x: -x[1]) if size > 0
    ]
