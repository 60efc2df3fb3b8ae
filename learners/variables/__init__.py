"""Between the containers that users hold, such as Flax variables and the learner's state, and the core's."""
