"""Finds keys that are valid alone, but would give a wrong update together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from learners.config import signs, trial
from learners.optimizers import state_dtypes

if TYPE_CHECKING:
    from learners.config.schema import Config, Learner

Conflicts = Iterator[tuple[str, str]]
"""Pairs of a key, and a message that gives the cause and the fix."""


def learner_conflicts(learner: "Learner") -> Conflicts:
    """Yields the conflicts among the keys of one learner."""
    yield from _within_optimizer(learner)
    yield from _with_phase(learner)

    tracker = learner.optimizer.first_with("tracks_weights")
    for key in ("lookahead", "independent_decay"):
        if tracker and getattr(learner, key):
            yield key, f"{tracker} keeps its own track of the weights, which {key} would break."
    if learner.independent_decay:
        for schedule in learner.optimizer.rate_schedules:
            if not schedule.peak:
                fix = "Use a built-in schedule that never rises above its `peak_value` or `init_value`."
                yield "independent_decay", f"the arguments of {schedule.name} do not tell its peak. {fix}"
    if learner.kfac and learner.kfac.kl_clip is not None and learner.optimizer.rate is None:
        yield "kfac", "`kl_clip` needs an optimizer with a `learning_rate`. Add one, or set `kl_clip: null`."


def _within_optimizer(learner: "Learner") -> Conflicts:
    """Checks the signs and the order of the chain, and that its state can be stored in `state_dtype`."""
    chain = learner.optimizer
    for mistake in signs.sign_mistakes(chain):
        yield "optimizer", mistake
    if any(transform.searches for transform in chain.transforms[:-1]):
        yield "optimizer", "a line search must end its chain, or the step would not be the one it found."
    if state_dtypes.has_codes(learner.state_dtype):
        obstacle = trial.why_not_narrowed(chain)
        if obstacle:
            yield "state_dtype", f"{learner.state_dtype} cannot be used: {obstacle}"


def _with_phase(learner: "Learner") -> Conflicts:
    """Checks the keys that say on which steps the learner runs."""
    if learner.stop_step is not None and learner.stop_step <= learner.start_step:
        yield "stop_step", f"must come after start_step ({learner.start_step}), or the learner never runs."
    has_phase = learner.start_step or learner.stop_step or learner.period != 1
    if learner.workers and has_phase:
        cause = "a worker that skips a step would leave its phase later than the others, and miss a sync"
        yield "lookahead", f"{cause}. Leave out `start_step`, `stop_step` and `period`, or `axis_name`."


def config_conflicts(config: "Config") -> Conflicts:
    """Yields the conflicts among the top-level keys, and between those and a learner."""
    if "live" in config.averages:
        yield "averages", "`live` is the name of the model's own weights. Give the average another."
    if config.steps_per_epoch and config.updates_per_epoch:
        yield "updates_per_epoch", "takes the place of `steps_per_epoch`. Set that to null."
    if config.accumulate != 1:
        yield from _with_accumulation(config)
    for name, learner in config.learners.items():
        if config.sam and learner.optimizer.searches:
            cause = f"the line search of learner '{name}' needs the gradient of the loss itself"
            yield "sam", f"{cause}. Leave one of the two out."
        yield from _with_curvature(config, name, learner)
        yield from _with_zero_nans(config, name, learner)
        yield from _with_reused_gradient(config, name, learner)


def _with_accumulation(config: "Config") -> Conflicts:
    learners = config.learners.items()
    features = [f"the line search of learner '{name}'" for name, learner in learners if learner.optimizer.searches]
    features += [f"the K-FAC of learner '{name}'" for name, learner in learners if learner.kfac]
    if config.sam:
        features.append("`sam`")
    for feature in features:
        yield "accumulate", f"{feature} needs all rows of an update in one call. Use `microbatches`."
    if any(learner.workers for _, learner in learners):
        cause = "a worker that drops a call would update later than the others, and miss their `lookahead`"
        yield "accumulate", f"{cause}. Use `microbatches`."
    if config.steps_per_epoch:
        cause = "beside `accumulate` it may count batches, but durations count updates"
        fix = "Write `updates_per_epoch`, an epoch's batches divided by `accumulate`, and set this key to null."
        yield "steps_per_epoch", f"{cause}. {fix}"


def _with_curvature(config: "Config", name: str, learner: "Learner") -> Conflicts:
    """Refuses clips and bounds beside L-BFGS, which needs the true gradients and must take its whole step."""
    transforms = learner.optimizer.transforms
    positions = [index for index, transform in enumerate(transforms) if transform.traits.estimates_curvature]
    if not positions:
        return
    estimator = transforms[positions[0]].name
    earlier_transforms = transforms[: positions[0]]

    clips = [transform.name for transform in earlier_transforms if "clip" in transform.name]
    if _clips_global_norm(config, learner):
        clips.append("clip_global_norm")
    for clip in clips:
        cause = f"{estimator} estimates the curvature from the gradients, and stalls if `{clip}` changes them"
        yield "learners", f"{name}: {cause}. Take the clip out."
    bound = learner.optimizer.first_with("bounds_weights")
    if bound:
        cause = f"{estimator} knows nothing of the bound that `{bound}` sets, and would miss the minimum"
        yield "learners", f"{name}: {cause}. Use a first-order optimizer, or build the bound into the model."


def _with_zero_nans(config: "Config", name: str, learner: "Learner") -> Conflicts:
    """Refuses skips and clips beside `zero_nans`. They read the gradients' norm before the chain removes the NaNs."""
    if not any(transform.name == "zero_nans" for transform in learner.optimizer.walk()):
        return
    skip = config.skip
    if skip.nonfinite or skip.spike or skip.max_norm is not None or config.loss_scale:
        fix = "Take `zero_nans` out; or write `skip: {nonfinite: false}`, with no other skip and no `loss_scale`."
        yield "skip", f"a NaN skips the whole step before the `zero_nans` of learner '{name}' sees it. {fix}"
    elif _clips_global_norm(config, learner):
        cause = "`clip_global_norm` would measure a NaN before `zero_nans` removes it, and not clip"
        yield "learners", f"{name}: {cause}. Put `clip_by_global_norm` after `zero_nans` in the chain instead."


def _with_reused_gradient(config: "Config", name: str, learner: "Learner") -> Conflicts:
    """Refuses what would make the last line search's gradient stale, such as weights that move after the search."""
    if not learner.reuse_gradient:
        return
    if not learner.optimizer.searches:
        yield "learners", f"{name}: `reuse_gradient` has no effect without a line search."
    obstacles = {
        "another learner": len(config.learners) > 1,
        "`lr_scales`": config.lr_scales,
        "`loss_scale`": config.loss_scale,
        "`independent_decay`": learner.independent_decay,
        "`lookahead`": learner.lookahead,
        "`kfac`": learner.kfac,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            yield "learners", f"{name}: beside {obstacle}, each step needs a new gradient. Take `reuse_gradient` out."


def _clips_global_norm(config: "Config", learner: "Learner") -> bool:
    return config.clip_global_norm is not None or learner.clip_global_norm is not None
