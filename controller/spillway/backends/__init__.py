"""The back ends, which carry out shunts on devices."""
