"""General helpers that import nothing else of Spillway: tasks, locks, clocks, limits and logs."""
