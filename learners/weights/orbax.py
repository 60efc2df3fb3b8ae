"""Finds the variables in a step that plain Orbax wrote, with the averages and slow weights of a learner's state.

Such a step has no manifest. It has one or more *items*, each a tree, and only the keys that lead to an array tell
whether it is a variable.
"""

from collections.abc import Iterator

from learners.checkpoint.foreign import stored_learner_state
from learners.checkpoint.foreign.orbax_step import OrbaxStep
from learners.checkpoint.foreign.stored_tree import BOX_KEYS, Keys, StoredTree
from learners.checkpoint.manifest import Manifest, Record
from learners.core import parts
from learners.core.plan import PARAMS, RNGS, LeafKey
from learners.core.state import VARIABLE, Slot
from learners.errors import CheckpointError, listing
from learners.weights import ours
from learners.weights.conversion import NO_COLLECTION, Source
from learners.weights.ours import WeightChoice

_USUAL_ITEMS = ("default", "items", "state", "model", "params", "model_params")
"""What trainers call the item that has the variables, in the order of preference."""
_NON_VARIABLE_FIELDS = ("opt_state", "optimizer", "step")
_STATE_NAMES = ("opt_state", "optimizer", "optimizer_state", "learner_state", "state")
"""What trainers call the item or the field that has the optimizer's state."""


def open_step(step: OrbaxStep, choice: WeightChoice) -> Source:
    """Returns the step's variables, with the chosen weights."""
    if choice.ema_width is not None:
        raise CheckpointError(f"`ema_width` needs the steps of a Checkpointer, and plain Orbax wrote {step.path}.")
    wants_live_weights = choice.slow is False and choice.average is None
    item = _item_with_variables(step)
    state_items = [
        name for name in step.items if name in _STATE_NAMES and step.has_key(name, stored_learner_state.MARK)
    ]
    tree = step.open([item] if wants_live_weights else [item, *state_items])
    state_roots = stored_learner_state.roots_in(tree)

    item_keys = [keys[1:] for keys in tree.records if keys[0] == item]
    live_records = []
    for keys, leaf_key in _find_variables(item_keys):
        full_keys = (item, *keys)
        if not any(_starts_with(full_keys, root) for root in state_roots):
            live_records.append(tree.records[full_keys]._replace(slot=Slot(VARIABLE, leaf=leaf_key)))
    if wants_live_weights:
        return Source(live_records, tree.read)

    variables_root = (item, *_variables_root(item_keys))
    manifests = [_as_manifest(tree, root, live_records) for root in state_roots if _is_beside(root, variables_root)]
    if len(manifests) == 1:
        return ours.chosen_weights(manifests[0], tree.read, choice)

    has_slow_weights = any(_has_slow_weights(manifest) for manifest in manifests)
    if choice.average is not None or choice.slow or has_slow_weights:
        cause = f"the states of {len(manifests)} learners" if manifests else "no learner's state"
        raise CheckpointError(
            f"{step.path} holds {cause} beside its variables, so it has no averages and no slow weights to give. "
            "Ask for the live weights, with `slow=False` or --no-slow; or restore a state, for `eval_variables`."
        )
    return Source(live_records, tree.read)


def _starts_with(keys: Keys, prefix: Keys) -> bool:
    return keys[: len(prefix)] == prefix


def _has_slow_weights(manifest: Manifest) -> bool:
    return bool(parts.evaluation_weights([record.slot for record in manifest.records]))


def _is_beside(state_root: Keys, variables_root: Keys) -> bool:
    """Returns whether a learner's state belongs to these variables, and not to another model in the step."""
    while state_root and variables_root and state_root[0] == variables_root[0]:
        state_root = state_root[1:]
        variables_root = variables_root[1:]
    if not state_root:
        return False
    is_in_another_train_state = state_root[0] == "state" and len(state_root) > 1
    return state_root[0] in _STATE_NAMES and not is_in_another_train_state


def _as_manifest(tree: StoredTree, state_root: Keys, live_records: list[Record]) -> Manifest:
    """Describes the variables and the learner's state as a Checkpointer would have."""
    batch_shape = stored_learner_state.batch_of(tree, state_root)
    variable_records = [_split_off_batch(record, batch_shape) for record in live_records]
    shapes = {record.key: record.shape for record in variable_records}
    state_records = stored_learner_state.records_of(tree, state_root, shapes)
    # The keys do not name the optimizers. Schedule-free and SAM are known by their fields.
    state_records = [record._replace(slot=record.slot._replace(algorithm="")) for record in state_records]
    return Manifest(step=0, config={}, extra=None, arrays=(*variable_records, *state_records))


def _split_off_batch(record: Record, batch_shape: tuple[int, ...]) -> Record:
    """Moves the axes that `vmap` or `pmap` has added from the record's `shape` to its `batch`."""
    if record.shape[: len(batch_shape)] != batch_shape:
        return record
    return record._replace(shape=record.shape[len(batch_shape) :], batch=batch_shape)


def _item_with_variables(step: OrbaxStep) -> str:
    items = list(step.items)
    usual_items = [name for name in _USUAL_ITEMS if name in items]
    if not usual_items:
        if len(items) > 1:
            raise CheckpointError(f"{step.path} holds several items: {listing(items)}. Add the right one to the path.")
        return items[0]
    if len(usual_items) > 1 and usual_items[0] == "state":
        is_bare_learner_state = ("state",) in stored_learner_state.roots_in(step.open(["state"]))
        if is_bare_learner_state:
            return usual_items[1]
    return usual_items[0]


def _find_variables(item_keys: list[Keys]) -> Iterator[tuple[Keys, LeafKey]]:
    """Yields the keys of each array of an item that is a variable, with the variable's collection and path."""
    root = _variables_root(item_keys)
    relative_keys = {}
    for keys in item_keys:
        if _starts_with(keys, root) and len(keys) > len(root):
            relative_keys[keys] = keys[len(root) :]
    has_collections = any(keys[0] == PARAMS and len(keys) > 1 for keys in relative_keys.values())
    min_variable_keys = 2 if has_collections else 1
    modules = _find_modules(list(relative_keys.values()))

    for stored_keys, keys in relative_keys.items():
        if keys[0] in _NON_VARIABLE_FIELDS or "opt_state" in keys:
            continue
        # An NNX variable, or Linen's sharding metadata, is a box around its array. A module's own leaf may have the
        # same name as a box's field.
        is_boxed = keys[-1] in BOX_KEYS and keys[:-1] not in modules and len(keys) > min_variable_keys
        if is_boxed:
            keys = keys[:-1]
        if has_collections:
            if keys[0] == "collections":  # the field of our TrainState
                keys = keys[1:]
            yield stored_keys, (keys[0], "/".join(keys[1:]))
        else:
            collection = RNGS if RNGS in keys else NO_COLLECTION
            yield stored_keys, (collection, "/".join(keys))


def _find_modules(array_keys: list[Keys]) -> set[Keys]:
    """Returns the nodes that cannot be boxes, since an array below them has a name that no box uses."""
    modules: set[Keys] = set()
    for keys in array_keys:
        if keys[-1] not in BOX_KEYS:
            modules.update(keys[:length] for length in range(len(keys)))
    return modules


def _variables_root(item_keys: list[Keys]) -> Keys:
    """Returns the keys under which the variables lie in a TrainState, or in a dict around one."""
    parents_of_params = set()
    for keys in item_keys:
        if PARAMS not in keys[:-1]:
            continue
        parent = keys[: keys.index(PARAMS)]
        if len(parent) < 2 and not any(key in _NON_VARIABLE_FIELDS for key in parent):
            parents_of_params.add(parent)

    if not parents_of_params:
        top_keys = {keys[0] for keys in item_keys}
        is_model_beside_state = "model" in top_keys and not top_keys.isdisjoint(_NON_VARIABLE_FIELDS)
        return ("model",) if is_model_beside_state else ()

    root = min(parents_of_params, key=len)
    # Several models, such as a student and a teacher, keep their prefixes, for `rename` to choose.
    if root and len(parents_of_params) > 1:
        return ()
    # MaxText's `params` field holds all collections.
    if any(_starts_with(keys, (*root, PARAMS, PARAMS)) for keys in item_keys):
        return (*root, PARAMS)
    return root
