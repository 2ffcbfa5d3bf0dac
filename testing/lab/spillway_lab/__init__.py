"""A Science DMZ in private namespaces, for the demos, the tests and the benchmarks."""
