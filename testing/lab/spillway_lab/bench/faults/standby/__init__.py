"""The fault benchmark for two controllers, which `spillway bench faults --standby` runs."""

from spillway_lab.bench.faults.standby.campaign import DEFAULT_COUNT, run
from spillway_lab.bench.faults.standby.kinds import KINDS

__all__ = ["DEFAULT_COUNT", "KINDS", "run"]
