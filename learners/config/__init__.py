"""Configs: reading files, validating them, and naming optimizers and schedules."""
