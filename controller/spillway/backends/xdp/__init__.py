"""The back end for sensor-only domains: an XDP filter on each sensor, run by its agent."""
