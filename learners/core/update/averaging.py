"""The last change of a step: the averages move towards the new variables."""

from learners.core.arrays.numerics import Condition, all_of
from learners.core.parts import averages, master
from learners.core.step import Step
from learners.core.update import copies
from learners.core.update.outcome import Outcome
from learners.core.update.trials import Trial


def update_averages(step: Step, outcome: Outcome, trials: dict[str, Trial], is_accepted: Condition) -> Outcome:
    """Updates each average that ticks on this step, if the step is accepted."""
    plan = step.plan
    state = outcome.state
    if not state.averages:
        return outcome

    # Under optax's SAM, the live weights may be a trial point uphill. An average follows the true ones instead.
    iterates = {key: formula for key, formula in copies.formulas(plan).items() if formula.is_iterate}
    followed = outcome.variables | copies.compute(plan, iterates, outcome.variables, state)
    masters = {key: array for key, array in master.of(state.learners.values()).items() if key not in iterates}
    has_run = {learner: all_of(step.is_active(learner), trial.is_finite) for learner, trial in trials.items()}

    new_averages = {}
    for name, average in state.averages.items():
        ticks = all_of(is_accepted, averages.ticks(plan, name, has_run))
        new_averages[name] = averages.update(plan, name, average, followed, masters, ticks, step.inputs)
    return outcome._replace(state=state._replace(averages=new_averages))
