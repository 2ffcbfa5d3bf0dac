"""What the table should hold, worked out with no I/O and no clock."""
