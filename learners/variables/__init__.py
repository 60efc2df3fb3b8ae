"""Between the containers that users hold, such as Flax variables and optax states, and the core's flat dicts."""
