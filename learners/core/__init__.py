"""Pure functions over flat dicts of arrays, driven by a static plan."""
