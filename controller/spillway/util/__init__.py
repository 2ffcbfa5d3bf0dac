"""General helpers that know nothing of Spillway: tasks, locks, clocks, limits and logs."""
