"""The half of `spillway demo` and `spillway lab` that runs inside the sandbox."""

from spillway_lab.bench.cli import bench
from spillway_lab.cli import inside

inside.add_command(bench)
inside()
