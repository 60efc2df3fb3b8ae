"""Where a run starts: afresh, from stored weights, from its newest step, from an older one, or from another run."""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from learners.checkpoint.checkpointer import Checkpointer, RenamedBefore, Restored
from learners.checkpoint.manifest import Manifest
from learners.checkpoint.restoring import Restoring
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files
from learners.checkpoint.storage.store import Found, Store
from learners.cli.options import Training, renames
from learners.cli.sources import say
from learners.cli.train import journal, recovery
from learners.cli.train.feeds import Changes, Feed
from learners.cli.train.recovery import Recovery
from learners.errors import CheckpointError, ConfigError, Damaged, bullets, listing
from learners.jobs.job import Job
from learners.plan import PyTree
from learners.variables.state import LearnerState
from learners.weights import sources
from learners.weights.conversion import Transpose
from learners.weights.loading import Conversion, convert
from learners.weights.ours import Choice

_SAMPLE_BYTES = 2**24


class Start(NamedTuple):
    variables: PyTree
    state: LearnerState
    extra: dict[str, Any]
    """To save with each step: the run's `settings`, its last `rollback`, its `branch`, its `best` score and more."""
    metrics_before: Mapping[str, float | None] | None = None
    """Those of the restored step, if the settings or the config have changed since."""


def start(job: Job, options: Training, updates: int, workdir: Files, checkpointer: Checkpointer, feed: Feed) -> Start:
    store, settings = Store(workdir.path("checkpoints")), _settings(job, options)
    if store.latest() is None and (options.from_step is None or options.branch_from):
        recovery.forget(workdir)
        if options.branch_from:
            return _branched(job, options, options.branch_from, settings, feed)
        variables = job.create(options.seed) if options.init_from is None else _loaded(job, options, options.init_from)
        return Start(variables, job.learner.init(variables), {"settings": settings})

    passing_over = {"passes over": options.skip_batches} if options.skip_batches else {}
    run = {"settings": settings, "config": _plain_config(job), **passing_over}
    rollback = None if options.branch_from else _rollback(options.from_step, run)
    decided = _recovery_under_way(workdir, store, rollback)
    rolling_back = not decided and rollback is not None and _is_pending(rollback, store)
    if decided:
        decided, restored = _gone_back(job, options, checkpointer, workdir, decided)
    else:
        restored = _restore(job, options, checkpointer, options.from_step if rolling_back else None)
    if rolling_back and restored.state.applied > updates:
        raise ConfigError(f"--from-step {restored.step} lies beyond the step to stop at, {updates}. Raise --steps.")
    stored = store.manifest(restored.step)
    before = _extra(stored) | (decided.position if decided else {})
    _check_branch(options, before.get("branch"), workdir)
    if any(before.get(key, value) != value for key, value in origin(options).items()):
        raise CheckpointError(
            f"{workdir.root} holds the first weights of another --init-from or --seed. Choose another --workdir."
        )
    taken_at = decided.diverged_at if decided else restored.step
    _seek(feed, taken_at, before, settings, options.skip_batches if rolling_back else 0)

    if decided:
        feed.renumber(restored.step)
        checkpointer.rollback(restored.step)
        hosts.on_first(lambda: journal.note_recovery(workdir, decided.line))
        before |= {recovery.COUNT: decided.number, "rollback": decided.rollback}
    elif rolling_back:
        recovery.forget(workdir)
        if store.steps(lambda step: step > restored.step, limit=1):
            hosts.on_first(lambda: journal.set_aside(workdir, after=restored.step))
            say(f"Rolled back. Set aside: {listing(checkpointer.rollback(restored.step))}.")
            hosts.on_first(lambda: journal.cut(workdir, after=restored.step))
    has_changed = _tell_changes(job, stored, settings)
    extra = {key: before.get(key) for key in ("best", "branch", recovery.COUNT)}
    extra |= {"settings": settings, "rollback": rollback or before.get("rollback")}
    # With other data or another loss, the earlier level says nothing.
    watched = {} if has_changed else before.get(recovery.WATCHDOG, {})
    # The last try puts up with more, since nothing could follow it.
    extra[recovery.WATCHDOG] = watched | ({"is_retry": decided.number < options.recover} if decided else {})
    extra = {key: value for key, value in extra.items() if value is not None}
    return Start(restored.variables, restored.state, extra, stored.metrics if has_changed else None)


def origin(options: Training) -> dict[str, Any]:
    """For the `extra` of step 0, which a start that failed at once leaves behind."""
    return {"origin": [options.init_from, options.seed]}


def _gone_back(
    job: Job, options: Training, checkpointer: Checkpointer, workdir: Files, decided: Recovery
) -> tuple[Recovery, Restored]:
    """Further than was decided, if that step proves damaged."""
    try:
        return decided, _restore(job, options, checkpointer, decided.back_to)
    except Damaged as error:
        older = Store(workdir.path("checkpoints")).steps(lambda step: step < decided.back_to, limit=1)
        if not older:
            raise CheckpointError(
                f"{error} No older step is left to recover from. Name one with --from-step."
            ) from None
        say(f"{error} Falling back to step {older[0]}.")
    further = decided._replace(back_to=older[0], is_proven=True)
    further.write(workdir)
    return _gone_back(job, options, checkpointer, workdir, further)


def _plain_config(job: Job) -> Any:
    return json.loads(json.dumps(job.learner.config.to_dict()))


def _extra(manifest: Manifest) -> dict[str, Any]:
    return manifest.extra if isinstance(manifest.extra, dict) else {}


def _seek(feed: Feed, step: int, before: Mapping[str, Any], settings: Mapping[str, Any], passing_over: int) -> None:
    feed.seek(step, before, _changes_of_data(before.get("settings", settings), settings))
    if passing_over:
        feed.pass_over(passing_over)
        say(f"Passed over {passing_over} batches.")


def _tell_changes(job: Job, stored: Manifest, settings: Mapping[str, Any]) -> bool:
    changes = list(_differences(_extra(stored).get("settings", settings), settings))
    changes += _differences(stored.config, _plain_config(job))
    if changes:
        say("This differs from the run that saved it:", *(f"  {change}" for change in changes))
    return bool(changes)


def _recovery_under_way(workdir: Files, store: Store, rollback: Mapping[str, Any] | None) -> Recovery | None:
    """A new --from-step overrules it."""
    decided = Recovery.read(workdir)
    if decided is None or rollback not in (None, decided.rollback):
        return None
    newest = _extra(store.find(None, store.manifest).result)
    return decided if newest.get(recovery.COUNT, 0) < decided.number else None


class _Onlooker(Checkpointer):
    """Reads a directory that belongs to another run, and leaves even its damaged steps where they are."""

    def _note(self, found: Found[Any], restoring: Restoring) -> None:
        for cause in found.damaged.values():
            say(f"{cause} Falling back to step {found.step}.")


def _branched(job: Job, options: Training, trunk: str, settings: dict[str, Any], feed: Feed) -> Start:
    store = Store(sources.checkpoint_directory(trunk))

    def load(step: int) -> tuple[Manifest, Restored]:  # the trunk may remove the step meanwhile
        return store.manifest(step), _restore(job, options, _Onlooker(store.directory, job.learner), step)

    stored, restored = store.read_only(options.from_step, load)
    if _extra(stored).get("branch", {}).get("cooldown"):
        raise CheckpointError(
            f"--branch-from: {trunk} is a cooldown, and the config's rates are not those that it has reached. "
            "Branch from its trunk, or take its weights with --init-from."
        )
    _seek(feed, restored.step, _extra(stored), settings, options.skip_batches)
    branch = {
        "trunk": _trunk(options),
        "step": restored.step,
        "updates": int(restored.state.applied),
        "cooldown": options.cooldown,
    }
    extra = {"settings": settings, "branch": branch}
    has_changed = _tell_changes(job, stored, settings)
    if recovery.WATCHDOG in _extra(stored) and not has_changed:
        extra[recovery.WATCHDOG] = _extra(stored)[recovery.WATCHDOG]
    return Start(restored.variables, restored.state, extra, stored.metrics if has_changed else None)


def _trunk(options: Training) -> str | None:
    return options.branch_from and options.branch_from.rstrip("/")


def _check_branch(options: Training, branch: Mapping[str, Any] | None, workdir: Files) -> None:
    """A branch resumes by the command that started it, or with none of its options."""
    if options.branch_from is None:
        return
    held = "a run"
    if branch is not None:
        trunk, step, cooldown = branch["trunk"], branch["step"], branch["cooldown"]
        if (trunk, cooldown) == (_trunk(options), options.cooldown) and options.from_step in (None, step):
            return
        held = f"a branch from step {step} of {trunk}" + (f", with a --cooldown of {cooldown}" if cooldown else "")
    raise CheckpointError(f"--branch-from: {workdir.root} already holds {held}. Choose another --workdir.")


def _loaded(job: Job, options: Training, source: str) -> PyTree:
    """Only what the source lacks is initialised."""
    first_values = functools.partial(job.first_values, options.seed)
    transform = Transpose(options.transpose) if options.transpose else None
    allowed = options.allow_missing or (), options.allow_unused or (), options.grow or ()
    conversion = Conversion(renames(options.rename), transform, *allowed)
    use = functools.partial(convert, binding=job.binding, conversion=conversion, first_values=first_values)
    leaves, notes = sources.using(source, None, Choice(), use)
    say(f"Starting from the weights in {source}" + (f", but for:{bullets(notes)}" if notes else "."))
    return job.binding.variables.rebuild(leaves | first_values(job.binding.variables.leaves.keys() - leaves.keys()))


def show_rates(before: Mapping[str, float | None], after: Mapping[str, float]) -> None:
    for name, rate in after.items():
        if name.endswith("/learning_rate"):
            old = before.get(name)
            say(f"{name}: {'unknown' if old is None else format(old, 'g')} before, {rate:g} now")


def _restore(job: Job, options: Training, checkpointer: Checkpointer, step: int | None) -> Restored:
    like = job.create(options.seed) if options.migrate or options.grow else job.shapes
    rename = renames(options.rename) if options.init_from is None else None  # or else it is for those weights
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RenamedBefore)
        restored = checkpointer.restore(like, step, options.migrate, rename=rename, grow=options.grow or ())
    for each in caught:
        if each.category is RenamedBefore:  # no cause for alarm: the same command is how one resumes
            say(each.message)
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    say(f"Resuming from step {restored.step}.")
    if restored.report.changed:
        say(restored.report)
    return restored


def _rollback(step: int | None, run: Mapping[str, Any]) -> dict[str, Any] | None:
    """What marks the steps that descend from this very rollback."""
    digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:16]
    return None if step is None else {"step": step, "run": digest}


def _is_pending(rollback: Mapping[str, Any], store: Store) -> bool:
    step, newest = rollback["step"], store.find(None, store.manifest).result
    if _extra(newest).get("rollback") == rollback:
        say(f"The rollback to step {step} has been made before.")
        return False
    if not store.has(step):
        raise CheckpointError(
            f"--from-step {step}: {store.directory} has only the steps {store.newest_few()}. "
            "Choose one of them, or leave the option out to resume the newest."
        )
    return True


def _settings(job: Job, options: Training) -> dict[str, Any]:
    """What decides a run's course, besides its config."""
    settings = {
        "task": options.task or "text",
        "seed": options.seed,
        "batch size": job.task.batch_size,
        "data": options.data,
    }
    settings |= {f"input {name}": value for name, value in job.inputs.items()}
    return settings | {"data content": hosts.on_first(lambda: _sampled_digest(options.data))}


def _changes_of_data(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    """A file that has only been moved holds the same data."""
    names = "task", "data content" if old.get("data content") and new["data content"] else "data"
    has_other_data = any(old.get(name, new[name]) != new[name] for name in names)
    return Changes(has_other_data, old.get("batch size", new["batch size"]))


def _sampled_digest(path: str | None) -> str | None:
    """From a file's size and both of its ends, since it may be huge. None if `--data` names no local file."""
    if path is not None and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            size, digest = os.path.getsize(path), hashlib.sha256(file.read(_SAMPLE_BYTES))
            file.seek(max(size - _SAMPLE_BYTES, 0))
            digest.update(file.read())
            return f"{size:,} bytes, {digest.hexdigest()[:12]}"
    return None


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}" if path else str(key))
    elif old != new:
        before, after = ("not set" if x is None else json.dumps(x, ensure_ascii=False) for x in (old, new))
        yield f"{path}: {before} -> {after}"
