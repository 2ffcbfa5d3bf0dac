"""The values that the controller works with. Nothing here does I/O or reads a clock."""
