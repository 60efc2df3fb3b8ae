"""One update, from a loss or from gradients to new weights, state and metrics."""
