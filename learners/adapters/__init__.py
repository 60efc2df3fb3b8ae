"""`TrainState` for Linen, `Optimizer` for NNX, and what serves both."""
