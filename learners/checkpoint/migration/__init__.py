"""Fits a checkpoint to a config or a model that has changed since the checkpoint was saved."""
