"""Loads and exports weights without optimizer state: from our checkpoints, plain Orbax ones, and safetensors."""
