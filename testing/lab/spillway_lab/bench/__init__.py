"""The benchmarks of `spillway bench`."""
