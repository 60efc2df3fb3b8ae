"""A task, and running it on a mesh: what `train`, `explain` and `fit` share."""
