"""Reports on a config that need shapes alone: `explain` and `fit`."""
