"""A task, and running or compiling it on a mesh: what `learners train`, `explain` and `fit` share."""
