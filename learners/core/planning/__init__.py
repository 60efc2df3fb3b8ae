"""Makes the plan from a config and the shapes of a model, and the first state from the plan."""
