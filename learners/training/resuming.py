"""Starts a run: afresh, from stored weights, from its newest step, from an older one, or from another run."""

import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from learners.checkpoint.checkpointer import Checkpointer, RenamedBefore, Restored
from learners.checkpoint.manifest import Manifest
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.filesystems import Files, resolve
from learners.checkpoint.storage.store import Store, checkpoint_directory
from learners.core.plan import PyTree
from learners.errors import CheckpointError, ConfigError, Damaged, bullets, listing
from learners.jobs.job import Job
from learners.training import metrics_file, recovery, settings
from learners.training.console import say
from learners.training.data import DataIterator
from learners.training.options import Options
from learners.training.record import RunRecord
from learners.training.recovery import Recovery
from learners.training.saving import Saver
from learners.variables.learner_state import LearnerState
from learners.weights import formats
from learners.weights.conversion import Transpose
from learners.weights.loading import Conversion, convert
from learners.weights.ours import WeightChoice

Rollback = dict[str, Any]
"""A value of `RunRecord.rollback`. It marks the steps that descend from one `from_step`."""


class Start(NamedTuple):
    variables: PyTree
    state: LearnerState
    record: RunRecord
    metrics: Mapping[str, float | None] = {}
    """The metrics that were saved with the step."""
    has_changed: bool = False
    """Whether the settings or the config differ from those of the run that saved it."""
    is_retry: bool = False
    """Whether the run has just gone back after a divergence."""


class _StoredStep(NamedTuple):
    restored: Restored
    manifest: Manifest
    record: RunRecord


class Starter:
    """Finds the state to start from, and takes the data and the workdir there."""

    def __init__(self, job: Job, options: Options, workdir: Files, saver: Saver, data: DataIterator) -> None:
        self._job = job
        self._options = options
        self._workdir = workdir
        self._saver = saver
        self._store = saver.store
        self._data = data
        self._settings = settings.settings_of(job, options)
        self._config = json.loads(json.dumps(job.learner.config.to_dict()))

    def start(self, updates: int) -> Start:
        """Starts a run that is to stop after so many updates."""
        options = self._options
        is_empty = self._store.latest() is None
        if is_empty and (options.from_step is None or options.branch_from):
            recovery.forget(self._workdir)
            return self._branch(options.branch_from) if options.branch_from else self._begin()
        rollback = self._requested_rollback()
        decision = Recovery.read(self._workdir)
        if decision and self._is_under_way(decision, rollback):
            return self._recover(decision)
        if rollback and self._is_pending(rollback):
            return self._roll_back(rollback, updates)
        return self._resume(decision, rollback)

    def _begin(self) -> Start:
        job = self._job
        options = self._options
        variables = job.create(options.seed) if options.init_from is None else _load(job, options, options.init_from)
        record = RunRecord(self._settings, origin=[options.init_from, options.seed])
        return Start(variables, job.learner.init(variables), record)

    def _resume(self, decision: Recovery | None, rollback: Rollback | None) -> Start:
        stored = self._restore_from_workdir(None)
        self._seek(stored.restored.step, stored.record)
        if decision and stored.record.recoveries < decision.number:
            # The steps after that recovery are lost. The run meets its divergence again, and decides anew.
            recovery.forget(self._workdir)
        if rollback:  # the only step with its mark may have proved damaged
            stored.record.rollback = rollback
        return self._go_on(stored)

    def _branch(self, trunk: str) -> Start:
        options = self._options
        store = Store(checkpoint_directory(trunk))

        def load(step: int) -> _StoredStep:  # the trunk may remove the step meanwhile
            manifest = store.manifest(step)
            # With a step named, a restore renames nothing.
            restored = self._restore(Checkpointer(store.directory, self._job.learner), step)
            return _StoredStep(restored, manifest, RunRecord.of(manifest))

        stored = store.read_only(options.from_step, load)
        if stored.record.cooldown:
            raise CheckpointError(
                f"--branch-from: {trunk} is a cooldown, and the config's rates are not those that it has reached. "
                "Branch from its trunk, or take its weights with --init-from."
            )
        _check_same_first_weights(options, stored.record, trunk)
        step = stored.restored.step
        self._seek(step, stored.record, options.skip_batches)
        updates = int(stored.restored.state.applied)
        branch = {"trunk": trunk.rstrip("/"), "step": step, "updates": updates, "cooldown": options.cooldown}
        record = dataclasses.replace(stored.record, branch=branch, rollback=None, recoveries=0, best={})
        return self._go_on(stored._replace(record=record))

    def _is_under_way(self, decision: Recovery, rollback: Rollback | None) -> bool:
        is_overruled = rollback not in (None, decision.rollback)
        if is_overruled or self._newest_record().recoveries >= decision.number:
            return False
        # If its step has been pruned, the recovery was done long ago, and the steps that said so are damaged.
        return self._store.has(decision.back_to)

    def _recover(self, decision: Recovery) -> Start:
        try:
            stored = self._restore_from_workdir(decision.back_to)
        except Damaged as error:
            return self._recover(self._further_back(decision, error))
        record = stored.record
        record.position = decision.position
        self._seek(decision.diverged_at, record)
        self._data.renumber(decision.back_to)
        self._saver.checkpointer.rollback(decision.back_to)
        hosts.on_process_0(lambda: metrics_file.note_recovery(self._workdir, decision.line))

        record.recoveries = decision.number
        record.rollback = decision.rollback
        return self._go_on(stored)._replace(is_retry=True)

    def _further_back(self, decision: Recovery, error: Damaged) -> Recovery:
        older = self._store.steps(lambda step: step < decision.back_to, limit=1)
        if not older:
            raise CheckpointError(
                f"{error} No older step is left to recover from. Name one with --from-step."
            ) from None
        say(f"{error} Falling back to step {older[0]}.")
        further = dataclasses.replace(decision, back_to=older[0], is_proven=True)
        further.write(self._workdir)
        return further

    def _requested_rollback(self) -> Rollback | None:
        options = self._options
        if options.from_step is None or options.branch_from:
            return None
        # A folder that goes on filling must not make the same command roll back again.
        chosen = {name: value for name, value in self._settings.items() if name != settings.DATA_FILES}
        run: dict[str, Any] = {"settings": chosen, "config": self._config}
        if options.skip_batches:
            run["passes over"] = options.skip_batches
        digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()
        return {"step": options.from_step, "run": digest[:16]}

    def _is_pending(self, rollback: Rollback) -> bool:
        step = rollback["step"]
        if self._newest_record().rollback == rollback:
            say(f"The rollback to step {step} has been made before.")
            return False
        if not self._store.has(step):
            raise CheckpointError(
                f"--from-step {step}: {self._store.directory} has only the steps "
                f"{self._store.describe_newest_steps()}. "
                "Choose one of them, or leave the option out to resume the newest."
            )
        return True

    def _roll_back(self, rollback: Rollback, updates: int) -> Start:
        step = rollback["step"]
        stored = self._restore_from_workdir(step)
        if stored.restored.state.applied > updates:
            raise ConfigError(f"--from-step {step} lies beyond the step to stop at, {updates}. Raise --steps.")
        self._seek(step, stored.record, self._options.skip_batches)
        recovery.forget(self._workdir)
        if self._store.steps(lambda later: later > step, limit=1):
            hosts.on_process_0(lambda: metrics_file.set_aside(self._workdir, after=step))
            say(f"Rolled back. Set aside: {listing(self._saver.checkpointer.rollback(step))}.")
            hosts.on_process_0(lambda: metrics_file.cut(self._workdir, after=step))
        stored.record.rollback = rollback
        return self._go_on(stored)

    def _newest_record(self) -> RunRecord:
        return RunRecord.of(self._store.find(None, self._store.manifest).result)

    def _restore_from_workdir(self, step: int | None) -> _StoredStep:
        restored = self._restore(self._saver.checkpointer, step)
        manifest = self._store.manifest(restored.step)
        record = RunRecord.of(manifest)
        _check_same_branch(self._options, record, self._workdir.root)
        _check_same_first_weights(self._options, record, self._workdir.root, is_untrained=restored.step == 0)
        return _StoredStep(restored, manifest, record)

    def _restore(self, checkpointer: Checkpointer, step: int | None) -> Restored:
        options = self._options
        like = self._job.create(options.seed) if options.migrate or options.grow else self._job.shapes
        rename = options.rename if options.init_from is None else None  # or else it is for those weights
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RenamedBefore)
            restored = checkpointer.restore(like, step, options.migrate, rename=rename, grow=options.grow)
        for warning in caught:
            if warning.category is RenamedBefore:  # no cause for alarm: the same command is how one resumes
                say(warning.message)
            else:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        say(f"Resuming from step {restored.step}.")
        if restored.report.changed:
            say(restored.report)
        return restored

    def _seek(self, step: int, record: RunRecord, skip_batches: int = 0) -> None:
        before = settings.comparable(record.settings, self._settings)
        self._data.seek(step, record.position, settings.changes_of_data(before, self._settings))
        if skip_batches:
            self._data.pass_over(skip_batches)
            say(f"Passed over {skip_batches} batches.")

    def _go_on(self, stored: _StoredStep) -> Start:
        """Starts from a stored step, and says how this run differs from the one that saved it."""
        before = settings.comparable(stored.record.settings, self._settings)
        changes = [
            *settings.differences(before, self._settings),
            *settings.differences(stored.manifest.config, self._config),
        ]
        record = dataclasses.replace(stored.record, settings=self._settings)
        if changes:
            say("This differs from the run that saved it:", *(f"  {change}" for change in changes))
        restored = stored.restored
        return Start(restored.variables, restored.state, record, stored.manifest.metrics, has_changed=bool(changes))


def _check_same_branch(options: Options, record: RunRecord, workdir: str) -> None:
    """Checks that a branch is resumed by the command that started it, or without `branch_from`."""
    if options.branch_from is None:
        return
    branch = record.branch
    if branch is None:
        raise CheckpointError(f"--branch-from: {workdir} already holds a run. Choose another --workdir.")
    is_same_trunk = _is_same_path(branch["trunk"], options.branch_from)
    if is_same_trunk and options.from_step in (None, branch["step"]) and options.cooldown == record.cooldown:
        return
    cooldown = f", with a --cooldown of {record.cooldown}" if record.cooldown else ""
    raise CheckpointError(
        f"--branch-from: {workdir} already holds a branch from step {branch['step']} of {branch['trunk']}{cooldown}. "
        "Choose another --workdir."
    )


def _check_same_first_weights(options: Options, record: RunRecord, workdir: str, is_untrained: bool = False) -> None:
    """Refuses options that ask for other first weights than a run has started from, since they would have no effect.

    Once a run has trained, it may be resumed without its `init_from`, and under another seed.
    """
    if record.origin is None:
        if options.init_from:
            say(f"--init-from is not read, since {workdir} holds a run.")
        return
    source, seed = record.origin
    is_same_source = _is_same_path(source, options.init_from)
    if is_untrained and not (is_same_source and seed == options.seed):
        raise CheckpointError(
            f"{workdir} holds the first weights of another --init-from or --seed. Choose another --workdir."
        )
    if options.init_from and not is_same_source:
        raise CheckpointError(
            f"--init-from {options.init_from}: {workdir} holds a run that started from {source or 'new weights'}. "
            "Choose another --workdir, or leave --init-from out to go on with that run."
        )


def _is_same_path(stored: str | None, given: str | None) -> bool:
    """Compares two paths on process 0, since the other hosts may know the same files by other paths."""
    return hosts.on_process_0(lambda: (stored and resolve(stored)) == (given and resolve(given)))


def _load(job: Job, options: Options, source: str) -> PyTree:
    """Reads the first weights from a source. Only those that it lacks are initialised."""
    first_values = functools.partial(job.first_values, options.seed)
    transform = Transpose(options.transpose) if options.transpose else None
    conversion = Conversion(options.rename or {}, transform, options.allow_missing, options.allow_unused, options.grow)
    read = functools.partial(convert, binding=job.binding, conversion=conversion, first_values=first_values)
    leaves, notes = formats.with_source(source, None, WeightChoice(slow=False), read)
    ending = f", but for:{bullets(notes)}" if notes else "."
    say(f"Starting from the weights in {source}{ending}")
    missing = job.binding.variables.leaves.keys() - leaves.keys()
    return job.binding.variables.rebuild(leaves | first_values(missing))
