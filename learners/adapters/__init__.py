"""`TrainState` for Linen, `Optimizer` for NNX, and plain optax."""
