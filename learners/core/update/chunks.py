"""Cuts a learner's share into chunks of a few leaves, so that only one at a time needs temporary memory."""

from learners.core.arrays import placing, trees
from learners.core.gradients import state_owners
from learners.core.parts import matrices, parts_of
from learners.core.plan import Flat, LeafKey, Plan
from learners.core.update.outcome import Share

_FEW_PARAMS = 2**16


def split(plan: Plan, learner: str, whole: Share) -> list[Share]:
    """Returns the chunks. Each has the state of its own leaves, and all the counts that leaves have in common."""
    key_groups = _key_groups(plan, learner)
    if len(key_groups) == 1:
        return [whole]
    owners = [part for part in state_owners(plan, learner) if part.state_in(whole.state) is not None]

    chunks = []
    for keys in key_groups:
        part_states = {part.name: part.restrict(part.state_in(whole.state), set(keys)) for part in owners}
        params = {key: whole.params[key] for key in keys}
        updates = {key: whole.updates[key] for key in keys if key in whole.updates}
        chunks.append(Share(whole.state._replace(**part_states), params, updates))
    return chunks


def join(whole: Share, chunks: list[Share]) -> Share:
    """Undoes `split` for the updated chunks. `whole` is the share that they were cut from."""
    if len(chunks) == 1:
        return chunks[0]
    # The last chunk gives the counts that all have in common. One without any elements has not advanced those.
    chunks = sorted(chunks, key=_has_elements)
    params: Flat = {}
    updates: Flat = {}
    for chunk in chunks:
        params |= chunk.params
        updates |= chunk.updates
    state = trees.merge(whole.state, [chunk.state for chunk in chunks])
    return Share(state, params, updates)


def must_take_turns(plan: Plan, learner: str) -> bool:
    """Returns whether each chunk must wait for the one before it, so that a device holds the transfers of only one."""
    return plan.config.learners[learner].offload or len(matrices.turns(plan, learner)) > 1


def _has_elements(chunk: Share) -> bool:
    return any(param.size for param in chunk.params.values())


def _key_groups(plan: Plan, learner: str) -> list[list[LeafKey]]:
    """Returns the leaves of each chunk."""
    if not all(part.leaf_by_leaf for part in parts_of(plan, learner)):
        return [plan.trained([learner])]
    if plan.config.learners[learner].offload:
        return placing.group_neighbours(plan.owned[learner])
    if _has_intermediates(plan, learner):
        return placing.group_neighbours(plan.owned[learner], parts=8)  # no more, since each takes time to trace
    return matrices.turns(plan, learner)


def _has_intermediates(plan: Plan, learner: str) -> bool:
    """Returns whether a CPU would store large arrays between its passes over the leaves. Chunks reuse that memory."""
    options = plan.config.learners[learner]
    if options.workers or options.optimizer.first_with("gathers_updates"):  # their leaves share collectives
        return False
    all_traits = [transform.traits for transform in options.optimizer.walk()]
    takes_one_pass = all(traits.elementwise and traits.stays_finite for traits in all_traits)
    param_count = sum(leaf.size for leaf in plan.owned[learner])
    return not takes_one_pass and param_count > _FEW_PARAMS
