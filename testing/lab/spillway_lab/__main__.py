"""The part of `spillway demo`, `lab` and `bench` that runs inside the sandbox."""

from spillway_lab.bench.cli import bench
from spillway_lab.cli import inside

inside.add_command(bench)
inside()
