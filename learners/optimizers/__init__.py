"""Optimizers and schedules as optax sees them: our own, and what is known about optax's."""
