"""One update, from gradients to new weights, state and metrics."""
