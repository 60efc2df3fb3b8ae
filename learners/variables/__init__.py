"""Converts between the containers that users hold, such as Flax's variables, and the flat dicts of the core."""
