"""Optimizers, schedules and constraints that know no plan: our own, and what we know about optax's."""
