"""The interfaces for Flax: `TrainState` for Linen, and `Optimizer` for NNX."""
