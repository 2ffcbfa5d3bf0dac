"""OpenFlow 1.3 and 1.0: the wire formats, one connection, and the listener."""
