"""The steps of `sluiceway run`, between reading a file and writing its answers."""
