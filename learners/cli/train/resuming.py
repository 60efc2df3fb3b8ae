"""Where a run starts: afresh, from stored weights, from its newest step, from an older one, or from another run."""

import functools
import hashlib
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from learners.checkpoint.checkpointer import Checkpointer, RenamedBefore, Restored
from learners.checkpoint.manifest import Manifest
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files
from learners.checkpoint.storage.store import Store, checkpoint_directory
from learners.cli.options import Training, renames
from learners.cli.sources import say
from learners.cli.train import journal, recovery
from learners.cli.train.feeds import Feed
from learners.cli.train.recovery import Recovery
from learners.cli.train.settings import changes_of_data, differences, settings_of
from learners.errors import CheckpointError, ConfigError, Damaged, bullets, listing
from learners.jobs.job import Job
from learners.plan import PyTree
from learners.variables.state import LearnerState
from learners.weights import sources
from learners.weights.conversion import Transpose
from learners.weights.loading import Conversion, convert
from learners.weights.ours import Choice

Rollback = dict[str, Any]
"""Marks the steps that descend from one --from-step: its `step`, and a digest of the `run` that went on from there."""


class Start(NamedTuple):
    variables: PyTree
    state: LearnerState
    extra: dict[str, Any]
    """To save with each step: the run's `settings`, its last `rollback`, its `branch`, its `best` score and more."""
    watched: Mapping[str, Any] = {}
    """The fields of the `Watchdog`."""
    metrics_before: Mapping[str, float | None] | None = None
    """Those of the restored step, if the settings or the config have changed since."""


class Starter:
    """Finds the state to start from, and takes the feed and the workdir there."""

    def __init__(self, job: Job, options: Training, workdir: Files, checkpointer: Checkpointer, feed: Feed) -> None:
        self._job, self._options, self._workdir = job, options, workdir
        self._checkpointer, self._feed, self._store = checkpointer, feed, Store(workdir.path("checkpoints"))
        self._settings, self._config = settings_of(job, options), json.loads(json.dumps(job.learner.config.to_dict()))

    def start(self, updates: int) -> Start:
        """For a run that stops after so many updates."""
        options = self._options
        if self._store.latest() is None and (options.from_step is None or options.branch_from):
            recovery.forget(self._workdir)
            return self._branched(options.branch_from) if options.branch_from else self._new()
        rollback = self._rollback()
        if decided := self._recovery_under_way(rollback):
            return self._recovered(decided)
        if rollback and self._is_pending(rollback):
            return self._rolled_back(rollback, updates)
        restored, stored = self._own_step(None)
        self._seek(restored.step, _extra(stored))
        # The only step with the rollback's mark may have proved damaged.
        return self._going_on(restored, stored, _carried(stored) | ({"rollback": rollback} if rollback else {}))

    def _new(self) -> Start:
        job, options = self._job, self._options
        variables = job.create(options.seed) if options.init_from is None else _loaded(job, options, options.init_from)
        return Start(variables, job.learner.init(variables), {"settings": self._settings})

    def _branched(self, trunk: str) -> Start:
        options, store = self._options, Store(checkpoint_directory(trunk))

        def load(step: int) -> tuple[Manifest, Restored]:  # the trunk may remove the step meanwhile
            # With a step named, a restore renames nothing.
            return store.manifest(step), self._restore(Checkpointer(store.directory, self._job.learner), step)

        stored, restored = store.read_only(options.from_step, load)
        if _extra(stored).get("branch", {}).get("cooldown"):
            raise CheckpointError(
                f"--branch-from: {trunk} is a cooldown, and the config's rates are not those that it has reached. "
                "Branch from its trunk, or take its weights with --init-from."
            )
        self._seek(restored.step, _extra(stored), options.skip_batches)
        updates = int(restored.state.applied)
        branch = {"trunk": trunk.rstrip("/"), "step": restored.step, "updates": updates, "cooldown": options.cooldown}
        return self._going_on(restored, stored, {"branch": branch})

    def _recovery_under_way(self, rollback: Rollback | None) -> Recovery | None:
        """A new --from-step overrules it."""
        decided = Recovery.read(self._workdir)
        if decided is None or rollback not in (None, decided.rollback):
            return None
        return decided if self._newest_extra().get(recovery.COUNT, 0) < decided.number else None

    def _recovered(self, decided: Recovery) -> Start:
        try:
            restored, stored = self._own_step(decided.back_to)
        except Damaged as error:
            return self._recovered(self._further_back(decided, error))
        self._seek(decided.diverged_at, _extra(stored) | decided.position)
        self._feed.renumber(restored.step)
        self._checkpointer.rollback(restored.step)
        hosts.on_first(lambda: journal.note_recovery(self._workdir, decided.line))
        extra = _carried(stored) | {recovery.COUNT: decided.number, "rollback": decided.rollback}
        start = self._going_on(restored, stored, extra)
        # The last try puts up with more, since nothing could follow it.
        return start._replace(watched={**start.watched, "is_retry": decided.number < self._options.recover})

    def _further_back(self, decided: Recovery, error: Damaged) -> Recovery:
        older = self._store.steps(lambda step: step < decided.back_to, limit=1)
        if not older:
            raise CheckpointError(
                f"{error} No older step is left to recover from. Name one with --from-step."
            ) from None
        say(f"{error} Falling back to step {older[0]}.")
        further = decided._replace(back_to=older[0], is_proven=True)
        further.write(self._workdir)
        return further

    def _rollback(self) -> Rollback | None:
        options = self._options
        if options.from_step is None or options.branch_from:
            return None
        passing_over = {"passes over": options.skip_batches} if options.skip_batches else {}
        run = json.dumps({"settings": self._settings, "config": self._config, **passing_over}, sort_keys=True)
        return {"step": options.from_step, "run": hashlib.sha256(run.encode()).hexdigest()[:16]}

    def _is_pending(self, rollback: Rollback) -> bool:
        step, store = rollback["step"], self._store
        if self._newest_extra().get("rollback") == rollback:
            say(f"The rollback to step {step} has been made before.")
            return False
        if not store.has(step):
            raise CheckpointError(
                f"--from-step {step}: {store.directory} has only the steps {store.newest_few()}. "
                "Choose one of them, or leave the option out to resume the newest."
            )
        return True

    def _rolled_back(self, rollback: Rollback, updates: int) -> Start:
        step = rollback["step"]
        restored, stored = self._own_step(step)
        if restored.state.applied > updates:
            raise ConfigError(f"--from-step {step} lies beyond the step to stop at, {updates}. Raise --steps.")
        self._seek(step, _extra(stored), self._options.skip_batches)
        recovery.forget(self._workdir)
        if self._store.steps(lambda later: later > step, limit=1):
            hosts.on_first(lambda: journal.set_aside(self._workdir, after=step))
            say(f"Rolled back. Set aside: {listing(self._checkpointer.rollback(step))}.")
            hosts.on_first(lambda: journal.cut(self._workdir, after=step))
        return self._going_on(restored, stored, _carried(stored) | {"rollback": rollback})

    def _newest_extra(self) -> dict[str, Any]:
        return _extra(self._store.find(None, self._store.manifest).result)

    def _own_step(self, step: int | None) -> tuple[Restored, Manifest]:
        restored = self._restore(self._checkpointer, step)
        stored = self._store.manifest(restored.step)
        _check_same_run(self._options, _extra(stored), self._workdir.root)
        return restored, stored

    def _restore(self, checkpointer: Checkpointer, step: int | None) -> Restored:
        job, options = self._job, self._options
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

    def _seek(self, step: int, before: Mapping[str, Any], passing_over: int = 0) -> None:
        self._feed.seek(step, before, changes_of_data(before.get("settings", self._settings), self._settings))
        if passing_over:
            self._feed.pass_over(passing_over)
            say(f"Passed over {passing_over} batches.")

    def _going_on(self, restored: Restored, stored: Manifest, extra: Mapping[str, Any]) -> Start:
        extra = {key: value for key, value in extra.items() if value is not None} | {"settings": self._settings}
        changes = list(differences(_extra(stored).get("settings", self._settings), self._settings))
        changes += differences(stored.config, self._config)
        if not changes:
            return Start(restored.variables, restored.state, extra, _extra(stored).get(recovery.WATCHDOG, {}))
        say("This differs from the run that saved it:", *(f"  {change}" for change in changes))
        # With other data or another loss, the watchdog's earlier level says nothing.
        return Start(restored.variables, restored.state, extra, metrics_before=stored.metrics)


def origin(options: Training) -> dict[str, Any]:
    """For the `extra` of step 0, which a start that failed at once leaves behind."""
    return {"origin": [options.init_from, options.seed]}


def _extra(manifest: Manifest) -> dict[str, Any]:
    return manifest.extra if isinstance(manifest.extra, dict) else {}


def _carried(manifest: Manifest) -> dict[str, Any]:
    """What each step of a run hands on to the next."""
    return {key: _extra(manifest).get(key) for key in ("best", "branch", "rollback", recovery.COUNT)}


def _check_same_run(options: Training, stored: Mapping[str, Any], workdir: str) -> None:
    """A branch resumes by the command that started it, or with none of its options."""
    if options.branch_from is not None:
        trunk, step, cooldown = (stored.get("branch", {}).get(key) for key in ("trunk", "step", "cooldown"))
        asked = options.branch_from.rstrip("/"), options.cooldown
        if (trunk, cooldown) != asked or options.from_step not in (None, step):
            held = "a run" if trunk is None else f"a branch from step {step} of {trunk}"
            held += f", with a --cooldown of {cooldown}" if cooldown else ""
            raise CheckpointError(f"--branch-from: {workdir} already holds {held}. Choose another --workdir.")
    if any(stored.get(key, value) != value for key, value in origin(options).items()):
        raise CheckpointError(
            f"{workdir} holds the first weights of another --init-from or --seed. Choose another --workdir."
        )


def _loaded(job: Job, options: Training, source: str) -> PyTree:
    """Only what the source lacks is initialised."""
    first_values = functools.partial(job.first_values, options.seed)
    transform = Transpose(options.transpose) if options.transpose else None
    allowed = options.allow_missing or (), options.allow_unused or (), options.grow or ()
    conversion = Conversion(renames(options.rename), transform, *allowed)
    use = functools.partial(convert, binding=job.binding, conversion=conversion, first_values=first_values)
    leaves, notes = sources.using(source, None, Choice(slow=False), use)
    say(f"Starting from the weights in {source}" + (f", but for:{bullets(notes)}" if notes else "."))
    return job.binding.variables.rebuild(leaves | first_values(job.binding.variables.leaves.keys() - leaves.keys()))
