"""A task, and running it on a mesh: what `learners train`, `explain` and `fit` share."""
