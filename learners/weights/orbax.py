"""Finds the variables in a step that plain Orbax wrote, with the averages and slow weights of a learner's state."""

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
from learners.weights.ours import Choice

_USUAL_ITEMS = ("default", "items", "state", "model", "params", "model_params")
_NO_VARIABLES = ("opt_state", "optimizer", "step")
_STATE_NAMES = ("opt_state", "optimizer", "optimizer_state", "learner_state", "state")


def source(step: OrbaxStep, choice: Choice) -> Source:
    """The step's variables, with the chosen weights."""
    if choice.ema_width is not None:
        raise CheckpointError(f"`ema_width` needs the steps of a Checkpointer, and plain Orbax wrote {step.path}.")
    wants_live = choice.slow is False and choice.average is None
    item = _item_with_variables(step)
    with_states = [
        name for name in step.items if name in _STATE_NAMES and step.has_key(name, stored_learner_state.MARK)
    ]
    tree = step.open([item] if wants_live else [item, *with_states])
    roots = stored_learner_state.roots_in(tree)

    stored = [keys[1:] for keys in tree.records if keys[0] == item]
    live = []
    for keys, key in _variables(stored):
        if not any((item, *keys)[: len(root)] == root for root in roots):
            live.append(tree.records[item, *keys]._replace(slot=Slot(VARIABLE, leaf=key)))
    if wants_live:
        return Source(live, tree.read)

    manifests = [_manifest(tree, root, live) for root in roots if _is_beside(root, (item, *_root(stored)))]
    if len(manifests) == 1:
        return ours.chosen_weights(manifests[0], tree.read, choice)
    has_slow_weights = any(parts.evaluation_weights([x.slot for x in each.records]) for each in manifests)
    if choice.average is not None or choice.slow or has_slow_weights:
        cause = f"the states of {len(manifests)} learners" if manifests else "no learner's state"
        raise CheckpointError(
            f"{step.path} holds {cause} beside its variables, so it has no averages and no slow weights to give. "
            "Ask for the live weights, with `slow=False` or --no-slow; or restore a state, for `eval_variables`."
        )
    return Source(live, tree.read)


def _is_beside(state: Keys, variables: Keys) -> bool:
    """Whether the state at these keys is that of the variables at those, and not of another model in the step."""
    while state and variables and state[0] == variables[0]:
        state, variables = state[1:], variables[1:]
    if not state:
        return False
    is_in_a_train_state = state[0] == "state" and len(state) > 1
    return state[0] in _STATE_NAMES and not is_in_a_train_state


def _manifest(tree: StoredTree, root: Keys, live: list[Record]) -> Manifest:
    """Describes the variables and the state at this root, as a Checkpointer would have."""
    batch = stored_learner_state.batch_of(tree, root)
    members = [_as_member(record, batch) for record in live]
    state = stored_learner_state.records_of(tree, root, {record.key: record.shape for record in members})
    # The keys do not name the optimizers. Schedule-free and SAM are known by their fields.
    state = [record._replace(slot=record.slot._replace(algorithm="")) for record in state]
    return Manifest(0, {}, None, (*members, *state))


def _as_member(record: Record, batch: tuple[int, ...]) -> Record:
    """Sets the axes that `vmap` or `pmap` has added apart."""
    if record.shape[: len(batch)] != batch:
        return record
    return record._replace(shape=record.shape[len(batch) :], batch=batch)


def _item_with_variables(step: OrbaxStep) -> str:
    items = list(step.items)
    usual = [name for name in _USUAL_ITEMS if name in items]
    if len(items) > 1 and not usual:
        raise CheckpointError(f"{step.path} holds several items: {listing(items)}. Add the right one to the path.")
    if len(usual) > 1 and usual[0] == "state" and ("state",) in stored_learner_state.roots_in(step.open(["state"])):
        return usual[1]  # that one is a bare LearnerState
    return (usual or items)[0]


def _variables(stored: list[Keys]) -> Iterator[tuple[Keys, LeafKey]]:
    """The arrays that are variables, each with its collection and path."""
    root = _root(stored)
    inside = {keys: keys[len(root) :] for keys in stored if keys[: len(root)] == root and len(keys) > len(root)}
    has_collections = any(keys[0] == PARAMS and len(keys) > 1 for keys in inside.values())
    parents = [keys[:-1] for keys in inside.values() if keys[-1] not in BOX_KEYS]
    modules = {keys[:length] for keys in parents for length in range(len(keys) + 1)}
    for whole, keys in inside.items():
        if keys[0] in _NO_VARIABLES or "opt_state" in keys:
            continue
        if keys[-1] in BOX_KEYS and keys[:-1] not in modules and len(keys) > 1 + has_collections:
            keys = keys[:-1]  # the box of an NNX variable, or of Linen's sharding metadata
        if has_collections:
            keys = keys[1:] if keys[0] == "collections" else keys  # the field of our TrainState
            yield whole, (keys[0], "/".join(keys[1:]))
        else:
            yield whole, (RNGS if RNGS in keys else NO_COLLECTION, "/".join(keys))


def _root(stored: list[Keys]) -> Keys:
    """Where the variables lie in a TrainState, or in a dict around one."""
    holders = [keys[: keys.index(PARAMS)] for keys in stored if PARAMS in keys[:-1]]
    holders = [keys for keys in holders if len(keys) < 2 and not set(keys) & set(_NO_VARIABLES)]
    if holders:
        root = min(holders, key=len)
        if root and len(set(holders)) > 1:  # such as a student and a teacher; `rename` has to choose
            return ()
        # MaxText's `params` field holds all collections.
        return (*root, PARAMS) if any(keys[: len(root) + 2] == (*root, PARAMS, PARAMS) for keys in stored) else root
    tops = {keys[0] for keys in stored}
    return ("model",) if "model" in tops and tops & set(_NO_VARIABLES) else ()
