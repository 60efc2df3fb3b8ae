"""Compiling for a TPU slice without having one."""
