"""How a leaf looks to an optimizer that wants matrices."""

import jax

from learners.config.calls import Stage
from learners.core.placing.specs import annotated, axes_of, work_spec
from learners.core.plan import Leaf, Plan
from learners.errors import ConfigError
from learners.optimizers.muon import MatrixView

VECTOR_FIX = "Route vectors and scalars to another learner, for example with `ndim: [0, 1]` in an earlier rule."


def matrix_view(plan: Plan, stage: Stage, leaf: Leaf) -> MatrixView:
    """Which axes of a leaf are its rows, columns and stack."""
    ndim = len(leaf.shape)

    def refuse(fix: str) -> ConfigError:
        where = f"{plan.config.source}: learners.{leaf.learner}.optimizer"
        return ConfigError(f"{where}: {stage.name} cannot read {leaf.path}, of shape {leaf.shape}, as matrices. {fix}")

    def normal(*axes: int) -> tuple[int, ...]:
        if not all(-ndim <= axis < ndim for axis in axes):
            raise refuse(f"It lacks one of the axes {list(axes)}.")
        return tuple(axis % ndim for axis in axes)

    if ndim < 2:
        raise refuse(VECTOR_FIX)
    entries = stage.argument("muon_weight_dimension_numbers") or ()
    entry = next((entry for entry in entries if leaf.path in plan.masks[entry]), None)
    if entry:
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
    mesh = jax.sharding.get_abstract_mesh()
    split = axes_of(work_spec(plan, leaf) if plan.layout else annotated(plan, leaf, mesh), ndim)
    along = [tuple(name for axis in axes for name in split[axis]) for axes in (stack, rows, columns)]
    return MatrixView(stack, rows, columns, (along[0], along[1], along[2]))
