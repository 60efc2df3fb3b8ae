"""The `Checkpointer`, which saves and restores the steps of a run."""

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from learners.checkpoint import extras, snapshot, validation
from learners.checkpoint.manifest import FIELDS, Manifest, Read
from learners.checkpoint.migration import stale
from learners.checkpoint.migration.growth import Growth
from learners.checkpoint.migration.matching import MigrationReport
from learners.checkpoint.refreshing import refreshing
from learners.checkpoint.restoring import StepReader
from learners.checkpoint.storage import hosts, retention, writer
from learners.checkpoint.storage.filesystems import Directory
from learners.checkpoint.storage.store import LoadedStep, Store
from learners.checkpoint.storage.writer import Writer
from learners.core.arrays.checksums import checksums
from learners.core.plan import Flat, PyTree
from learners.errors import CheckpointError, Damaged, listing
from learners.flax.nnx_optimizer import Optimizer
from learners.flax.nnx_variables import ModelView
from learners.flax.train_state import TrainState, learner_variables
from learners.learner import CompositeLearner
from learners.variables import unseeded
from learners.variables.learner_state import LearnerState, caught_up

_log = logging.getLogger("learners")


@dataclasses.dataclass(frozen=True)
class Restored:
    """What `Checkpointer.restore` returns.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> with learners.Checkpointer("resumed", learner) as checkpointer:
        ...     checkpointer.save(variables, learner.init(variables), extra={"epoch": 2})
        ...     restored = checkpointer.restore(variables)
        >>> restored.step, restored.extra
        (0, {'epoch': 2})
    """

    variables: PyTree
    """The model's variables, in the containers and shardings of `variables_like`."""
    state: LearnerState
    """The learner's state."""
    extra: Any
    """What was saved as `extra`."""
    report: MigrationReport
    """What a migration has changed."""
    train_state: TrainState | None = None
    """The restored TrainState, if `variables_like` was one."""
    step: int = 0
    """The number under which the step was saved."""


class RenamedBefore(UserWarning):
    """The warning that a `rename` was left out, because the restored step has already been through it."""


class _OlderRestore(NamedTuple):
    """A restore of a step that is not the newest. A save that continues from that step rolls the later ones back."""

    step: int
    damaged: list[int]
    """The later steps that the restore found damaged, but could not set aside."""


class _Loaded(NamedTuple):
    """The contents of one step, before they are put into the user's containers."""

    manifest: Manifest
    restoring: StepReader
    leaves: Flat
    state: LearnerState
    extra: Any


_last_renames: dict[str, list[list[str | None]]] = {}
"""The last `rename` in each directory. It is global, since one Checkpointer may restore and another may save."""


class Checkpointer:
    """Saves the steps of a run into a directory, on a disk or on Cloud Storage, and restores them.

    Use it in a `with` block, or call `close`: that waits for the last save, and raises if it failed. From its first
    save until then, no other process can write there. With several hosts, all call `save` and `restore`.

    Args:
        directory: a path or a `gs://` URL. Each step is a folder in it.
        learner: the learner whose state is saved, or which a stored state is restored for.
        keep: how many of the last steps to keep. By default all stay.
        keep_every: steps whose number is a multiple of this stay for good.
        keep_best: one of `save`'s metrics, as in "min:error" or "max:accuracy". The step with the best value
            stays. A name that ends in `loss` needs no `min:`. A later run inherits the metric, unless it names another.
        frozen: "each_step" stores frozen weights in every step. "once" stores them apart from the steps, and again
            only if they change.
        timeout: the seconds after which a save counts as failed.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> state = learner.init(variables)
        >>> with learners.Checkpointer("checkpoints", learner, keep=2) as checkpointer:
        ...     for step in (10, 20, 30):
        ...         checkpointer.save(variables, state, step=step)
        ...     checkpointer.steps
        [20, 30]
    """

    def __init__(
        self,
        directory: Directory,
        learner: CompositeLearner,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        frozen: Literal["each_step", "once"] = "each_step",
        timeout: float = 1200,
    ) -> None:
        if not isinstance(learner, CompositeLearner):
            raise CheckpointError(
                f"`learner` must be a CompositeLearner, made from a config; got a {type(learner).__name__}."
            )
        if frozen not in ("each_step", "once"):
            raise CheckpointError(f"`frozen` must be 'each_step' or 'once'; got {frozen!r}.")
        self._retention = retention.Retention(
            validation.count("keep", keep, least=1),
            validation.count("keep_every", keep_every, least=1),
            validation.metric_name("keep_best", keep_best),
        )
        self._learner = learner
        self._stores_frozen_once = frozen == "once"
        self._store = Store(directory)
        self._writer = Writer(self._store, validation.seconds("timeout", timeout))
        self._older_restore: _OlderRestore | None = None
        self._inherits_metric = keep_best is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def steps(self) -> list[int]:
        """The complete steps, oldest first. Waits for a save that is under way, but for no other host."""
        self.wait()
        return self._store.list_steps()

    @property
    def latest_step(self) -> int | None:
        """The newest complete step, or None if there is none."""
        self.wait()
        return max(self._store.list_steps(limit=1), default=None)

    @property
    def best_step(self) -> int | None:
        """The best step by the `keep_best` of this run or of an earlier one. None if no step has that metric."""
        summaries = retention.readable(self._store, self.steps)
        ranking = self._retention.continuing(summaries)
        validation.metric_name("keep_best", ranking.best)
        return ranking.best_of(summaries)

    def wait(self) -> None:
        """Waits until the last save is stored, and raises CheckpointError if it failed.

        Unlike `close`, it goes on keeping other processes from writing to the directory.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("default")
            >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
            >>> with learners.Checkpointer("awaited", learner) as checkpointer:
            ...     checkpointer.save(variables, learner.init(variables), step=10)
            ...     checkpointer.wait()
            ...     learners.Checkpointer("awaited", learner).steps  # any reader sees the step now
            [10]
        """
        self._writer.wait()

    def close(self) -> None:
        """Waits for the last save, and lets other processes write to the directory again.

        It raises CheckpointError if that save failed. Leaving a `with` block calls it.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("default")
            >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
            >>> checkpointer = learners.Checkpointer("closed", learner)
            >>> checkpointer.save(variables, learner.init(variables))
            >>> checkpointer.close()
        """
        self._writer.close()

    def save(
        self,
        variables: PyTree,
        state: LearnerState | Optimizer | None = None,
        *,
        extra: Any = None,
        metrics: Mapping[str, ArrayLike] | None = None,
        step: int | None = None,
    ) -> None:
        """Saves `(variables, state)`, a TrainState, or `(model, optimizer)`.

        It returns once the arrays are copied to the host, so they may be donated at once, and writes in the
        background. A step below the newest is refused, unless this Checkpointer has restored an older step. It then
        first calls `rollback` with the restored step.

        Args:
            variables: the model's variables, a TrainState, or an NNX model.
            state: the learner's state, or the `Optimizer` of an NNX model. Leave it out with a TrainState.
            extra: JSON data and arrays, such as the position in a data set, or a PRNG key. All hosts pass the same.
            metrics: numbers for `keep_best`. Saving the same step again adds to them, and rolls nothing back.
            step: the number to save under, by default the TrainState's or the state's `step`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("default")
            >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
            >>> state = learner.init(variables)
            >>> with learners.Checkpointer("saved", learner, keep_best="loss") as checkpointer:
            ...     checkpointer.save(variables, state, step=10, extra={"epoch": 1}, metrics={"loss": 2.1})
            ...     checkpointer.save(variables, state, step=20, extra={"epoch": 2}, metrics={"loss": 2.4})
            ...     checkpointer.latest_step, checkpointer.best_step
            (20, 10)
        """
        step = validation.count("step", step, least=0)
        scores = validation.metrics(metrics)
        split_extra = extras.split(extra)
        run = snapshot.take(variables, state, split_extra.arrays)
        snapshot.check_hosts_agree(run, split_extra.data)
        if step is None:
            step = run.step
        config = self._learner.config.to_dict()

        self._writer.lock()
        self._writer.check_free(step)
        newest = self._store.latest()
        self._inherit_best_metric()
        manifest = Manifest(
            step,
            config,
            split_extra.data,
            run.records,
            extra_arrays=split_extra.places,
            extra_tuples=split_extra.tuples,
            metrics=scores,
            milestone=self._retention.is_milestone(step),
            renames=[] if newest is None else _last_renames.get(self._store.files.identity, []),
            keep_best=self._retention.best,
            step_offset=run.step_offset,
        )

        older = self._older_restore
        has_metrics = metrics is not None
        if older and newest is not None and self._needs_rollback(older, manifest, run, newest, has_metrics):
            self._roll_back_to(older)
            newest = older.step

        if newest is None or step > newest:
            self._older_restore = None
            frozen_records = run.frozen if self._stores_frozen_once else ()
            self._writer.save(manifest, run.values, frozen_records, self._retention)
        elif self._store.has(step):
            self._save_again(manifest, run)
        else:
            later = listing(self._store.steps(lambda number: number > step, limit=8))
            raise CheckpointError(
                f"{self._store.directory} holds later steps ({later}), so a restart would not resume step {step}. "
                "To go back, call `rollback` first. A new run needs its own directory."
            )

    def _inherit_best_metric(self) -> None:
        """Takes over the `keep_best` of the stored steps at the first save, if this Checkpointer was given none."""
        if self._inherits_metric:
            best = hosts.on_process_0(self._read_best_metric)
            self._retention = dataclasses.replace(self._retention, best=best)
            self._inherits_metric = False

    def _read_best_metric(self) -> str | None:
        """Returns the `keep_best` of the newest readable manifest, as this host sees it. Each save passes it on."""
        for number in reversed(self._store.numbers()):
            with contextlib.suppress(CheckpointError):
                return self._store.manifest_in(str(number)).keep_best
        return None

    def _needs_rollback(
        self, older: _OlderRestore, manifest: Manifest, run: snapshot.Snapshot, newest: int, has_metrics: bool
    ) -> bool:
        """Returns whether a save continues the run from an older restored step, and so replaces the later steps.

        It does not if the user only looked at the older step, or is adding metrics to a stored step.
        """
        step = manifest.step
        is_stored = self._store.has(step)
        if step == older.step:
            # A loop that resumes may begin by saving the very step that it restored.
            return is_stored and not has_metrics and _has_same_content(self._store.manifest(step), manifest, run)
        may_repeat_stored_step = is_stored and step not in older.damaged and (has_metrics or step == newest)
        if may_repeat_stored_step:
            with contextlib.suppress(Damaged):
                if _has_same_content(self._store.manifest(step), manifest, run):
                    return False
        return older.step < step <= newest

    def _roll_back_to(self, older: _OlderRestore) -> None:
        """Sets aside the steps after a restored one, the damaged ones under that name, and logs the rollback."""
        damaged_steps = self._store.steps(lambda number: number in older.damaged)
        self._writer.set_aside(damaged_steps, "damaged")
        names = listing(self.rollback(older.step))
        if names:
            _log.warning("Rolled %s back to step %s. Set aside: %s.", self._store.directory, older.step, names)

    def _save_again(self, manifest: Manifest, run: snapshot.Snapshot) -> None:
        """Checks that the stored step with this number holds the same run, and adds any new metrics to it."""
        stored = self._store.manifest(manifest.step)
        if not _has_same_content(stored, manifest, run):
            raise CheckpointError(
                f"{self._store.path(manifest.step)} already holds another state, and a step is never overwritten. "
                "Save into another directory, or call `rollback` with an earlier step first."
            )
        has_new_metrics = hosts.on_process_0(lambda: not manifest.metrics.items() <= stored.metrics.items())
        if has_new_metrics:
            scores = stored.metrics | manifest.metrics
            keep_best = manifest.keep_best or stored.keep_best
            self._writer.replace_manifest(dataclasses.replace(stored, metrics=scores, keep_best=keep_best))

    def rollback(self, step: int) -> list[str]:
        """Sets the steps after this one aside, so that a restart resumes from it. Returns their new names.

        Nothing is deleted. With several hosts, all call it.

        Args:
            step: the stored step to go back to.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("default")
            >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
            >>> state = learner.init(variables)
            >>> with learners.Checkpointer("rewound", learner) as checkpointer:
            ...     checkpointer.save(variables, state, step=10)
            ...     checkpointer.save(variables, state, step=20)
            ...     checkpointer.rollback(10), checkpointer.steps
            (['20.rolled-back'], [10])
        """
        target = validation.count("step", step, least=0)
        if target is None:
            raise CheckpointError("`step` must be an integer: the step to go back to.")
        self._writer.lock()
        if not self._store.has(target):
            raise CheckpointError(
                f"{self._store.directory} has no step {step}, only: {self._store.describe_newest_steps()}."
            )
        self._store.manifest(target)  # raises if the manifest is damaged; the arrays are not read
        self._older_restore = None
        later_steps = self._store.steps(lambda number: number > target)
        return self._writer.set_aside(later_steps, "rolled-back")

    def restore(
        self,
        variables_like: PyTree,
        step: int | None = None,
        migrate: bool = False,
        *,
        rename: Mapping[str, str | None] | None = None,
        optimizer: Optimizer | None = None,
        grow: str | Sequence[str] = (),
    ) -> Restored:
        """Restores a step, by default the newest one that is not damaged.

        Args:
            variables_like: gives the structure and the shardings, and may be abstract. It is variables, a TrainState
                (see `Restored.train_state`), or an NNX model, which is restored in place.
            step: the number of the step. If a step is named and is damaged, that is an error.
            migrate: accepts a changed model or config, keeping all state that still has a meaning. New leaves take
                their values from `variables_like`. `Restored.report` says what happened.
            rename: maps regexes for stored paths to new paths, or to None to discard them. Needs `migrate`. A step
                that was saved after the same `rename` is not renamed again.
            optimizer: the `Optimizer` of an NNX model. Its state is restored in place.
            grow: regexes for the leaves that may be larger than stored. The stored part keeps its values and state,
                and the new part takes its values from `variables_like`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("default")
            >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
            >>> with learners.Checkpointer("restored", learner) as checkpointer:
            ...     checkpointer.save(variables, learner.init(variables), step=10)
            ...     restored = checkpointer.restore(variables)
            >>> restored.step, restored.variables["params"]["head"]["kernel"].shape
            (10, (4, 1))
        """
        if isinstance(step, Optimizer):
            raise TypeError("`step` must be a number. Restore an NNX model with restore(model, optimizer=optimizer).")
        step = validation.count("step", step, least=0)
        if rename is not None and not isinstance(rename, Mapping):
            raise CheckpointError(f"`rename` must map regexes to new paths; got a {type(rename).__name__}.")
        if rename and not migrate:
            raise CheckpointError("`rename` changes the checkpoint's meaning, and needs `migrate=True`.")
        rename = rename or {}
        grow_patterns = validation.regexes("grow", grow)
        self.wait()

        train_state = variables_like if isinstance(variables_like, TrainState) else None
        like = learner_variables(train_state) if train_state else variables_like
        model_view = None
        if isinstance(variables_like, nnx.Module):
            model_view = optimizer.view(variables_like) if optimizer else ModelView(variables_like)
            like = model_view.described()
        fields = snapshot.fields_of(train_state)

        load = functools.partial(
            self._load, like=like, fields=fields.leaves, migrate=migrate, rename=rename, grow_patterns=grow_patterns
        )
        search = self._store.find(step, load)
        manifest, restoring, leaves, state, extra = search.result
        unmoved_damaged_steps = self._set_aside_damaged(search)
        _warn_of_skipped_renames(restoring.not_repeated, search.step)
        self._prepare_next_save(search, unmoved_damaged_steps, rename)

        variables = restoring.variables.rebuild(leaves)
        if model_view:
            model_view.write(variables)
            unseeded.mark(variables_like)
        if model_view and not optimizer:
            _log.warning(
                "Restored the model alone. To resume training, call restore(model, optimizer=optimizer). "
                "`load_variables` reads weights without the state."
            )
        if optimizer:
            optimizer.set_state(state)
            optimizer.sync(variables_like)
        if train_state:
            train_step = state.step + np.asarray(manifest.step_offset, np.int32)
            restored_fields = fields.rebuild(leaves)[FIELDS]
            train_state = train_state.with_state(variables, state, step=train_step, **restored_fields)
        return Restored(variables, state, extra, restoring.report, train_state, search.step)

    def _load(
        self,
        step: int,
        *,
        like: PyTree,
        fields: Flat,
        migrate: bool,
        rename: Mapping[str, str | None],
        grow_patterns: Sequence[str],
    ) -> _Loaded:
        """Reads one step. It changes nothing, so that another step can be tried if this one proves damaged."""
        manifest = self._store.manifest(step)
        config = self._learner.config
        growth = None
        if grow_patterns:
            growth = Growth(config, like, manifest.records, rename, grow_patterns)
            like = growth.stored_like
        restoring = StepReader(config, like, fields, manifest, rename)
        is_migration = restoring.report.changed
        if is_migration and not migrate:
            raise restoring.refusal(self._store.path(step))

        read: Read = functools.partial(self._store.read, step)
        if is_migration:
            read = refreshing(read, manifest)
        leaves = restoring.leaves(read)
        extra = extras.join(manifest, read, restoring.replicated)
        state = restoring.state(read, leaves)
        state = stale.with_snapshot_counts(state, manifest.config)
        if is_migration:
            state = stale.with_tally(state, manifest.records, read)
            state = caught_up(state, leaves)
        if growth:
            leaves, state = growth.grow(leaves, state)
            restoring.report.moved += growth.report_lines
        return _Loaded(manifest, restoring, leaves, state, extra)

    def _set_aside_damaged(self, search: LoadedStep[_Loaded]) -> list[int]:
        """Warns of each damaged step that a restore passed over, and sets it aside. Returns those that had to stay."""
        if not search.damaged:
            return []
        names = self._writer.set_aside_if_alone(search.damaged, "damaged")
        new_names = dict(zip(sorted(search.damaged), names, strict=False))
        for step, cause in search.damaged.items():
            where = f" It is set aside as {new_names[step]}." if step in new_names else ""
            warnings.warn(f"{cause}{where} Falling back to step {search.step}.", RuntimeWarning, stacklevel=3)
        return [step for step in search.damaged if step not in new_names]

    def _prepare_next_save(
        self, search: LoadedStep[_Loaded], damaged_steps: list[int], rename: Mapping[str, str | None]
    ) -> None:
        """Notes what a save needs to know of a restore: any later steps, the sound frozen weights, and the rename."""
        later_steps = self._store.steps(lambda number: number > search.step, limit=1)
        self._older_restore = _OlderRestore(search.step, damaged_steps) if later_steps else None
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):
                writer.mark_sound(self._store.files, search.result.restoring.records)
        rename_pairs = [[pattern, target] for pattern, target in rename.items()]
        _last_renames[self._store.files.identity] = rename_pairs or search.result.manifest.renames


def _warn_of_skipped_renames(patterns: Sequence[str], step: int) -> None:
    if patterns:
        warnings.warn(
            f"rename: {listing(map(repr, patterns))} was applied before step {step} was saved, "
            "so it is not applied again. To repeat it on purpose, spell the regex another way.",
            RenamedBefore,
            stacklevel=3,
        )


def _has_same_content(stored: Manifest, manifest: Manifest, run: snapshot.Snapshot) -> bool:
    """Returns whether a stored step has the same arrays and `extra` as the save with this manifest and snapshot."""
    sums = checksums(run.values)
    records = tuple(record._replace(checksum=checksum) for record, checksum in zip(run.records, sums, strict=True))
    return hosts.on_process_0(lambda: stored.holds_the_same_as(dataclasses.replace(manifest, arrays=records)))
