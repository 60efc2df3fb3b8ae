"""Saving and restoring a run."""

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
from learners.checkpoint.restoring import Restoring
from learners.checkpoint.storage import hosts, retention, writer
from learners.checkpoint.storage.filesystems import Directory
from learners.checkpoint.storage.store import Found, Store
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
    """In the containers and shardings of `variables_like`."""
    state: LearnerState
    """The learner's state."""
    extra: Any
    """What was saved as `extra`."""
    report: MigrationReport
    """What a migration has changed."""
    train_state: TrainState | None = None
    """If a TrainState was given: that one with everything restored."""
    step: int = 0
    """The number under which it was saved."""


class RenamedBefore(UserWarning):
    """A `rename` was left out, because the step has been through it."""


class _GoingBack(NamedTuple):
    """An older step has been restored, so a save among the later ones is a rollback."""

    step: int
    damaged: list[int]
    """The later steps that were found damaged, but could not be set aside then."""


_renames: dict[str, list[list[str | None]]] = {}
"""The last `rename` in each directory. A program may restore with one Checkpointer and save with another."""


class Checkpointer:
    """Saves the steps of a run into a directory, on a disk or on Cloud Storage, and restores them.

    Use it in a `with` block, or call `close`: that waits for the last save, and raises if it failed. From its first
    save until then, no other process can write there. With several hosts, all call `save` and `restore`.

    Args:
        keep: how many of the last steps to keep. By default all stay.
        keep_every: steps whose number is a multiple of this stay for good.
        keep_best: one of `save`'s metrics, as in "min:error" or "max:accuracy". The best step by it stays. A name
            that ends in `loss` needs no `min:`. A later run goes on with it, unless it names another.
        frozen: "once" stores frozen weights apart from the steps, and again only if they change.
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
        self._learner, self._frozen, self._store = learner, frozen, Store(directory)
        self._writer = Writer(self._store, validation.seconds("timeout", timeout))
        self._going_back: _GoingBack | None = None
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
        """The best step by `keep_best`, this run's or an earlier one's. None if no step has that metric."""
        summaries = retention.readable(self._store, self.steps)
        ranking = self._retention.continuing(summaries)
        validation.metric_name("keep_best", ranking.best)
        return ranking.best_of(summaries)

    def _stored_metric(self) -> str | None:
        """Each save passes it on, so the newest manifest that can be read has it. On this host."""
        for number in reversed(self._store.numbers()):
            with contextlib.suppress(CheckpointError):
                return self._store.manifest_in(str(number)).keep_best
        return None

    def wait(self) -> None:
        """Waits until the last save is stored, and raises CheckpointError if it failed."""
        self._writer.wait()

    def close(self) -> None:
        """Waits for the last save, and lets other processes write to the directory again."""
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
        background. A step below the newest is refused, unless this Checkpointer has restored an older one: it then
        does the `rollback` to that.

        Args:
            extra: JSON data and arrays, such as the position in a data set, or a PRNG key. All hosts pass the same.
            metrics: numbers for `keep_best`. Saving the same step again adds to them, and rolls nothing back.
            step: the number to save under, by default the TrainState's or the state's `step`.
        """
        step, scores = validation.count("step", step, least=0), validation.metrics(metrics)
        parts = extras.split(extra)
        run = snapshot.take(variables, state, parts.arrays)
        snapshot.check_hosts_agree(run, parts.data)
        step = run.step if step is None else step
        config, is_milestone = self._learner.config.to_dict(), self._retention.is_milestone(step)

        self._writer.lock()
        self._writer.check_free(step)
        newest = self._store.latest()
        if self._inherits_metric:
            best = hosts.on_first(self._stored_metric)
            self._retention, self._inherits_metric = dataclasses.replace(self._retention, best=best), False
        manifest = Manifest(
            step,
            config,
            parts.data,
            run.records,
            extra_arrays=parts.places,
            extra_tuples=parts.tuples,
            metrics=scores,
            milestone=is_milestone,
            renames=[] if newest is None else _renames.get(self._store.files.identity, []),
            keep_best=self._retention.best,
            step_offset=run.step_offset,
        )

        back = self._going_back
        if back and newest is not None and self._goes_back(back, manifest, run, newest, is_scored=metrics is not None):
            self._writer.set_aside(self._store.steps(back.damaged.__contains__), "damaged")
            names, newest = listing(self.rollback(back.step)), back.step
            if names:
                _log.warning("Rolled %s back to step %s. Set aside: %s.", self._store.directory, back.step, names)
        if newest is not None and step <= newest:
            if self._store.has(step):
                self._save_again(manifest, run)
                return
            later = listing(self._store.steps(lambda number: number > step, limit=8))
            raise CheckpointError(
                f"{self._store.directory} holds later steps ({later}), so a restart would not resume step {step}. "
                "To go back, call `rollback` first. A new run needs its own directory."
            )
        self._going_back = None
        self._writer.save(manifest, run.values, run.frozen if self._frozen == "once" else (), self._retention)

    def rollback(self, step: int) -> list[str]:
        """Sets the steps after this one aside, so that a restart resumes it. Returns their new names.

        Nothing is deleted. With several hosts, all call it.
        """
        if validation.count("step", step, least=0) is None:
            raise CheckpointError("`step` must be an integer: the step to go back to.")
        self._writer.lock()
        if not self._store.has(int(step)):
            raise CheckpointError(f"{self._store.directory} has no step {step}, only: {self._store.newest_few()}.")
        self._store.manifest(int(step))  # a damaged one is no step to resume
        self._going_back = None
        return self._writer.set_aside(self._store.steps(lambda number: number > int(step)), "rolled-back")

    def _goes_back(
        self, back: _GoingBack, manifest: Manifest, run: snapshot.Snapshot, newest: int, is_scored: bool
    ) -> bool:
        """Whether a save continues the restored step. Otherwise that was only looked at, or is being scored."""
        step, is_stored = manifest.step, self._store.has(manifest.step)
        if step == back.step:
            return is_stored and not is_scored and _holds(self._store.manifest(step), manifest, run)
        if is_stored and step not in back.damaged and (is_scored or step == newest):
            with contextlib.suppress(Damaged):
                if _holds(self._store.manifest(step), manifest, run):
                    return False
        return back.step < step <= newest

    def _save_again(self, manifest: Manifest, run: snapshot.Snapshot) -> None:
        """The stored step of this number must hold the same. It is given any new metrics."""
        stored = self._store.manifest(manifest.step)
        if not _holds(stored, manifest, run):
            raise CheckpointError(
                f"{self._store.path(manifest.step)} already holds another state, and a step is never overwritten. "
                "Save into another directory, or call `rollback` with an earlier step first."
            )
        if hosts.on_first(lambda: not manifest.metrics.items() <= stored.metrics.items()):
            scores = stored.metrics | manifest.metrics
            self._writer.replace_manifest(
                dataclasses.replace(stored, metrics=scores, keep_best=manifest.keep_best or stored.keep_best)
            )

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
        """Restores a step, by default the newest sound one.

        Args:
            variables_like: gives the structure and the shardings, and may be abstract. It is variables, a TrainState
                (see `Restored.train_state`), or an NNX model, which with its `optimizer` is restored in place.
            migrate: accepts a changed model or config, keeping all state that still has a meaning. New leaves take
                their values from `variables_like`. `Restored.report` says what happened.
            rename: maps regexes for stored paths to new paths, or to None to discard them. Needs `migrate`. A step
                that was saved after the same `rename` is not renamed again.
            grow: regexes for the leaves that may be larger than stored. The stored part keeps its values and state,
                and the new part takes its values from `variables_like`.
        """
        if isinstance(step, Optimizer):
            raise TypeError("`step` must be a number. Restore an NNX model with restore(model, optimizer=optimizer).")
        step = validation.count("step", step, least=0)
        if rename is not None and not isinstance(rename, Mapping):
            raise CheckpointError(f"`rename` must map regexes to new paths; got a {type(rename).__name__}.")
        if rename and not migrate:
            raise CheckpointError("`rename` changes the checkpoint's meaning, and needs `migrate=True`.")
        patterns = validation.regexes("grow", grow)
        self.wait()
        train_state = variables_like if isinstance(variables_like, TrainState) else None
        like, model = learner_variables(train_state) if train_state else variables_like, None
        if isinstance(variables_like, nnx.Module):
            model = optimizer.view(variables_like) if optimizer else ModelView(variables_like)
            like = model.described()
        fields = snapshot.fields_of(train_state)

        def load(step: int) -> tuple[Manifest, Restoring, Flat, LearnerState, Any]:
            manifest = self._store.manifest(step)
            read: Read = functools.partial(self._store.read, step)
            config = self._learner.config
            growth = Growth(config, like, manifest.records, rename or {}, patterns) if patterns else None
            restoring = Restoring(config, growth.like if growth else like, fields.leaves, manifest, rename or {})
            if restoring.report.changed and not migrate:
                raise CheckpointError(
                    f"{self._store.path(step)} does not fit this model and config. Restoring it with `migrate=True` "
                    f"(`--migrate` in `learners train`) would do this:\n{restoring.report}"
                )
            if restoring.report.changed:
                read = refreshing(read, manifest)
            leaves, extra = restoring.leaves(read), extras.join(manifest, read, restoring.replicated)
            state = stale.with_counts(restoring.state(read, leaves), manifest.config)
            if restoring.report.changed:
                state = caught_up(stale.with_tally(state, manifest.records, read), leaves)
            if growth:
                leaves, state = growth(leaves, state)
                restoring.report.moved += growth.notes
            return manifest, restoring, leaves, state, extra

        found = self._store.find(step, load)
        manifest, restoring, leaves, state, extra = found.result
        self._note(found, restoring)
        _renames[self._store.files.identity] = list(map(list, (rename or {}).items())) or manifest.renames
        variables = restoring.variables.rebuild(leaves)
        if model:
            model.write(variables)
            unseeded.mark(variables_like)
        if model and not optimizer:
            _log.warning(
                "Restored the model alone. To resume training, call restore(model, optimizer=optimizer). "
                "`load_variables` reads weights without the state."
            )
        if optimizer:
            optimizer.set_state(state)
            optimizer.sync(variables_like)
        if train_state:
            count = state.step + np.asarray(manifest.step_offset, np.int32)
            train_state = train_state.with_state(variables, state, step=count, **fields.rebuild(leaves)[FIELDS])
        return Restored(variables, state, extra, restoring.report, train_state, found.step)

    def _note(self, found: Found[Any], restoring: Restoring) -> None:
        """Tells the user and the next save what a restore has found."""
        names = self._writer.set_aside_if_alone(found.damaged, "damaged") if found.damaged else []
        moved = dict(zip(sorted(found.damaged), names, strict=False))
        for step, cause in found.damaged.items():
            where = f" It is set aside as {moved[step]}." if step in moved else ""
            warnings.warn(f"{cause}{where} Falling back to step {found.step}.", RuntimeWarning, stacklevel=3)
        if restoring.not_repeated:
            warnings.warn(
                f"rename: {listing(map(repr, restoring.not_repeated))} was applied before step {found.step} was saved, "
                "so it is not applied again. To repeat it on purpose, spell the regex another way.",
                RenamedBefore,
                stacklevel=3,
            )
        is_older = self._store.steps(lambda number: number > found.step, limit=1)
        self._going_back = _GoingBack(found.step, [x for x in found.damaged if x not in moved]) if is_older else None
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):
                writer.mark_sound(self._store.files, restoring.records)


def _holds(stored: Manifest, manifest: Manifest, run: snapshot.Snapshot) -> bool:
    """Whether a stored step holds the same as this save."""
    sums = checksums(run.values)
    records = tuple(record._replace(checksum=x) for record, x in zip(run.records, sums, strict=True))
    return hosts.on_first(lambda: stored.holds_the_same_as(dataclasses.replace(manifest, arrays=records)))
