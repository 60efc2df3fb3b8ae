"""The pure core: functions of flat dicts of arrays, which know nothing of Flax, Orbax or files."""
