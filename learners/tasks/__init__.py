"""The built-in tasks. Each is a short example to copy."""
