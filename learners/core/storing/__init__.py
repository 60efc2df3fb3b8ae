"""How float32 results get into fewer bytes: stochastic rounding, and int8 moments."""
