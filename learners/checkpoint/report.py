"""What a restore did with each array."""

import dataclasses

from learners.errors import bullets


@dataclasses.dataclass
class MigrationReport:
    """What a restore did with each array, one line for each.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> with learners.Checkpointer("migrated", learner) as checkpointer:
        ...     checkpointer.save(variables, learner.init(variables))
        >>> changed = learners.CompositeLearner({"extends": "default", "learners": {"rest": {"lookahead": True}}})
        >>> learners.Checkpointer("migrated", changed).restore(variables, migrate=True).report.fresh
        ["head/kernel: slow weights of learner 'rest'"]
    """

    kept: list[str] = dataclasses.field(default_factory=list)
    """The same values, in the same role."""
    moved: list[str] = dataclasses.field(default_factory=list)
    """Carried over to another path, learner or dtype."""
    fresh: list[str] = dataclasses.field(default_factory=list)
    """Started afresh."""
    dropped: list[str] = dataclasses.field(default_factory=list)
    """Stored, but no longer used."""

    @property
    def changed(self) -> bool:
        """Whether anything was moved, started afresh or dropped."""
        return bool(self.moved or self.fresh or self.dropped)

    def __str__(self) -> str:
        parts = {"Moved": self.moved, "Started afresh": self.fresh, "Dropped": self.dropped}
        lists = [f"{title} ({len(lines)}):{bullets(lines)}" for title, lines in parts.items() if lines]
        return "\n".join([f"Kept {len(self.kept)} arrays.", *lists])
