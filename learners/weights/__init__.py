"""Weights alone, in and out: our checkpoints, plain Orbax ones, and safetensors."""
