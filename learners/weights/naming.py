"""Fills in what another format leaves out of its names: the collections, and which numbered layers make a stack."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from learners.checkpoint.manifest import Record
from learners.checkpoint.stored import Stored
from learners.errors import CheckpointError, listing
from learners.plan import PARAMS, Key, Leaf, Plan, Shape, label, with_axis, without_axis
from learners.weights.conversion import NO_COLLECTION


def with_collections(records: Iterable[Record], plan: Plan) -> list[Record]:
    """A name may start with its collection. Otherwise it means the parameter, or else any variable of that path."""
    known = {path: (collection, "") for collection, path in sorted(plan.variables, key=lambda key: key[0] == PARAMS)}
    known |= {f"{collection}/{path}": (collection, f"{collection}/") for collection, path in plan.variables}
    result = []
    for record in records:
        collection, path = record.key
        if collection == NO_COLLECTION:
            names = [path, *(stack for stack, _, _ in _as_layer(path))]
            collection, front = next((known[name] for name in names if name in known), (PARAMS, ""))
            path = path.removeprefix(front)
        result.append(record._replace(slot=record.slot._replace(leaf=(collection, path))))
    return result


def _as_layer(path: str) -> Iterator[tuple[str, str, int]]:
    """Each number in a path may be that of a layer: then this is its stack, the prefix before it, and its place."""
    keys = path.split("/")
    for place, key in enumerate(keys):
        if key.isdecimal() and str(int(key)) == key:
            yield "/".join(keys[:place] + keys[place + 1 :]), "/".join(keys[:place]), place


def members(stored: Stored, plan: Plan) -> dict[Key, tuple[list[Key], int | None]]:
    """For each variable the names under which to look for it or for its layers, and the axis of those."""
    numbered: dict[Key, dict[str, tuple[int, Shape]]] = defaultdict(dict)
    for slot, record in stored.by_slot.items():
        assert slot.leaf is not None
        for stack, prefix, place in _as_layer(slot.leaf[1]):
            numbered[slot.leaf[0], stack].setdefault(prefix, (place, record.shape))

    found: dict[Key, tuple[list[Key], int | None]] = {}
    undeclared: dict[tuple[str, str, int], dict[Key, set[int]]] = defaultdict(dict)
    for key, variable in plan.variables.items():
        leaves, options = plan.within[key], numbered[key]
        found[key] = [member.key for leaf in leaves for member in leaf.members], leaves[0].layer_axis
        if stored.variable(key) or not options:
            found[key] = [key], None
        elif leaves[0].layer_axis is None and variable.shape:
            if len(options) > 1:
                raise CheckpointError(
                    f"The layers of {label(key)} may be numbered after any of {listing(map(repr, options))}. "
                    "Say which is the stack, with `stacks`."
                )
            ((prefix, (place, shape)),) = options.items()
            axes = {axis for axis in range(len(variable.shape)) if without_axis(variable.shape, axis) == shape}
            undeclared[key[0], prefix, place][key] = axes

    for (collection, prefix, place), fitting in undeclared.items():
        for key, axes in fitting.items():
            axis, keys = _axis(plan.variables[key], prefix, axes, fitting.values()), key[1].split("/")
            paths = ("/".join(with_axis(tuple(keys), place, str(n))) for n in range(plan.variables[key].shape[axis]))
            found[key] = [(collection, path) for path in paths], axis
    return found


def _axis(variable: Leaf, prefix: str, axes: set[int], of_others: Iterable[set[int]]) -> int:
    """The one that suits the shapes of all variables under this prefix."""
    for others in of_others if len(axes) > 1 else ():
        axes = (axes & others) or axes
    if len(axes) > 1:
        raise CheckpointError(
            f"The layers of {label(variable.key)}, of shape {list(variable.shape)}, may lie along any of the axes "
            f"{sorted(axes)}. Say which, with stacks=[{{'match': '{prefix}', 'axis': {min(axes)}}}]."
        )
    return min(axes, default=0)
