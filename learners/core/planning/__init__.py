"""From a config and the shapes of a model to the plan, and to the state that it calls for."""
