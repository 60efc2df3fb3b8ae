"""The bridges to Linen, NNX and optax."""
