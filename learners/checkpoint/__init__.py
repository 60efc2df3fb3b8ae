"""Checkpoints: an Orbax store, a manifest that gives each array its meaning, and migration."""
