"""Fitting what a checkpoint holds to a config or a model that has changed since."""
