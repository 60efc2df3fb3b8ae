"""Reads and checks a task's mesh axes: the axes that split the batch, and Flax's logical axis rules."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

from flax import linen

from learners.errors import ConfigError, listing, nearest

AxisNames = str | Sequence[str]
AxisRules = Sequence[tuple[str, AxisNames | None]]

_USUAL_MODEL_AXES = ("model", "tensor")


@dataclasses.dataclass(frozen=True)
class TaskAxes:
    """A task's `batch_axes` and `axis_rules`, checked and as tuples."""

    batch_axes: tuple[str, ...] | None = None
    rules: tuple[tuple[str, tuple[str, ...] | str | None], ...] = ()

    @classmethod
    def read(cls, batch_axes: AxisNames | None, axis_rules: AxisRules) -> Self:
        """Converts the two fields of a task, and raises a ConfigError if either is malformed."""
        if not isinstance(axis_rules, list | tuple):
            raise ConfigError(
                f"A Task's `axis_rules` must be a list or a tuple of pairs, not a {type(axis_rules).__name__}. "
                "Write them as Flax does: [('embed', 'fsdp'), ('mlp', 'tp')]."
            )
        names = None if batch_axes is None else _read_names(batch_axes, "batch_axes")
        rules = tuple(_read_rule(rule) for rule in axis_rules)
        return cls(names, rules)

    def splitting_batch(self, mesh_axes: Collection[str]) -> tuple[str, ...]:
        """Returns the mesh axes that split the batch. By default, these are all but `model` and `tensor`."""
        if self.batch_axes is None:
            return tuple(axis for axis in mesh_axes if axis not in _USUAL_MODEL_AXES)
        return self.batch_axes

    def splitting_model(self, mesh_axes: Collection[str]) -> tuple[str, ...]:
        """Returns the mesh axes that do not split the batch, with `model` and `tensor` first."""
        batch_axes = self.splitting_batch(mesh_axes)
        ordered = dict.fromkeys((*_USUAL_MODEL_AXES, *mesh_axes))
        return tuple(axis for axis in ordered if axis in mesh_axes and axis not in batch_axes)

    def rules_in_force(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which Linen and NNX use the task's rules. If it has none, the caller's still apply."""
        return linen.logical_axis_rules(self.rules) if self.rules else contextlib.nullcontext()

    def default_sizes(self, *, data: int = 1, fsdp: int = 1) -> dict[str, int]:
        """Returns the sizes of the mesh `data=DATA,fsdp=FSDP`, with the task's batch axes in place of those names.

        Every other axis that the task names has the size 1. A task's only batch axis gets the product of both sizes.
        """
        names = self.batch_axes or ("data", "fsdp")
        data_axis = next((axis for axis in names if axis != "fsdp"), "fsdp")
        fsdp_axis = "fsdp" if "fsdp" in names else names[-1]
        sizes = dict.fromkeys(self._fields_by_axis(), 1)
        if data > 1:
            sizes[data_axis] = data
        if fsdp > 1 or data == 1:
            sizes[fsdp_axis] = sizes.get(fsdp_axis, 1) * fsdp
        return sizes

    def check(self, sizes: Mapping[str, int]) -> None:
        """Refuses a mesh that lacks an axis. Were the axis left out, a typo would silently change the sharding."""
        fields = self._fields_by_axis()
        missing = [axis for axis in fields if axis not in sizes]
        if not missing:
            return
        axis = missing[0]
        similar = nearest(axis, list(sizes), cutoff=0.55)
        guess = f" Did you mean '{similar}'?" if similar else ""
        additions = ",".join(f"{name}=1" for name in missing)
        raise ConfigError(
            f"The task's `{fields[axis]}` name the mesh axis '{axis}', but the mesh has only {listing(sizes)}.{guess} "
            f"Correct the name, or add {additions} to the mesh."
        )

    def _fields_by_axis(self) -> dict[str, str]:
        """Maps each mesh axis that the task names to the first field of the task that names it."""
        fields = dict.fromkeys(self.batch_axes or (), "batch_axes")
        for _, target in self.rules:
            if target is None:
                continue
            mesh_axes = (target,) if isinstance(target, str) else target
            for axis in mesh_axes:
                fields.setdefault(axis, "axis_rules")
        return fields


USUAL_AXES = TaskAxes()
"""The axes of a task that names none, and of variables without a task."""


@contextlib.contextmanager
def naming_missing_rules() -> Iterator[None]:
    """Turns JAX's error about an unknown mesh axis into a ConfigError that points to `axis_rules`.

    NNX treats a logical name that has no rule as a mesh axis, and JAX's error does not mention the rules.
    """
    try:
        yield
    except ValueError as error:
        match = re.match(r"Resource axis: (\w+) of .* is not found in mesh", str(error))
        if match is None:
            raise
        name = match[1]
        raise ConfigError(
            f"The model is annotated with '{name}', which is no axis of the mesh. Add it to the mesh, or give it a "
            f"rule in the task's `axis_rules`. The rule ('{name}', None) leaves that axis of the array whole."
        ) from error


def _read_rule(rule: object) -> tuple[str, tuple[str, ...] | str | None]:
    if not isinstance(rule, list | tuple) or len(rule) != 2 or not isinstance(rule[0], str):
        raise ConfigError(
            f"Each of a Task's `axis_rules` must pair a logical name with a mesh axis, several, or None, but one is "
            f"{rule!r}. Write them as Flax does: [('embed', 'fsdp'), ('mlp', 'tp')]."
        )
    logical_name, target = rule
    if target is None:
        return logical_name, None
    names = _read_names(target, "axis_rules")
    if isinstance(target, str):
        return logical_name, target
    return logical_name, names


def _read_names(value: object, field: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    are_names = all(isinstance(name, str) and name.isidentifier() for name in names)
    if not are_names or len(set(names)) < len(names):
        raise ConfigError(
            f"Cannot read {value!r} in a Task's `{field}`. Give the name of a mesh axis, such as 'fsdp', or several "
            "different ones, such as ('data', 'fsdp')."
        )
    return names
