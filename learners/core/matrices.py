"""How the plan's leaves look to Muon and K-FAC."""

import math
from collections.abc import Iterator

from learners.config.calls import Stage
from learners.core.plan import PARAMS, Key, Leaf, Plan
from learners.core.sharding import axes_of, work_spec
from learners.errors import ConfigError
from learners.matrix.muon import MatrixView


def matrix_view(plan: Plan, stage: Stage, leaf: Leaf) -> MatrixView:
    """Which axes of a leaf are Muon's rows, columns and stack."""
    ndim = len(leaf.shape)

    def refuse(fix: str) -> ConfigError:
        where = f"{plan.config.source}: learners.{leaf.learner}.optimizer"
        return ConfigError(f"{where}: muon cannot read {leaf.path}, of shape {leaf.shape}, as matrices. {fix}")

    def normal(*axes: int) -> tuple[int, ...]:
        if not all(-ndim <= axis < ndim for axis in axes):
            raise refuse(f"It lacks one of the axes {list(axes)}.")
        return tuple(axis % ndim for axis in axes)

    if ndim < 2:
        raise refuse(
            "Route vectors and scalars to another learner, for example with `ndim: [0, 1]` in an earlier rule."
        )
    entries = stage.argument("muon_weight_dimension_numbers") or ()
    if entry := next((entry for entry in entries if leaf.path in plan.masks[entry]), None):
        rows, columns = normal(*entry.reduction_axis), normal(*entry.output_axis)
    else:
        stacked = () if stage.argument("stack_axis") is None else normal(stage.argument("stack_axis"))
        rest = tuple(axis for axis in range(ndim) if axis not in stacked)
        if len(rest) != 2:
            raise refuse(
                "Name its axes with `stack_axis`, or with `muon_weight_dimension_numbers: "
                "[{match: ..., reduction_axis: ..., output_axis: ...}]`. A stack of vectors needs another learner."
            )
        rows, columns = rest[:1], rest[1:]
    if not rows or not columns or len({*rows, *columns}) < len(rows + columns):
        raise refuse("`reduction_axis` and `output_axis` must name different axes, at least one each.")
    stack = tuple(axis for axis in range(ndim) if axis not in rows + columns)
    split = axes_of(work_spec(plan, leaf), ndim)
    along = [tuple(name for axis in axes for name in split[axis]) for axes in (stack, rows, columns)]
    return MatrixView(stack, rows, columns, (along[0], along[1], along[2]))


def kfac_layers(plan: Plan, name: str) -> dict[Key, Key | None]:
    """The kernels that a learner preconditions, each with its bias."""
    if plan.config.learners[name].kfac is None:
        return {}
    kernels = (leaf for leaf in plan.owned[name] if leaf.name == "kernel" and len(leaf.shape) >= 2)
    return {leaf.key: bias.key if (bias := plan.by_key.get(_sibling(leaf, "bias"))) else None for leaf in kernels}


def factor_sizes(plan: Plan, name: str) -> dict[Key, tuple[int, int]]:
    """For each kernel, the rows of A and of G."""
    shapes = {kernel: (plan.by_key[kernel].shape, bias) for kernel, bias in kfac_layers(plan, name).items()}
    return {kernel: (math.prod(shape[:-1]) + bool(bias), shape[-1]) for kernel, (shape, bias) in shapes.items()}


def kfac_problems(plan: Plan) -> Iterator[str]:
    for name, leaves in plan.owned.items():
        if (kfac := plan.config.learners[name].kfac) is None:
            continue
        where, layers, sizes = f"learners.{name}.kfac", kfac_layers(plan, name), factor_sizes(plan, name)
        served = {*layers, *layers.values()}
        for leaf in leaves:
            if leaf.key in served:
                continue
            if leaf.name == "bias" and (kernel := _sibling(leaf, "kernel")) in plan.by_key:
                yield f"{where}: {leaf.path} is parted from its kernel {kernel[1]}. Route both to the same learner."
            else:
                yield f"{where}: {leaf.path} is no Dense or Conv layer's kernel or bias. Route it to another learner."
        for kernel, bias in layers.items():
            if bias and plan.by_key[bias].learner != name:
                yield f"{where}: {kernel[1]} is parted from its bias {bias[1]}. Route both to the same learner."
            elif bias and plan.by_key[bias].shape != plan.by_key[kernel].shape[-1:]:
                yield f"{where}: {kernel[1]} has several output axes, or stacks layers. Route it to another learner."
            if max(sizes[kernel]) > kfac.max_factor_size:
                yield (
                    f"{where}: {kernel[1]} needs a factor of {max(sizes[kernel])} rows, above `max_factor_size` "
                    f"({kfac.max_factor_size}). Raise that, or route the layer to another learner."
                )


def _sibling(leaf: Leaf, name: str) -> Key:
    return PARAMS, leaf.path.removesuffix(leaf.name) + name
