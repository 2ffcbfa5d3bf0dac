"""The next assignment, from the last and the loads. docs/balancing.md explains the method."""
