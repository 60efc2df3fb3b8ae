"""What a task says about mesh axes: which of them split the batch, and Flax's logical axis rules."""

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
        if not isinstance(axis_rules, list | tuple):
            raise ConfigError(
                f"A Task's `axis_rules` must be a list or a tuple of pairs, not a {type(axis_rules).__name__}. "
                "Write them as Flax does: [('embed', 'fsdp'), ('mlp', 'tp')]."
            )
        names = None if batch_axes is None else _read_names(batch_axes, "batch_axes")
        return cls(names, tuple(map(_read_rule, axis_rules)))

    def splitting_batch(self, mesh_axes: Collection[str]) -> tuple[str, ...]:
        if self.batch_axes is None:
            return tuple(axis for axis in mesh_axes if axis not in _USUAL_MODEL_AXES)
        return self.batch_axes

    def splitting_model(self, mesh_axes: Collection[str]) -> tuple[str, ...]:
        """The mesh axes that do not split the batch, with `model` and `tensor` first."""
        batch_axes = self.splitting_batch(mesh_axes)
        ordered = dict.fromkeys((*_USUAL_MODEL_AXES, *mesh_axes))
        return tuple(axis for axis in ordered if axis in mesh_axes and axis not in batch_axes)

    def rules_in_force(self) -> contextlib.AbstractContextManager[object]:
        """Linen and NNX read the same context. A task without rules leaves those of its caller in force."""
        return linen.logical_axis_rules(self.rules) if self.rules else contextlib.nullcontext()

    def default_sizes(self, *, data: int = 1, fsdp: int = 1) -> dict[str, int]:
        """The mesh `data=DATA,fsdp=FSDP` in the task's own names. Every other axis that it names has the size 1."""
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
        """Each mesh axis that the task names, with the first field that does."""
        fields = dict.fromkeys(self.batch_axes or (), "batch_axes")
        for _, target in self.rules:
            for axis in (target,) if isinstance(target, str) else target or ():
                fields.setdefault(axis, "axis_rules")
        return fields


USUAL_AXES = TaskAxes()
"""For a task that names no axes, and for variables without a task."""


@contextlib.contextmanager
def naming_missing_rules() -> Iterator[None]:
    """NNX takes a logical name without a rule for a mesh axis, and JAX's error then does not mention the rules."""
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
    return logical_name, target if isinstance(target, str) else names


def _read_names(value: object, field: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    are_names = all(isinstance(name, str) and name.isidentifier() for name in names)
    if not are_names or len(set(names)) < len(names):
        raise ConfigError(
            f"Cannot read {value!r} in a Task's `{field}`. Give the name of a mesh axis, such as 'fsdp', or several "
            "different ones, such as ('data', 'fsdp')."
        )
    return names
