"""Puts a task on a mesh. `train`, `explain` and `fit` share this code."""
